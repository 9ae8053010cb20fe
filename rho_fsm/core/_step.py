"""`step`, the one way in to the core, and the questions that a driver may ask of a state."""

from typing import Any

from attrs import evolve

from rho_fsm.core import _apply, _batch, _queues, _run, inputs
from rho_fsm.core._draft import Draft, Step
from rho_fsm.core._lifecycle import Lifecycle
from rho_fsm.core._state import Run, State, Streamed, Turn
from rho_fsm.core.effects import Effect, RunTool
from rho_fsm.events import MessageUpdate, ToolExecutionUpdate

_TAIL_CHARS = 2048
_NEW_RUN = Run()
_NO_TURN = Turn()
# A chart is slow to build and holds one draft, so each step borrows one that nobody is using.
_spare_charts: list[Lifecycle] = []


def step(state: State, input: inputs.Input) -> Step:
    """The next state, and what to store, tell and do. Pure: no I/O, clock or randomness.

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
        chart = _new_chart()
    result = _step_on(chart, state, input)
    _spare_charts.append(chart)
    return result


def awaited(state: State) -> set[int]:
    """The ids of the effects whose answers still matter. The rest are superseded."""
    ids = (state.turn.awaiting, *[call.effect for call in state.turn.calls])
    return {effect_id for effect_id in ids if effect_id is not None}


def may_start(state: State, effect: Effect) -> bool:
    """False if a command since the effect's step has overtaken it: answer `NotStarted` then."""
    if state.run.stop == "now" and isinstance(effect, RunTool):
        return False
    turn = state.turn
    return turn.awaiting == effect.id or any(call.effect == effect.id for call in turn.calls)


def blocked_on_approval(state: State) -> bool:
    """Whether the run can go no further until a call is approved or denied."""
    return _batch.only_approvals_remain(state.turn)


def phases_entered(state: State, input: inputs.Input) -> list[str]:
    """The phases that `step(state, input)` enters, in order, as the chart itself reports them."""
    entered: list[str] = []

    class Listener:
        def after_transition(self, target: Any) -> None:
            entered.append(target.id)

    if not isinstance(input, inputs.Progress):
        _step_on(_new_chart(Listener()), state, input)
    return entered


def _new_chart(*listeners: object) -> Lifecycle:
    return Lifecycle(Draft(), state_field="phase", listeners=list(listeners))


def _step_on(chart: Lifecycle, state: State, given: inputs.Input) -> Step:
    input = given.input if isinstance(given, inputs.StoreFailed) else given
    assert not isinstance(input, inputs.Progress)
    if _changes_nothing(state, input):
        return Step(state)

    draft = chart.model
    draft.open(state, input.at)
    if state.phase == "idle":
        draft.run = _NEW_RUN
    if isinstance(given, inputs.StoreFailed):
        error = f"the session could not be stored: {given.error}"
        draft.run = evolve(draft.run, store_failed=True, error=error)
    if isinstance(input, inputs.Command):
        _apply.command(draft, input)
    else:
        _apply.outcome(draft, input)

    if state.phase == "idle" and draft.run.store_failed and not _wait_is_over(draft):
        return Step(state)  # No run will carry the failure: the driver raises it to the caller.
    if draft.run.store_failed or (draft.run.stop == "now" and state.run.stop != "now"):
        _apply.interrupt(draft)
    if draft.phase == "tools_running":
        _batch.advance(draft)
    while _wait_is_over(draft):
        chart.send("advance")
    if draft.phase == "idle":
        if not isinstance(input, inputs.Load):
            _queues.deliver_deferred(draft)
        draft.run, draft.turn = Run(usage=draft.run.usage), _NO_TURN
    return draft.close()


def _changes_nothing(state: State, input: inputs.Command | inputs.Outcome) -> bool:
    if not isinstance(input, inputs.Command):
        return input.effect not in awaited(state)
    if state.phase == "idle" and isinstance(input, inputs.Stop | inputs.Pause):
        return True
    return _apply.refusal(state, input) is not None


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
    new = State(
        state.setup,
        state.outline,
        state.phase,
        state.queues,
        state.run,
        turn,
        streamed,
        state.last_effect,
    )
    return Step(new, (), updates, ())


def _report_progress(state: State, progress: inputs.Progress) -> Step:
    running = (call for call in state.turn.calls if call.status == "running")
    if call := next((call.call for call in running if call.effect == progress.effect), None):
        if isinstance(progress, inputs.ToolSpent):
            return Step(evolve(state, run=state.run.plus(progress.usage)))
        if isinstance(progress, inputs.ToolProgress):
            return Step(state, (), (ToolExecutionUpdate(call.id, call.name, progress.partial),))
    return Step(state)
