"""What each input does to the draft. No phase changes here: that is the chart's job."""

from typing import assert_never

from attrs import evolve

from rho_fsm.base.replace import replace
from rho_fsm.core import inputs
from rho_fsm.core._draft import Draft
from rho_fsm.core._state import Compacting, Turn
from rho_fsm.core.calls import _batch, _guests, _pending
from rho_fsm.core.phases import _compaction, _queues, _reply
from rho_fsm.events import Error
from rho_fsm.formats import records
from rho_fsm.rules.wording import reminder


def command(draft: Draft, input: inputs.Command) -> None:
    idle, queues = draft.phase == "idle", draft.queues
    match input:
        case inputs.Prompt():
            _prompt(draft, input)
        case inputs.Steer(text) | inputs.FollowUp(text) if idle and not queues.messages:
            _prompt(draft, inputs.Prompt(text))
        case inputs.Steer(text):
            _queues.add_message(draft, "steering", text)
        case inputs.FollowUp(text):
            _queues.add_message(draft, "follow_up", text)
        case inputs.Notify(text):
            _queues.add_notice(draft, text)
        case inputs.Resume():
            _resume(draft, input)
        case inputs.Compact(instructions):
            draft.turn = Turn(compaction=Compacting("manual", instructions))
        case inputs.Stop(after_turn):
            if draft.run.stop != "now":
                draft.run = replace(draft.run, stop="after_turn" if after_turn else "now")
        case inputs.Pause():
            draft.run = replace(draft.run, pausing=True)
        case inputs.Approve() | inputs.Deny() | inputs.GiveResult():
            _pending.answer_live(draft, *_pending.decisions_in(input))
        case inputs.Resolve(call_id, happened):
            # While its batch is open, the call's own result will tell the model.
            tell = draft.behaviour.tracks_doubt and call_id in draft.outline.memory.unresolved
            draft.record(
                records.Resolved(call_id, "took_effect" if happened else "no_effect", tell=tell)
            )
        case inputs.SetModel(model):
            draft.queues = replace(queues, setup=evolve(queues.setup or draft.setup, model=model))
        case inputs.SetEffort(effort):
            draft.queues = replace(queues, setup=evolve(queues.setup or draft.setup, effort=effort))
        case inputs.SetTools(toolset):
            setup = evolve(queues.setup or draft.setup, toolset=toolset)
            draft.queues = replace(queues, setup=setup)
        case inputs.Flush():
            pass  # Every step that ends idle stores the deferred notices and setup changes.
        case inputs.Load():
            draft.session = input.session or draft.session
            draft.setup = input.setup or draft.setup
            draft.setup.rulebook.check(input.outline.memory)
            draft.outline = input.outline.with_starts(draft.setup.rulebook)
            draft.revision = max(input.revision, draft.revision)
        case _:
            assert_never(input)


def _prompt(draft: Draft, input: inputs.Prompt) -> None:
    waits = _pending.holds_back(draft.close().state, input.on_pending, draft.now)
    draft.queues = replace(draft.queues, prompt=input.text, images=input.images, files=input.files)
    if waits:
        _queues.hold_prompt(draft)
        draft.run = replace(draft.run, resuming=True, needs_reply=True)


def _resume(draft: Draft, input: inputs.Resume) -> None:
    outline = draft.outline
    needs_reply = outline.open is not None or outline.awaits_reply
    draft.run = replace(
        draft.run, resuming=True, needs_reply=needs_reply, decisions=input.decisions
    )
    for decision in input.decisions:
        if not _pending.store_late(draft, decision):
            _pending.store(draft, decision)
    if not draft.run.needs_reply and (debts := list(draft.setup.rulebook.debts(outline.memory))):
        # The run was cut short after the model stopped with a rule still unsatisfied.
        draft.run = replace(draft.run, needs_reply=True)
        draft.defer_notice(reminder(debts))


def outcome(draft: Draft, input: inputs.Outcome) -> None:
    """Apply the answer to an effect that is still awaited."""
    if (index := draft.turn.calls.by_effect.get(input.effect)) is not None:
        return _batch.answered(draft, index, input)
    if guest := next((each for each in draft.turn.guests if each.effect == input.effect), None):
        return _guests.answered(draft, guest, input)
    draft.turn = replace(draft.turn, awaiting=None)
    match draft.phase, input:
        case "streaming", inputs.ModelReplied(_, reply):
            _reply.accept(draft, reply)
        case "streaming", inputs.ModelFailed(_, failure, usage, fees):
            draft.spend(usage, draft.model, fees)
            draft.turn = replace(draft.turn, failure=failure)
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
    """Interrupt whatever the current phase waits for, after a stop or a failed write."""
    draft.turn = replace(draft.turn, awaiting=None)
    if draft.phase == "tools_running":
        _batch.interrupt(draft)
    elif draft.phase == "compacting":
        _compaction.interrupt(draft)
    elif draft.phase == "turn_end" and draft.run.error:
        # `TurnEnd` was already emitted without this error, so report the error here.
        draft.emit(Error(draft.run.error))
