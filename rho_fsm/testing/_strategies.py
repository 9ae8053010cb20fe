"""Hypothesis strategies whose examples are made by the real core."""

from typing import Any

from hypothesis import strategies as st

from rho_fsm import core
from rho_fsm.core import Failure, ModelInfo, Setup, State, ToolInfo, Toolset, effects, inputs
from rho_fsm.events import Event
from rho_fsm.messages import AssistantBlock, Text, Thinking, ToolCall, ToolOutput, Usage
from rho_fsm.model import FailureKind, Reply
from rho_fsm.policy import Policy, Price

TOOLS = Toolset(
    (
        ToolInfo("search", idempotent=True),
        ToolInfo("delete", needs_approval=True),
        ToolInfo("write", exclusive=True),
    )
)
_KINDS: list[FailureKind] = ["transient", "overflow", "quota", "fatal"]
_PRICE = Price(0, 1e6)  # A token of output costs one dollar.
_WORDS = st.sampled_from(["a", "b ", "\n", "é", "😀", "<i>"])

# In every choice the plainest option comes first, because that is what shrinking tends to.
policies = st.builds(
    Policy,
    max_iterations=st.sampled_from([6, 1, 2]),
    max_cost=st.sampled_from([None, 1, 3]),
    max_retries=st.sampled_from([2, 0]),
    max_consecutive_errors=st.sampled_from([1, 2]),
    fallback_model=st.sampled_from([None, "spare"]),
    context_window=st.sampled_from([None, 100]),
    keep_recent_tokens=st.just(1),
    on_compaction_failure=st.sampled_from(["end", "skip"]),
    max_tool_concurrency=st.sampled_from([4, 1]),
)
commands: st.SearchStrategy[inputs.Command] = st.one_of(
    st.builds(inputs.Steer, _WORDS),
    st.builds(inputs.FollowUp, _WORDS),
    st.builds(inputs.Stop, st.booleans()),
    st.builds(inputs.Notify, _WORDS),
    st.just(inputs.Pause()),
    st.just(inputs.SetModel(ModelInfo("other", "other", price=_PRICE))),
)


def setup_for(policy: Policy) -> Setup:
    spare = ModelInfo("spare", "spare", price=_PRICE) if policy.fallback_model else None
    return Setup(ModelInfo("model", "model", price=_PRICE), policy, TOOLS, fallback=spare)


@st.composite
def answers_to(draw: st.DrawFn, effect: effects.Effect) -> list[inputs.Input]:
    """What an effect gives back, in order. The last input ends it."""
    match effect:
        case effects.CallModel() | effects.Summarize():
            return _model_answers(draw, effect)
        case effects.CheckCall():
            return [inputs.CallChecked(effect.id, draw(st.sampled_from([None, None, "Blocked."])))]
        case effects.RunTool():
            updates = [
                inputs.ToolProgress(effect.id, p) for p in draw(st.lists(_WORDS, max_size=2))
            ]
            output = ToolOutput(draw(_WORDS), is_error=draw(st.booleans()))
            return [*updates, inputs.ToolFinished(effect.id, output, duration_ms=1)]
        case _:
            return [inputs.TimerFired(effect.id)]


def _model_answers(
    draw: st.DrawFn, effect: effects.CallModel | effects.Summarize
) -> list[inputs.Input]:
    thinking, text = draw(st.lists(_WORDS, max_size=1)), draw(st.lists(_WORDS, max_size=3))
    deltas: list[inputs.Input] = [inputs.ModelDelta(effect.id, "thinking", w) for w in thinking]
    deltas += [inputs.ModelDelta(effect.id, "text", word) for word in text]
    ending = draw(st.sampled_from(["text", "failure", "calls", "calls"]))
    if ending == "failure":
        failure = Failure(draw(st.sampled_from(_KINDS[:1] + _KINDS)), "it failed")
        return [*deltas, inputs.ModelFailed(effect.id, failure)]
    content: list[AssistantBlock] = [*map(Thinking, thinking), Text("".join(text))]
    if ending == "calls":
        names = st.sampled_from([*(tool.name for tool in TOOLS.tools), "unknown"])
        content += [ToolCall("", name) for name in draw(st.lists(names, min_size=1, max_size=3))]
    usage = Usage(draw(st.sampled_from([1, 100])), 1)
    return [*deltas, inputs.ModelReplied(effect.id, Reply(tuple(content), usage))]


@st.composite
def event_streams(draw: st.DrawFn, max_runs: int = 3) -> list[Event]:
    """Legal lists of one session's events, each ending with the agent idle."""
    state = State(setup_for(draw(policies)))
    events: list[Event] = []
    due: dict[int, list[inputs.Input]] = {}

    def give(input: inputs.Input) -> None:
        nonlocal state
        state, _, told, started = core.step(state, input)
        events.extend(told)
        due.update({effect.id: draw(answers_to(effect)) for effect in started})
        for superseded in due.keys() - core.awaited(state):
            del due[superseded]

    give(inputs.Prompt("Hello"))
    for opening in [None, *draw(st.lists(_OPENINGS, max_size=max_runs - 1))]:
        if opening:
            give(opening)
        while state.phase != "idle":
            if draw(st.integers(0, 9)) == 9:
                give(draw(commands))
            else:
                give(_next_answer(draw, state, due))
    return events


_OPENINGS: st.SearchStrategy[Any] = st.sampled_from(
    [inputs.Prompt("Again"), inputs.Resume(), inputs.Compact()]
)


def _next_answer(draw: st.DrawFn, state: State, due: dict[int, list[inputs.Input]]) -> inputs.Input:
    options: list[int | inputs.Input] = list(due)
    for call in state.turn.calls:
        if call.status == "asking":
            options += [inputs.Approve(call.call.id), inputs.Deny(call.call.id), inputs.Pause()]
    chosen = options[draw(st.integers(0, len(options) - 1))]
    return due[chosen].pop(0) if isinstance(chosen, int) else chosen
