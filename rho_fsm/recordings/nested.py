"""Unwraps sub-agents' events, which a trace holds inside the parent's `tool_execution_update`."""

from collections.abc import Iterable, Iterator

from rho_fsm.errors import FormatError
from rho_fsm.events import ToolExecutionUpdate
from rho_fsm.formats.codec import EVENT_TYPES
from rho_fsm.recordings.event_decoder import EventDecoder
from rho_fsm.recordings.exact_json import member
from rho_fsm.recordings.record import Record


def with_nested(records: Iterable[Record]) -> Iterator[Record]:
    """Yield each record, followed by the sub-agent records that it wraps, at any depth."""
    for outermost in records:
        record: Record | None = outermost
        while record:
            yield record
            record = carried_by(record)


def carried_by(record: Record) -> Record | None:
    """Return the sub-agent's record that `record` wraps, or None for any other record."""
    update = record.event
    if not isinstance(update, ToolExecutionUpdate) or not isinstance(data := update.partial, dict):
        return None
    kind, session_id = data.get("type"), data.get("session_id")
    if not isinstance(kind, str) or kind not in EVENT_TYPES or not isinstance(session_id, str):
        return None
    if session_id == record.session_id or "parentId" in data:
        return None
    try:
        event = EventDecoder().decode(kind, data)
    except FormatError:
        return None
    timed = data if "time" in data else data | {"time": record.time}
    raw, caller = member(record.raw, "partial"), (record.session_id, update.id)
    return Record(record.line, session_id, timed, event, raw=raw, caller=caller)
