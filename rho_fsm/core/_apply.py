"""What each input does to the draft. No phase changes here: that is the chart's job."""

from typing import assert_never

from attrs import evolve

from rho_fsm import limits
from rho_fsm.core import _batch, _compaction, _queues, _reply, inputs
from rho_fsm.core._draft import Draft
from rho_fsm.core._state import Compacting, State, Turn


def refusal(state: State, command: inputs.Command, ahead: int = 0) -> str | None:
    """Why `command` cannot be taken in `state`, if it cannot. `step` would ignore it.

    `ahead` counts the commands of its kind that a driver has yet to step before it.
    """
    queues = state.queues
    match command:
        case inputs.Prompt() | inputs.Resume() | inputs.Compact() | inputs.Load() if (
            state.phase != "idle"
        ):
            return f"the agent is busy ({state.phase}): wait for it, or use steer or follow_up"
        case inputs.Resume(approvals):
            open = state.outline.open
            if open is None and not state.outline.awaits_reply:
                return "there is nothing to resume: the session has no unanswered message or call"
            names = {call.id: call.name for call in (open.calls if open else ())}
            for call_id, approved in approvals.items():
                if call_id not in names:
                    return f"no unanswered call has the id {call_id!r}"
                if approved and state.setup.toolset.find(names[call_id]) is None:
                    return f"the approved call needs the tool {names[call_id]!r}, which is missing"
        case inputs.Steer():
            return _full("steering", len(queues.steering) + ahead)
        case inputs.FollowUp():
            return _full("follow-up", len(queues.follow_up) + ahead)
        case inputs.Notify():
            return _full("notice", len(queues.notices) + ahead)
        case inputs.Approve(call_id) | inputs.Deny(call_id):
            if not any(c.call.id == call_id and c.status == "asking" for c in state.turn.calls):
                paused = state.phase == "idle" and state.outline.open
                hint = f": the run has ended, so use resume(approvals={{{call_id!r}: ...}})"
                return f"no call {call_id!r} is waiting for approval{hint if paused else ''}"
    return None


def _full(name: str, length: int) -> str | None:
    if length < limits.QUEUED_MESSAGES:
        return None
    return f"the {name} queue is full: it holds {limits.QUEUED_MESSAGES} messages at most"


def command(draft: Draft, input: inputs.Command) -> None:
    idle, queues = draft.phase == "idle", draft.queues
    match input:
        case inputs.Prompt(text, images):
            draft.queues = evolve(queues, prompt=text, images=images)
        case inputs.Steer(text) | inputs.FollowUp(text) if idle:
            draft.queues = evolve(queues, prompt=text)
        case inputs.Steer(text):
            _queues.replace(draft, evolve(queues, steering=(*queues.steering, text)))
        case inputs.FollowUp(text):
            _queues.replace(draft, evolve(queues, follow_up=(*queues.follow_up, text)))
        case inputs.Notify(text):
            draft.defer_notice(text)
        case inputs.Resume(approvals):
            draft.run = evolve(draft.run, resuming=True, needs_reply=True, approvals=approvals)
        case inputs.Compact(instructions):
            draft.turn = Turn(compaction=Compacting("manual", instructions))
        case inputs.Stop(after_turn):
            if draft.run.stop != "now":
                draft.run = evolve(draft.run, stop="after_turn" if after_turn else "now")
        case inputs.Pause():
            draft.run = evolve(draft.run, pausing=True)
        case inputs.Approve(call_id) | inputs.Deny(call_id):
            call = next(call for call in draft.turn.calls if call.call.id == call_id)
            reason = input.reason if isinstance(input, inputs.Deny) else ""
            approved = isinstance(input, inputs.Approve)
            _batch.replace(draft, call, _batch.decided(draft, call, approved, reason))
        case inputs.SetModel(model):
            draft.queues = evolve(queues, setup=evolve(queues.setup or draft.setup, model=model))
        case inputs.SetEffort(effort):
            draft.queues = evolve(queues, setup=evolve(queues.setup or draft.setup, effort=effort))
        case inputs.SetTools(toolset):
            setup = evolve(queues.setup or draft.setup, toolset=toolset)
            draft.queues = evolve(queues, setup=setup)
        case inputs.Load(outline):
            draft.outline = outline
        case _:
            assert_never(input)


def outcome(draft: Draft, input: inputs.Outcome) -> None:
    """Apply the answer to an effect that is still awaited."""
    if call := next((call for call in draft.turn.calls if call.effect == input.effect), None):
        match input:
            case inputs.CallChecked(_, why):
                _batch.replace(draft, call, _batch.checked(draft, call, why))
            case inputs.ToolFinished():
                _batch.replace(draft, call, _batch.finished(draft, call, input))
            case inputs.NotStarted():
                _batch.replace(draft, call, _batch.never_started(draft, call))
        return

    draft.turn = evolve(draft.turn, awaiting=None)
    match draft.phase, input:
        case "streaming", inputs.ModelReplied(_, reply):
            _reply.accept(draft, reply)
        case "streaming", inputs.ModelFailed(_, failure, usage):
            draft.spend(usage, draft.model)
            draft.turn = evolve(draft.turn, failure=failure)
        case "compacting", inputs.ModelReplied(_, reply):
            _compaction.accept(draft, reply)
        case "compacting", inputs.ModelFailed(_, failure, usage):
            _compaction.fail(draft, failure, usage)
        case "compacting", inputs.TimerFired() if not draft.run.store_failed:
            _compaction.ask_for_summary(draft)
        case "tools_running", inputs.TimerFired():
            _batch.abandon(draft)
        case _, inputs.TimerFired():
            pass
        case _:
            raise ValueError(f"{type(input).__name__} does not answer effect {input.effect}")


def interrupt(draft: Draft) -> None:
    """End the phase's wait, for a stop or a failed store."""
    draft.turn = evolve(draft.turn, awaiting=None)
    if draft.phase == "tools_running":
        _batch.interrupt(draft)
    elif draft.phase == "compacting":
        _compaction.interrupt(draft)
