"""What a web request's agent takes over from the thread's earlier requests, and leaves in turn."""

from collections.abc import Sequence
from typing import TypeAlias

from rho_fsm.base import recent
from rho_fsm.core import Conversation, Outline, branch, continuation
from rho_fsm.entries import Entry, is_prompt, is_reply, last_reply_at

Known: TypeAlias = tuple[int, Outline]  # A number of a log's first entries, and their outline.

# An edit or a regeneration leaves the latest outline behind, and goes on from the other.
_LATEST, _BEFORE_THE_PROMPT = "outline", "outline before the last prompt"


def known_outline(log: Sequence[Entry], terms: object) -> Known | None:
    for name in (_LATEST, _BEFORE_THE_PROMPT):
        known = recent.noted(name, log, terms)
        if known and continuation(log[known[0] :], known[1].leaf) is not None:
            return known
    return None


def note_outline(
    log: Sequence[Entry], terms: object, outline: Outline, known: Known | None
) -> None:
    """`known` is what `outline` was worked out from."""
    recent.note(_LATEST, log, terms, outline)
    if known and any(map(is_prompt, log[known[0] :])):
        recent.note(_BEFORE_THE_PROMPT, log[: known[0]], terms, known[1])


def start_to_share(log: Sequence[Entry]) -> Conversation | None:
    """The last branch up to its last reply, if the server keeps all of that and counts its size."""
    if not (length := recent.kept_length(log)) or any(map(is_reply, log[length:])):
        return None
    path = branch(log)
    last = last_reply_at(path)
    return None if last is None else Conversation(path[: last + 1])


def note_messages(start: Conversation) -> None:
    recent.note("messages", start.entries, None, start)


def take_noted_messages(conversation: Conversation) -> None:
    if conversation.is_unread and recent.is_kept(conversation.entries):
        path = branch(conversation.entries)
        if found := recent.noted("messages", path, None):
            count, earlier = found
            conversation.go_on_from(earlier, path[count:])
