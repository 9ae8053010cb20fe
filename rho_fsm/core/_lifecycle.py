"""The lifecycle: eight phases, the guarded transitions between them, and their entry actions.

This chart is what runs, and what the diagrams are drawn from. `step` applies an input to a draft
of the next state, which is the chart's model, and sends `advance` whenever the phase has nothing
left to wait for. The first transition whose guard holds is taken; if none holds, the chart raises.
`turn_start` and `ended` wait for nothing, so their transitions need no event.
"""

from statemachine import State, StateChart

from rho_fsm.core._chart_callbacks import Guards, action, guard
from rho_fsm.core._draft import Draft
from rho_fsm.core.calls import _batch as batch
from rho_fsm.core.phases import _compaction as compaction
from rho_fsm.core.phases import _reply as reply
from rho_fsm.core.phases import _retry as retry
from rho_fsm.core.phases import _run as run


def ready_for_model(draft: Draft) -> bool:
    return not (
        run.must_halt(draft) or batch.calls_unanswered(draft) or compaction.over_threshold(draft)
    )


class Lifecycle(StateChart[Draft]):
    allow_event_without_transition = False
    catch_errors_as_events = False
    atomic_configuration_update = True
    listeners = (Guards,)

    idle = State(initial=True)
    turn_start = State(enter=action(run.start_turn))
    streaming = State(enter=action(reply.ask_model))
    compacting = State(enter=action(compaction.begin))
    retrying = State(enter=action(retry.schedule))
    tools_running = State(enter=action(batch.begin))
    turn_end = State(enter=action(run.end_turn))
    ended = State(enter=action(run.end))

    # The most common transition comes first, because each guard that is tried costs time.
    turn_start.to(streaming, cond=guard(ready_for_model))
    turn_start.to(turn_end, cond=guard(run.must_halt))
    turn_start.to(tools_running, cond=guard(batch.calls_unanswered))
    turn_start.to(compacting, cond=guard(compaction.over_threshold))

    ended.to(idle, cond=guard(run.nothing_queued))

    advance = (
        idle.to(compacting, cond=guard(compaction.asked_by_user))
        | idle.to(turn_start, cond=guard(run.has_work), on=action(run.begin))
        | streaming.to(tools_running, cond=guard(reply.has_calls))
        | streaming.to(retrying, cond=guard(retry.can_retry))
        | streaming.to(compacting, cond=guard(compaction.first_overflow))
        | streaming.to(turn_end, cond=guard(reply.no_calls))
        | compacting.to(idle, cond=guard(compaction.was_manual), on=action(compaction.leave))
        | compacting.to(streaming, cond=guard(run.may_call_model))
        | compacting.to(turn_end, cond=guard(run.must_halt))
        | retrying.to(streaming, cond=guard(run.may_call_model))
        | retrying.to(turn_end, cond=guard(run.must_halt))
        | tools_running.to(turn_end, cond=guard(batch.answered_or_paused))
        | turn_end.to(turn_start, cond=guard(run.more_to_do))
        | turn_end.to(ended, cond=guard(run.has_end_reason))
    )
