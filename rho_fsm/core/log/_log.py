"""Reading a session's log by pi's rules: which entries the model sees, and as what."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from attrs import evolve

from rho_fsm.entries import CompactionEntry, Entry, MessageEntry, NoticeEntry, OtherEntry
from rho_fsm.errors import FormatError, SessionError
from rho_fsm.formats import pi
from rho_fsm.messages import Message, Text, UserMessage

REWRITING_TYPES = ("compaction", "context_edit")  # They change what the model sees of the past.


class Window(NamedTuple):
    """The part of a branch that is not summarised away. It includes entries with no message."""

    compaction: CompactionEntry | None
    kept: list[Entry]  # Older than the compaction.
    recent: list[Entry]


def branch(entries: Sequence[Entry], leaf_id: str | None = None) -> list[Entry]:
    """The entries from the root to `leaf_id`, or to the last entry."""
    wanted, path = entries[-1].id if entries and leaf_id is None else leaf_id, []
    for entry in reversed(entries):  # A parent precedes its child.
        if entry.id == wanted:
            path.append(entry)
            wanted = entry.parent_id
    if leaf_id is not None and not path:
        raise SessionError(f"the session has no entry with the id {leaf_id!r}")
    return path[::-1]


def continuation(entries: Sequence[Entry], leaf_id: str | None) -> list[Entry] | None:
    """Their last branch, if it follows `leaf_id` and changes nothing that came before it."""
    path = branch(entries)
    follows = not path or path[0].parent_id == leaf_id
    return path if follows and not any(e.type in REWRITING_TYPES for e in path) else None


def window_of(entries: Sequence[Entry]) -> Window:
    path = _edited(branch(entries))
    for at in reversed(range(len(path))):
        if isinstance(compaction := path[at], CompactionEntry):
            start = next((i for i in range(at) if path[i].id == compaction.first_kept_id), at)
            kept: list[Entry] = [e for e in path[start:at] if not isinstance(e, CompactionEntry)]
            return Window(compaction, kept, path[at + 1 :])
    return Window(None, [], path)


def context_of(entries: Sequence[Entry]) -> list[Entry]:
    """The entries that make up the model's context, the latest compaction first."""
    compaction, kept, recent = window_of(entries)
    return [entry for entry in (compaction, *kept, *recent) if entry and message_of(entry)]


def message_of(entry: Entry) -> Message | None:
    """The message that the model sees for `entry`, if any.

    Notices and summaries become user messages.
    """
    if isinstance(entry, MessageEntry):
        return entry.message
    if isinstance(entry, NoticeEntry):
        return UserMessage(entry.content)
    if isinstance(entry, CompactionEntry):
        return _summary("The earlier part of this conversation, in summary:", entry.summary)
    if isinstance(entry, OtherEntry):
        try:
            return _message_of_pi(entry.type, entry.fields)
        except FormatError:
            # A malformed entry of one of pi's own kinds must not make the session unusable.
            return None
    return None


def _message_of_pi(kind: str, fields: dict[str, Any]) -> Message | None:
    match {**fields, "type": kind}:
        case {"type": "branch_summary", "summary": str(summary)}:
            return _summary("A branch that this conversation has left, in summary:", summary)
        case {"type": "message", "message": {"role": "custom"} as message}:
            return UserMessage(pi.read_content(dict(message)))
        case {"type": "message", "message": {"role": "bashExecution"} as ran}:
            if not ran.get("excludeFromContext"):
                status = "cancelled" if ran.get("cancelled") else f"exit {ran.get('exitCode')}"
                text = f"I ran `{ran.get('command')}` ({status}):\n{ran.get('output', '')}"
                return UserMessage((Text(text),))
    return None


def _summary(lead: str, summary: str) -> UserMessage:
    return UserMessage((Text(f"{lead}\n<summary>\n{summary}\n</summary>"),))


def _edited(path: list[Entry]) -> list[Entry]:
    """Apply pi's `context_edit` entries, each of which replaces or omits an earlier message."""
    edits = {
        str(entry.fields.get("targetId")): entry.fields.get("replacement")
        for entry in path
        if entry.type == "context_edit" and isinstance(entry, OtherEntry)
    }
    if not edits:
        return path
    return [_edit(entry, edits[entry.id]) if entry.id in edits else entry for entry in path]


def _edit(entry: Entry, replacement: Any) -> Entry:
    # An omitted entry leaves a placeholder, because a compaction may refer to its id.
    if not isinstance(replacement, dict):
        return OtherEntry(entry.id, entry.parent_id, entry.timestamp, "omitted", {})
    if isinstance(entry, NoticeEntry):
        return evolve(entry, content=pi.read_content(replacement))
    data = pi.write_entry(entry)
    data.get("message", {}).update(content=replacement.get("content"))
    return pi.read_entry(data)
