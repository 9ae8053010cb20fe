"""Decides whether a client's newest message is new, is a repeat, or starts a new branch."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from attrs import evolve
from starlette.exceptions import HTTPException

from rho_fsm import core
from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.messages import File, Image, Text, UserMessage
from rho_fsm.runtime import Agent
from rho_fsm.runtime.asking import is_for_others
from rho_fsm.runtime.driving.arguments import as_prompt
from rho_fsm.runtime.driving.hooks import CheckInput
from rho_fsm.runtime.driving.screening import with_checked_message
from rho_fsm.web._attachments import loaded
from rho_fsm.web._kept import carried_over, last_action
from rho_fsm.web._receipts import chained, message_ids, new_receipt, was_received
from rho_fsm.web._request import Intent, Message
from rho_fsm.web._transcript import shown_text

_WOULD_FORGET = (
    "This message cannot be edited or answered again, because a tool has acted or a call has "
    "been denied since. Send a new message."
)
_WOULD_CANCEL = (
    "This message cannot be edited or answered again while a call waits for somebody else's "
    "approval. Send a new message."
)


class Plan(NamedTuple):
    # The receipt, and what a new branch takes along. None if the message asks for nothing new.
    entries: list[Entry] | None = None
    # If None while there are entries, the stored prompt is answered again.
    prompt: Message | None = None


def may_be_new(intent: Intent, log: Sequence[Entry]) -> bool:
    """Whether the request's message could start a run."""
    if (message := intent.message) is None:
        return False
    return message.id not in message_ids(log).values() or _starts_over(intent, message, log)


def _starts_over(intent: Intent, message: Message, log: Sequence[Entry]) -> bool:
    return intent.starts_over and not was_received(log, message.id, intent.request_id)


async def plan_for(intent: Intent, log: Sequence[Entry], agent: Agent[object]) -> Plan:
    message, request_id = intent.message, intent.request_id
    if message is None:
        return Plan()
    is_new = message.id not in message_ids(log).values()
    if not (is_new or _starts_over(intent, message, log)):
        return Plan()
    message = evolve(message, files=loaded(message.text, message.files))
    if is_new:
        return Plan(
            [new_receipt(log[-1].id if log else None, message.id, request_id, True)], message
        )
    branch = core.branch(log)
    ids = message_ids(branch)
    for at, entry in enumerate(branch):
        stored = entry.message if isinstance(entry, MessageEntry) else None
        if isinstance(stored, UserMessage) and ids[entry.id] == message.id:
            message = _with_named_files(message, stored)
            is_edit = not await _is_unchanged(message, stored, agent.adapters.check_input)
            if not (is_edit or intent.regenerates):
                return Plan()  # An edit that was sent twice.
            if any(map(is_for_others, agent.pending)):
                raise HTTPException(409, _WOULD_CANCEL)
            if is_edit and last_action(branch[at:], agent.setup, is_edit) is not None:
                raise HTTPException(409, _WOULD_FORGET)
            cut = at if is_edit else at + _kept_by_regenerating(branch[at:], agent.setup)
            parent = branch[cut - 1].id if cut else None
            entries = [new_receipt(parent, message.id, request_id, is_edit)]
            entries += chained(entries[0].id, carried_over(branch[cut:]))
            return Plan(entries, message if is_edit else None)
    return Plan()  # The message is on an abandoned branch.


def _with_named_files(message: Message, stored: UserMessage) -> Message:
    """After a reload, the page's text names the attachments, and it no longer has their data."""
    names = shown_text(stored).removesuffix(stored.text)
    if not (names and message.text.startswith(names)):
        return message
    files = [*_files_of(stored), *message.files]
    return Message(message.id, message.text.removeprefix(names), files)


async def _is_unchanged(message: Message, stored: UserMessage, check: CheckInput | None) -> bool:
    """The page may have the message as it was typed, or as `check_input` left it.

    No digest of the typed one is stored, since a redacted number could be guessed from it.
    """
    given = as_prompt(message.text, files=message.files)
    forms = [given]
    if check:
        with contextlib.suppress(Exception):  # It is then an edit, which the run refuses.
            forms.append(await with_checked_message(check, given))
    had = stored.text, _files_of(stored)
    return any((form.text, [*form.images, *form.files]) == had for form in forms)


def _files_of(message: UserMessage) -> list[File | Image]:
    return [block for block in message.content if not isinstance(block, Text)]


def _kept_by_regenerating(tail: list[Entry], setup: core.Setup) -> int:
    """Return how many entries of `tail`, which starts with the prompt, stay on the new branch.

    That is only the prompt, unless a tool has acted since. Then all stays, up to that batch's last
    result. A branch without the call would let the model repeat it, and the rules would allow that.
    """
    if (acted := last_action(tail, setup, is_edit=False)) is None:
        return 1
    roles = [entry.message.role if isinstance(entry, MessageEntry) else "" for entry in tail]
    end = next((at for at in range(acted + 1, len(tail)) if roles[at] == "assistant"), len(tail))
    results = [at for at in range(acted, end) if roles[at] == "toolResult"]
    if "user" in roles[1:acted] or not results:
        raise HTTPException(409, _WOULD_FORGET)
    return results[-1] + 1
