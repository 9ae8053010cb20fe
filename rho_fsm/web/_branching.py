"""Decides whether a client's newest message is new, is a repeat, or starts a new branch."""

from collections.abc import Sequence
from typing import NamedTuple

from starlette.exceptions import HTTPException

from rho_fsm import core
from rho_fsm.entries import Entry, MessageEntry
from rho_fsm.errors import ConfigError
from rho_fsm.formats import records
from rho_fsm.formats.attachments import load_files
from rho_fsm.messages import AssistantMessage, Text, ToolResultMessage, UserMessage
from rho_fsm.web._receipts import is_receipt, message_ids, new_receipt, was_received
from rho_fsm.web._request import Intent, Message, invalid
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
    receipt: Entry | None = None  # None if the message asks for nothing new.
    # If None while there is a receipt, the stored prompt is answered again.
    prompt: Message | None = None


def plan_for(intent: Intent, log: Sequence[Entry], setup: core.Setup, others_decide: bool) -> Plan:
    """`others_decide` says that a call waits for somebody other than the person who writes."""
    message, request_id = intent.message, intent.request_id
    if message is None:
        return Plan()
    if message.id not in message_ids(log).values():
        return Plan(new_receipt(log[-1].id if log else None, message.id, request_id, True), message)
    if not intent.starts_over or was_received(log, message.id, request_id):
        return Plan()
    branch = core.branch(log)
    ids = message_ids(branch)
    for at, entry in enumerate(branch):
        stored = entry.message if isinstance(entry, MessageEntry) else None
        if isinstance(stored, UserMessage) and ids[entry.id] == message.id:
            if others_decide:
                raise HTTPException(409, _WOULD_CANCEL)
            if _is_unchanged(message, stored):
                parent = _regenerate_after(branch[at:], setup)
                return Plan(new_receipt(parent, message.id, request_id, False))
            if _last_action(branch[at:], setup) is not None:
                raise HTTPException(409, _WOULD_FORGET)
            before = branch[at - 1] if at and is_receipt(branch[at - 1]) else entry
            return Plan(new_receipt(before.parent_id, message.id, request_id, True), message)
    return Plan()  # The message is on an abandoned branch.


def _is_unchanged(message: Message, stored: UserMessage) -> bool:
    """After a snapshot, the page's text names the attachments, and it no longer has their data."""
    if not message.files:
        return message.text == shown_text(stored)
    try:
        given = {block.data for block in load_files(message.files)}
    except ConfigError as error:
        raise invalid(str(error)) from None
    attached = {block.data for block in stored.content if not isinstance(block, Text)}
    return (message.text, given) == (stored.text, attached)


def _regenerate_after(tail: list[Entry], setup: core.Setup) -> str:
    """Return the id of the entry to regenerate from. `tail` starts with the prompt.

    That entry is the prompt, unless a tool has acted since, in which case it is that batch's last
    result. A branch without the call would let the model repeat it, and the rules would allow that.
    """
    if (acted := _last_action(tail, setup)) is None:
        return tail[0].id
    roles = [entry.message.role if isinstance(entry, MessageEntry) else "" for entry in tail]
    end = next((at for at in range(acted, len(tail)) if roles[at] == "assistant"), len(tail))
    results = [at for at in range(acted, end) if roles[at] == "toolResult"]
    if "user" in roles[1:acted] or not results:
        raise HTTPException(409, _WOULD_FORGET)
    return tail[results[-1]].id


def _last_action(tail: list[Entry], setup: core.Setup) -> int | None:
    """Return the index of the last entry that a new branch must keep.

    It shows that a call ran which may not simply be repeated, or that a named person denied a call.
    """
    names: dict[str, str] = {}
    last = None
    for at, entry in enumerate(tail):
        match entry.message if isinstance(entry, MessageEntry) else records.record_in(entry):
            case AssistantMessage() as reply:
                names = {call.id: call.name for call in reply.calls}
            case ToolResultMessage(name=name, is_error=False) if _counts(name, setup):
                last = at
            case records.ToolStart(call_id) if _counts(names.get(call_id, ""), setup):
                last = at
            case records.ChildStart() as start if not start.read_only or _is_limited(
                start.name, setup
            ):
                last = at
            case records.Decided(approved=False, by=str()):
                last = at
    return last


def _counts(name: str, setup: core.Setup) -> bool:
    tool = setup.toolset.find(name)
    if tool and tool.read_only:
        return _is_limited(name, setup)
    is_ruled = any(rule.column(name) is not None for rule in setup.rules)
    return is_ruled or not (tool and tool.idempotent)


def _is_limited(name: str, setup: core.Setup) -> bool:
    """Whether forgetting a call that only reads could let a page have more of them than allowed."""
    forms = ("at_most", "machine")
    return any(rule.form in forms and rule.column(name) is not None for rule in setup.rules)
