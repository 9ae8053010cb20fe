"""The lifecycle: eight phases, the guarded transitions between them, and their entry actions.

This chart is what runs, and what the diagrams are drawn from. `step` applies an input to a draft
of the next state, which is the chart's model, and sends `advance` whenever the phase has nothing
left to wait for. The first transition whose guard holds is taken; if none holds, the chart raises.
`turn_start` and `ended` wait for nothing, so their transitions need no event.
"""

from statemachine import State, StateChart

from rho_fsm.core._chart_callbacks import on_draft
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

    idle = State(initial=True)
    turn_start = State(enter=on_draft(run.start_turn))
    streaming = State(enter=on_draft(reply.ask_model))
    compacting = State(enter=on_draft(compaction.begin))
    retrying = State(enter=on_draft(retry.schedule))
    tools_running = State(enter=on_draft(batch.begin))
    turn_end = State(enter=on_draft(run.end_turn))
    ended = State(enter=on_draft(run.end))

    # The most common transition comes first, because each guard that is tried costs time.
    turn_start.to(streaming, cond=on_draft(ready_for_model))
    turn_start.to(turn_end, cond=on_draft(run.must_halt))
    turn_start.to(tools_running, cond=on_draft(batch.calls_unanswered))
    turn_start.to(compacting, cond=on_draft(compaction.over_threshold))

    ended.to(idle, cond=on_draft(run.nothing_queued))

    advance = (
        idle.to(compacting, cond=on_draft(compaction.asked_by_user))
        | idle.to(turn_start, cond=on_draft(run.has_work), on=on_draft(run.begin))
        | streaming.to(tools_running, cond=on_draft(reply.has_calls))
        | streaming.to(retrying, cond=on_draft(retry.can_retry))
        | streaming.to(compacting, cond=on_draft(compaction.first_overflow))
        | streaming.to(turn_end, cond=on_draft(reply.no_calls))
        | compacting.to(idle, cond=on_draft(compaction.was_manual), on=on_draft(compaction.leave))
        | compacting.to(streaming, cond=on_draft(run.may_call_model))
        | compacting.to(turn_end, cond=on_draft(run.must_halt))
        | retrying.to(streaming, cond=on_draft(run.may_call_model))
        | retrying.to(turn_end, cond=on_draft(run.must_halt))
        | tools_running.to(turn_end, cond=on_draft(batch.answered_or_paused))
        | turn_end.to(turn_start, cond=on_draft(run.more_to_do))
        | turn_end.to(ended, cond=on_draft(run.has_end_reason))
    )
