"""The log of a paused nested agent, of which a request parses only what is new."""

from collections.abc import Sequence
from typing import NamedTuple

from rho_fsm import core
from rho_fsm.base import recent
from rho_fsm.entries import CustomEntry, Entry, call_in
from rho_fsm.formats import records


class _Parsed(NamedTuple):
    log: list[Entry]
    size: int
    batch_length: int
    batch_end: Entry | None

    def starts(self, batch: list[Entry]) -> bool:
        """A session that has changed is parsed again, into other objects."""
        return self.batch_length <= len(batch) and batch[self.batch_length - 1] is self.batch_end

    def copy(self) -> "_Parsed":
        return self


def recent_child_log(log: Sequence[Entry], call_id: str, to_the_end: bool = False) -> list[Entry]:
    """The same as `core.child_log`, but the list must not be changed."""
    start = next((at for at in reversed(range(len(log))) if call_in(log[at], call_id)), 0)
    batch = list(log[start:])
    key = id(batch[0]), call_id, to_the_end
    # Later entries may be this request's own, which the next one parses into other objects.
    ends = (at + 1 for at in reversed(range(len(batch))) if _has_lines(batch[at]))
    batch = batch[: next(ends, 1)]
    known = recent.recall(key)
    if not (known and known.starts(batch)):
        known = _Parsed([], 0, 0, None)
    unread = batch[known.batch_length :]
    new = core.child_log(unread, call_id, to_the_end)
    own = new if new and new[0].parent_id is None else known.log + new  # It may have begun again.
    added = (each for each in records.of_kind(records.ChildLog, unread) if each.call_id == call_id)
    size = known.size + sum(len(repr(each.entries)) for each in added)
    recent.keep(key, _Parsed(own, size, len(batch), batch[-1]), own, size)
    return own


def _has_lines(entry: Entry) -> bool:
    kinds = records.ChildLog.kind, records.ChildLines.kind
    return isinstance(entry, CustomEntry) and entry.custom_type in kinds
