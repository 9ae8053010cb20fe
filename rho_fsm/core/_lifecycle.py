"""The lifecycle: eight phases, the guarded transitions between them, and their entry actions.

This chart is what runs, and what the diagrams are drawn from. `step` applies an input to a draft
of the next state, which is the chart's model, and sends `advance` whenever the phase has nothing
left to wait for. The first transition whose guard holds is taken; if none holds, the chart raises.
`turn_start` and `ended` wait for nothing, so their transitions need no event.
"""

from collections.abc import Callable
from typing import Any

from statemachine import State, StateChart

from rho_fsm.core import _batch as batch
from rho_fsm.core import _compaction as compaction
from rho_fsm.core import _reply as reply
from rho_fsm.core import _retry as retry
from rho_fsm.core import _run as run
from rho_fsm.core._draft import Draft


def _(function: Callable[[Draft], Any]) -> Callable[[Draft], Any]:
    """Wrap `function` for the chart, which passes the draft to a parameter named `model`."""

    def callback(model: Draft) -> Any:
        return function(model)

    callback.__name__ = function.__name__
    vars(callback)["on_draft"] = function  # `TableChart` calls the function without the wrapper.
    return callback


def ready_for_model(draft: Draft) -> bool:
    return not (
        run.must_halt(draft) or batch.calls_unanswered(draft) or compaction.over_threshold(draft)
    )


class Lifecycle(StateChart[Draft]):
    allow_event_without_transition = False
    catch_errors_as_events = False
    atomic_configuration_update = True

    idle = State(initial=True)
    turn_start = State(enter=_(run.start_turn))
    streaming = State(enter=_(reply.ask_model))
    compacting = State(enter=_(compaction.begin))
    retrying = State(enter=_(retry.schedule))
    tools_running = State(enter=_(batch.begin))
    turn_end = State(enter=_(run.end_turn))
    ended = State(enter=_(run.end))

    # The most common transition comes first, because each guard that is tried costs time.
    turn_start.to(streaming, cond=_(ready_for_model))
    turn_start.to(turn_end, cond=_(run.must_halt))
    turn_start.to(tools_running, cond=_(batch.calls_unanswered))
    turn_start.to(compacting, cond=_(compaction.over_threshold))

    ended.to(idle, cond=_(run.nothing_queued))

    advance = (
        idle.to(compacting, cond=_(compaction.asked_by_user))
        | idle.to(turn_start, cond=_(run.has_work), on=_(run.begin))
        | streaming.to(tools_running, cond=_(reply.has_calls))
        | streaming.to(retrying, cond=_(retry.can_retry))
        | streaming.to(compacting, cond=_(compaction.first_overflow))
        | streaming.to(turn_end, cond=_(reply.no_calls))
        | compacting.to(idle, cond=_(compaction.was_manual), on=_(compaction.leave))
        | compacting.to(streaming, cond=_(run.may_call_model))
        | compacting.to(turn_end, cond=_(run.must_halt))
        | retrying.to(streaming, cond=_(run.may_call_model))
        | retrying.to(turn_end, cond=_(run.must_halt))
        | tools_running.to(turn_end, cond=_(batch.answered_or_paused))
        | turn_end.to(turn_start, cond=_(run.more_to_do))
        | turn_end.to(ended, cond=_(run.has_end_reason))
    )
