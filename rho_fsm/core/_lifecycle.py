"""The lifecycle: eight phases, the guarded transitions between them, and their entry actions.

This chart is what runs, and what the diagrams are drawn from. `step` applies an input to a draft
of the next state, which is the chart's model, and sends `advance` whenever the phase has nothing
left to wait for. The first transition whose guard holds is taken; if none holds, the chart raises.
`turn_start` and `ended` wait for nothing, so their transitions need no event.

The first line of each guard's docstring is its entry in the diagram's key.
"""

from collections.abc import Iterable
from typing import Any, Final, Literal, TypeAlias

from statemachine import State, StateChart

from rho_fsm import events
from rho_fsm.core._chart_callbacks import on_draft
from rho_fsm.core._draft import Draft
from rho_fsm.core.calls import _batch as batch
from rho_fsm.core.phases import _compaction as compaction
from rho_fsm.core.phases import _reply as reply
from rho_fsm.core.phases import _retry as retry
from rho_fsm.core.phases import _run as run

MessageKind: TypeAlias = Literal[
    "user", "reply", "failed reply", "recovered reply", "result", "notice"
]
# Message events occur in several phases, so those come with the kind of their message.
Emitted: TypeAlias = tuple[type[events.Event], MessageKind | None]


class Phase(State):
    """A state, with the events that no other state emits."""

    def __init__(self, emits: Iterable[type[events.Event] | Emitted], **options: Any) -> None:
        super().__init__(**options)
        self.emits = [each if isinstance(each, tuple) else (each, None) for each in emits]


def _message(kind: MessageKind) -> list[Emitted]:
    return [(events.MessageStart, kind), (events.MessageEnd, kind)]


def ready_for_model(draft: Draft) -> bool:
    """Nothing halts the run, every call has its result, and the context fits."""
    return not (
        run.must_halt(draft) or batch.calls_unanswered(draft) or compaction.over_threshold(draft)
    )


class Lifecycle(StateChart[Draft]):
    allow_event_without_transition = False
    catch_errors_as_events = False
    atomic_configuration_update = True

    idle = Phase([events.AgentStart], initial=True)
    turn_start = Phase([events.TurnStart, *_message("user")], enter=on_draft(run.start_turn))
    streaming = Phase(
        [
            (events.MessageStart, "reply"),
            events.MessageUpdate,
            events.ToolCallUpdate,
            (events.MessageEnd, "reply"),
        ],
        enter=on_draft(reply.ask_model),
    )
    compacting = Phase(
        [events.CompactionStart, events.Compaction, events.CompactionSkipped],
        enter=on_draft(compaction.begin),
    )
    retrying = Phase([events.Retry], enter=on_draft(retry.schedule))
    tools_running = Phase(
        [
            events.ToolApprovalRequest,
            events.ToolResultRequest,
            events.ToolExecutionStart,
            events.ToolExecutionUpdate,
            events.ToolExecutionEnd,
            *_message("result"),
            *_message("recovered reply"),
        ],
        enter=on_draft(batch.begin),
    )
    turn_end = Phase(
        [events.Error, (events.MessageEnd, "failed reply"), events.TurnEnd],
        enter=on_draft(run.end_turn),
    )
    ended = Phase([events.AgentEnd], enter=on_draft(run.end))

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


EMITTED_IN: Final[dict[str, list[Emitted]]] = {
    state.id: state.emits for state in Lifecycle.states if isinstance(state, Phase)
}
EMITTED_ANYWHERE: Final[list[Emitted]] = [
    (events.Queue, None),
    (events.ModelChange, None),
    *_message("notice"),
]
