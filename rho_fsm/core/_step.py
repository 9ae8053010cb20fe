"""`step`, the one way in to the core, and the questions that a driver may ask of a state."""

from typing import Any, TypeAlias

from attrs import evolve

from rho_fsm.base.replace import replace
from rho_fsm.core import _apply, inputs
from rho_fsm.core._chart_table import TableChart
from rho_fsm.core._draft import Draft, Step
from rho_fsm.core._lifecycle import Lifecycle
from rho_fsm.core._refusal import refusal
from rho_fsm.core._state import STATE_FIELDS, Run, State, Streamed, Turn, values_of
from rho_fsm.core.calls import _batch
from rho_fsm.core.effects import AnswerChild, Effect, RunTool
from rho_fsm.core.phases import _queues, _run
from rho_fsm.events import MessageUpdate, ToolCallUpdate, ToolExecutionUpdate

# Every input except progress.
_NonProgressInput: TypeAlias = inputs.Command | inputs.Outcome | inputs.StoreFailed

_TAIL_CHARS = 2048
_STREAMED = STATE_FIELDS.index("streamed")
_NEW_RUN = Run()
_NO_TURN = Turn()
# A chart is slow to build and holds one draft, so each step borrows one that nobody is using.
# Its delayed events read a clock and its `invoke` starts threads, so the core uses neither.
_spare_charts: list["_Engine"] = []
_spare_tables: list[TableChart] = []
_spare_recording_charts: list[tuple["_Engine", "_PhaseRecorder"]] = []


def step(state: State, input: inputs.Input) -> Step:
    """The next state, with entries, events and effects. Pure: no I/O, clock or randomness.

    A refused command, or an answer to an effect that is no longer awaited, changes nothing.
    """
    # Progress cannot change the phase, so it need not pay for the chart.
    if type(input) is inputs.ModelDelta:
        return _add_delta(state, input)
    if isinstance(input, inputs.Progress):
        return _report_progress(state, input)
    try:
        chart = _spare_charts.pop()
    except IndexError:
        chart = _Engine()
    result = _step_on(chart, state, input)
    _spare_charts.append(chart)
    return result


def step_by_table(state: State, input: inputs.Input) -> Step:
    """A faster `step` for state exploration, which uses `TableChart` instead of the engine."""
    if isinstance(input, inputs.Progress):
        return step(state, input)
    try:
        chart = _spare_tables.pop()
    except IndexError:
        chart = TableChart()
    result = _step_on(chart, state, input)
    _spare_tables.append(chart)
    return result


def awaited(state: State) -> set[int]:
    """The ids of the effects whose answers still matter. The rest are superseded."""
    turn = state.turn
    others = [turn.awaiting, *(guest.effect for guest in turn.guests)]
    return {*turn.calls.by_effect, *(each for each in others if each is not None)}


def is_awaited(state: State, effect_id: int) -> bool:
    turn = state.turn
    if effect_id == turn.awaiting or effect_id in turn.calls.by_effect:
        return True
    return any(guest.effect == effect_id for guest in turn.guests)


def may_start(state: State, effect: Effect) -> bool:
    """Whether the effect is still wanted. If not, the driver must answer with `NotStarted`."""
    if state.run.stop == "now" and isinstance(effect, RunTool):
        return False
    return is_awaited(state, effect.host if isinstance(effect, AnswerChild) else effect.id)


def blocked_on_approval(state: State) -> bool:
    """Whether the run can go no further until a pending call is answered."""
    return state.phase == "tools_running" and _batch.only_pending_remain(state.turn)


def phases_entered(state: State, input: inputs.Input) -> list[str]:
    """The phases that `step(state, input)` enters, in order, as the chart itself reports them."""
    if isinstance(input, inputs.Progress):
        return []
    try:
        chart, entered = _spare_recording_charts.pop()
    except IndexError:
        chart = _Engine(entered := _PhaseRecorder())
    _step_on(chart, state, input)
    phases, entered.phases = entered.phases, []
    _spare_recording_charts.append((chart, entered))
    return phases


class _PhaseRecorder:
    def __init__(self) -> None:
        self.phases: list[str] = []

    def after_transition(self, target: Any) -> None:
        self.phases.append(target.id)


class _Engine:
    """The chart as the library runs it. Its event is looked up once, because that is slow."""

    def __init__(self, *listeners: object) -> None:
        self.model = Draft()
        self.advance = Lifecycle(self.model, state_field="phase", listeners=list(listeners)).advance


def _step_on(chart: _Engine | TableChart, state: State, given: _NonProgressInput) -> Step:
    failure, input = (
        (given, given.input) if isinstance(given, inputs.StoreFailed) else (None, given)
    )
    if _changes_nothing(state, input):
        return Step(state)

    draft = chart.model
    draft.open(state, input.at)
    if state.phase == "idle":
        draft.run = _NEW_RUN
        if not isinstance(input, inputs.Load):
            state.setup.rulebook.check(state.outline.memory)
    if failure and not failure.landed:
        _note_failure(draft, failure)
    if isinstance(input, inputs.Outcome):
        _apply.outcome(draft, input)
    else:
        _apply.command(draft, input)

    # The entries were written, so apply the step in full and then fail the run.
    if failure and failure.landed:
        _advance_until_waiting(chart, state, input)
        draft.effects.clear()
        if draft.phase == "idle":
            return _close(draft, input)
        _note_failure(draft, failure)
    if failure:
        if draft.phase == "idle" and not _wait_is_over(draft):
            # No run exists to report the failure, so the driver raises it to the caller.
            return Step(state)
        for command in failure.arrived:
            _apply.command(draft, command)
    _advance_until_waiting(chart, state, input)
    if failure:
        draft.effects.clear()
    return _close(draft, input)


def _note_failure(draft: Draft, failure: inputs.StoreFailed) -> None:
    error = f"the session could not be stored: {failure.error}"
    draft.run = replace(draft.run, store_failed=True, error=error)


def _advance_until_waiting(chart: _Engine | TableChart, before: State, input: inputs.Input) -> None:
    """Take the chart's transitions until a phase has something to wait for."""
    draft = chart.model
    if draft.run.store_failed or (draft.run.stop == "now" and before.run.stop != "now"):
        _apply.interrupt(draft)
    if draft.phase == "tools_running":
        if isinstance(input, inputs.Stop) and input.no_grace and draft.run.stop == "now":
            draft.effects.clear()
            _batch.abandon(draft)
        _batch.advance(draft)
    while _wait_is_over(draft):
        chart.advance()


def _close(draft: Draft, input: inputs.Input) -> Step:
    if draft.phase == "idle":
        if not isinstance(input, inputs.Load):
            _queues.deliver_deferred(draft)
        draft.run, draft.turn = Run(usage=draft.run.usage), _NO_TURN
    return draft.close()


def _changes_nothing(state: State, input: inputs.Command | inputs.Outcome) -> bool:
    if isinstance(input, inputs.Outcome):
        return not is_awaited(state, input.effect)
    if state.phase == "idle" and isinstance(input, inputs.Stop | inputs.Pause):
        return True
    return refusal(state, input) is not None


def _wait_is_over(draft: Draft) -> bool:
    if draft.phase == "idle":
        return _run.has_work(draft) or draft.turn.compaction is not None
    if draft.phase == "tools_running":
        return _batch.answered_or_paused(draft)
    return draft.turn.awaiting is None


def _add_delta(state: State, delta: inputs.ModelDelta) -> Step:
    turn, old, kind, piece = state.turn, state.streamed, delta.kind, delta.text
    if delta.effect != turn.awaiting or not turn.reply_open:
        return Step(state)
    updates: tuple[MessageUpdate, ...] = (MessageUpdate(kind, piece),) if piece else ()
    if delta.more:
        updates += tuple([MessageUpdate(kind, each) for each in delta.more if each])
        piece += "".join(delta.more)
    text, thinking, older = old.text_tail, old.thinking_tail, old.older
    if len(text) + len(thinking) > _TAIL_CHARS:
        text, thinking, older = "", "", (*older, (text, thinking))
    if kind == "text":
        streamed = Streamed(text + piece, thinking, older)
    else:
        streamed = Streamed(text, thinking + piece, older)
    values = list(values_of(state))
    values[_STREAMED] = streamed
    return Step(State(*values), (), updates, ())


def _report_progress(state: State, progress: inputs.Progress) -> Step:
    turn = state.turn
    if isinstance(progress, inputs.ArgumentsDelta):
        if progress.effect == turn.awaiting and turn.reply_open:
            return Step(state, (), (ToolCallUpdate(progress.index, progress.name, progress.text),))
        return Step(state)
    index = turn.calls.by_effect.get(progress.effect)
    if index is not None and turn.calls[index].status == "running":
        call = turn.calls[index].call
        if isinstance(progress, inputs.ToolSpent):
            return Step(evolve(state, run=state.run.plus(progress.usage, state.setup.policy)))
        if isinstance(progress, inputs.ToolProgress):
            return Step(state, (), (ToolExecutionUpdate(call.id, call.name, progress.partial),))
    return Step(state)
