"""How runs and turns begin and end, and why."""

from rho_fsm.base.replace import replace
from rho_fsm.core._draft import Draft
from rho_fsm.core._state import Turn
from rho_fsm.core.effects import NextTurn
from rho_fsm.core.phases import _ending, _queues, _reply
from rho_fsm.entries import ModelChangeEntry
from rho_fsm.events import AgentEnd, AgentStart, EndReason, Error, TurnEnd, TurnStart
from rho_fsm.formats import records


def has_work(draft: Draft) -> bool:
    """There is a message to answer, or a run to resume."""
    return draft.run.resuming or draft.run.has_messages or not nothing_queued(draft)


def nothing_queued(draft: Draft) -> bool:
    """No message waits, since agent_end has handed back any that were not sent."""
    queues = draft.queues
    return queues.prompt is None and not queues.steering and not queues.follow_up


def must_halt(draft: Draft) -> bool:
    """The run has failed, was told to stop now, or has used up its cost or its tokens."""
    if draft.turn.closing:
        return False
    return draft.interrupted or draft.run.error is not None or draft.capped


def may_call_model(draft: Draft) -> bool:
    """Nothing halts the run."""
    return not must_halt(draft)


def more_to_do(draft: Draft) -> bool:
    """The model must reply, or a message or a call must be dealt with, and no limit is met."""
    return end_reason(draft) is None


def has_end_reason(draft: Draft) -> bool:
    """The run is done, stopped, paused for an answer, failed, or at one of its limits."""
    return end_reason(draft) is not None


def end_reason(draft: Draft) -> EndReason | None:
    run = draft.run
    if run.error is not None:
        return "error"
    if _calls_wait(draft) and draft.behaviour.stops_cleanly:
        return None if run.stop == "now" else "paused"  # One more turn ends the calls.
    if run.stop:
        return "stopped"
    if _calls_wait(draft):
        return "paused"
    if not run.needs_reply and nothing_queued(draft) and not _queues.has_stored_messages(draft):
        return "done"
    if run.iterations >= draft.setup.policy.max_iterations:
        return "max_iterations"
    if draft.budget == 0:
        return "cost_cap"
    return "token_cap" if draft.capped else None


def _calls_wait(draft: Draft) -> bool:
    return bool(draft.turn.calls) and not draft.turn.results


def begin(draft: Draft) -> None:
    draft.emit(AgentStart())
    if new := {k: v for k, v in draft.setup.labels.items() if k not in draft.outline.labels}:
        draft.record(records.Labelled(new))
    _queues.take_up_left_overs(draft)
    # The stop was requested during a manual compaction, so there is no turn to finish first.
    if draft.run.stop:
        draft.run = replace(draft.run, stop="now")


def start_turn(draft: Draft) -> None:
    run = draft.run
    recovery = draft.outline.open is not None
    draft.run = replace(run, turns=run.turns + 1, iterations=run.iterations + (not recovery))
    draft.turn = Turn(recovery=recovery, closing=_calls_wait(draft))
    draft.emit(TurnStart(draft.run.turns))
    if not recovery and not must_halt(draft):
        _queues.deliver_deferred(draft)
        _queues.deliver_messages(draft)


def end_turn(draft: Draft) -> None:
    if draft.run.store_failed and draft.run.error:
        draft.emit(Error(draft.run.error))
    error = _reply.give_up(draft) if draft.turn.reply_open else None
    if (draft.setup.output_tool or draft.setup.rules) and not (draft.run.stop or draft.run.error):
        _ending.send_back_if_unfinished(draft, would_be_done=end_reason(draft) == "done")
    turn = draft.turn = replace(draft.turn, compaction=None)
    draft.emit(TurnEnd(draft.run.turns, turn.reply, list(turn.results), draft.run.error or error))
    pauses = draft.behaviour.stops_cleanly and end_reason(draft) == "paused"
    if draft.behaviour.rests_between_turns and (pauses or more_to_do(draft)):
        draft.wait_for(NextTurn(draft.effect_id()))


def end(draft: Draft) -> None:
    reason = end_reason(draft)
    assert reason is not None
    if draft.setup.policy.keep_unsent:
        _queues.keep_unsent(draft)
    _queues.deliver_deferred(draft)
    # Record the primary model again, or pi would take the fallback for the session's model.
    if draft.run.fallback == "active":
        model = draft.setup.model
        draft.store(ModelChangeEntry(*draft.next_place(), model.provider, model.id))
    draft.emit(AgentEnd(reason, _queues.take_unsent(draft)))
    draft.run = replace(draft.run, resuming=False, has_messages=False)
