"""Session entries that keep what a page was shown of a nested agent which has finished.

The core keeps such an agent's log only as far as its last pause, which is too little for a reload.
"""

from collections.abc import Iterable, Sequence

import attrs

from rho_fsm.entries import CustomEntry, Entry
from rho_fsm.web._items import Call, Json, Outcome, Prompt, Reply
from rho_fsm.web._receipts import chained, new_record

_LINES = "rho.web_lines"


def root_call(item: Prompt | Reply) -> Call | None:
    """The top agent's call that led to a nested agent's reply."""
    call = item.caller if isinstance(item, Reply) else None
    while call and call.reply.caller:
        call = call.reply.caller
    return call


def line_records(calls: Iterable[Call], items: Sequence[Prompt | Reply], after: str) -> list[Entry]:
    lines: dict[Call | None, list[Json]] = {call: [] for call in calls}
    for item in items:
        if isinstance(item, Reply) and (call := root_call(item)) in lines:
            lines[call].append(_write(item))
    found = [{"toolCallId": c.call_id, "replies": each} for c, each in lines.items() if c and each]
    return chained(after, [new_record(None, _LINES, data) for data in found])


def call_of_lines(entry: Entry) -> str | None:
    is_ours = isinstance(entry, CustomEntry) and entry.custom_type == _LINES
    return str(entry.data["toolCallId"]) if is_ours and isinstance(entry, CustomEntry) else None


def lines_in(entry: Entry, items: Sequence[Prompt | Reply]) -> tuple[Call, list[Reply]] | None:
    """If this is such an entry, return the call among `items` that it is about, and its lines."""
    if (call_id := call_of_lines(entry)) is None or not isinstance(entry, CustomEntry):
        return None
    shown = (call for item in reversed(items) if isinstance(item, Reply) for call in item.calls)
    if (root := next((call for call in shown if call.call_id == call_id), None)) is None:
        return None
    callers, lines = {call_id: root}, []
    for data in entry.data["replies"]:
        texts = {kind: [data[kind]] for kind in ("thinking", "text")}
        lines.append(reply := Reply(data["id"], callers[data["caller"]], texts))  # type: ignore[arg-type]
        for each in data["calls"]:
            call = Call(each["id"], each["name"], reply, each["toolCallId"], each["arguments"])
            call.outcome = each["outcome"] and Outcome(**each["outcome"])
            reply.calls.append(call)
            callers[call.call_id] = call
    return root, lines


def _write(reply: Reply) -> Json:
    assert reply.caller is not None
    calls = [
        {
            "id": call.id,
            "toolCallId": call.call_id,
            "name": call.name,
            "arguments": call.arguments,
            "outcome": call.outcome and attrs.asdict(call.outcome),
        }
        for call in reply.calls
    ]
    texts: Json = {kind: reply.joined(kind) for kind in reply.pieces}
    return {"id": reply.id, "caller": reply.caller.call_id, **texts, "calls": calls}
