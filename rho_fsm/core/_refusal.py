"""Which commands a state cannot take, and why."""

from rho_fsm import limits
from rho_fsm.core import inputs
from rho_fsm.core._state import State
from rho_fsm.core._views import unresolved_calls
from rho_fsm.core.calls import _pending
from rho_fsm.core.log._outline import Outline
from rho_fsm.rules.rule import Label, spelt


def refusal(state: State, command: inputs.Command, ahead: int = 0) -> str | None:
    """Why `command` cannot be taken in `state`, if it cannot. `step` would ignore it.

    `ahead` is the number of commands of the same kind that are ahead of it in the driver's inbox.
    """
    queues, outline, queued = state.queues, state.outline, state.outline.queued
    now = command.at
    if isinstance(command, inputs.Opening) and (why := why_not_labels(state.setup.labels, outline)):
        return why
    match command:
        case inputs.Prompt() | inputs.Resume() | inputs.Compact() | inputs.Load() if (
            state.phase != "idle"
        ):
            return f"the agent is busy ({state.phase}): wait for it, or use steer or follow_up"
        case inputs.Prompt(on_pending="refuse") if pending := _pending.pending_calls(state, now):
            calls = ", ".join(f"{call.id!r} ({call.name})" for call in pending)
            return f"the session has pending calls: answer {calls} with resume first"
        case inputs.Prompt(on_pending="queue" | None):
            return _why_queue_full("prompt", len(queued.prompt))
        case inputs.Resume():
            has_messages = queued.steering or queued.follow_up or queued.prompt
            owes = outline.items and any(state.setup.rulebook.debts(outline.memory))
            late = _pending.late_calls(state, command.decisions)
            if outline.open is None and not (outline.awaits_reply or has_messages or owes or late):
                nothing = (
                    "there is nothing to resume: the session has no unanswered message or call"
                )
                return _why_too_late(state, command) or nothing
            why = _pending.why_not_on_resume(state, command.decisions, now)
            return why and (_why_too_late(state, command) or why)
        case inputs.Steer() if state.phase != "idle" or ahead:
            return _why_queue_full("steering", len(queued.steering) + len(queues.steering) + ahead)
        case inputs.FollowUp() if state.phase != "idle" or ahead:
            return _why_queue_full(
                "follow-up", len(queued.follow_up) + len(queues.follow_up) + ahead
            )
        case inputs.Notify():
            return _why_queue_full("notice", len(queued.notice) + len(queues.notices) + ahead)
        case inputs.Approve() | inputs.Deny() | inputs.GiveResult():
            why = _pending.why_not_live(state, _pending.decisions_in(command)[0], now)
            return why and (_why_too_late(state, command) or why)
        case inputs.Resolve(call_id) if all(c.id != call_id for c in unresolved_calls(state)):
            return f"no call {call_id!r} has an unknown outcome{_if_ended(state, call_id)}"
    return None


def why_not_labels(labels: dict[str, Label], outline: Outline) -> str | None:
    for name, value in labels.items():
        if spelt(stored := outline.labels.get(name, value)) != spelt(value):
            return f"the label {name!r} of this session is {stored!r}, and cannot be {value!r}"
    return None


def _why_too_late(state: State, command: inputs.Command) -> str | None:
    for call_id in (each.call_id for each in _pending.decisions_in(command) if each.result):
        if ended := _if_ended(state, call_id):
            return f"the result for {call_id!r} came too late, and was not stored{ended}"
    return None


def _if_ended(state: State, call_id: str) -> str:
    outline = state.outline
    is_open = call_id in outline.memory.unresolved or (outline.open and outline.open.find(call_id))
    if is_open or not (call_id in outline.call_ids or call_id in outline.retired_call_ids):
        return ""
    ended = ": the call has already ended, or been resolved, and the rules go by that"
    advice = ". If it took effect after all, give ledger.resolve happened=True"
    return ended + advice if state.setup.gate == "ledger" else ended


def _why_queue_full(name: str, length: int) -> str | None:
    if length < limits.QUEUED_MESSAGES:
        return None
    return f"the {name} queue is full: it holds {limits.QUEUED_MESSAGES} messages at most"
