"""Generates legal streams of events by giving random inputs to the real stepper.

In every list of options the simplest comes first, because Hypothesis shrinks toward it. An option
is repeated to make it more likely.
"""

import random
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias, TypeVar

from attrs import frozen

from rho_fsm import core, stepper
from rho_fsm.answers import Decision, PendingCall
from rho_fsm.core import Failure, ModelInfo, Setup, State, ToolInfo, Toolset, effects, inputs
from rho_fsm.errors import ConfigError
from rho_fsm.events import Event
from rho_fsm.messages import AssistantBlock, Text, Thinking, ToolCall, ToolOutput, Usage
from rho_fsm.model import FailureKind, Reply, ToolSpec
from rho_fsm.policy import Policy, Price
from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.adapters import ToolLike
from rho_fsm.testing._arguments import arguments_for
from rho_fsm.testing._scripted import ScriptedProvider
from rho_fsm.tools import Tool

T = TypeVar("T")
GivenTools: TypeAlias = Iterable[ToolLike | str]

_PRICE = Price(0, 1e6)  # A token of output costs one dollar.
_WORDS = ("a", "b ", "\n", "é", "😀", "<i>")
_FAILURES: list[FailureKind] = ["transient", "transient", "transient", "overflow"]
_FAILURES += ["overflow", "transient", "quota", "fatal"]
BEGINS_AT = 1_800_000_000_000  # Unix milliseconds.
_MILLISECONDS_PER_EVENT = 50


class Pick(Protocol):
    def __call__(self, options: Sequence[T], /) -> T: ...


@frozen
class StreamTools:
    """The tools that the model of a stream calls."""

    specs: tuple[ToolSpec, ...]
    # Only the tools whose options are known. Each stream picks options for the others.
    infos: tuple[ToolInfo, ...]
    missing: frozenset[str] = frozenset()  # The model calls these, and the agent lacks them.
    real: tuple[Tool, ...] = ()  # The tools that can validate their arguments.

    @classmethod
    def of(cls, given: GivenTools | None) -> "StreamTools":
        if given is None:
            return _DEFAULT_TOOLS
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise ConfigError("tools takes a list of functions, tools or names")
        listed = list(given)
        real = [each for each in listed if not isinstance(each, str)]
        agent = Agent("any", provider=ScriptedProvider(), tools=real)
        names = dict.fromkeys(each for each in listed if isinstance(each, str))
        named = [ToolSpec(name, "", {}) for name in names if not agent.setup.toolset.find(name)]
        specs = (*(tool.spec for tool in agent.tools), *named)
        return cls(specs, agent.setup.toolset.tools, real=tuple(agent.tools))


_DEFAULT_TOOLS = StreamTools(
    tuple(ToolSpec(name, "", {}) for name in ("search", "delete", "write", "unknown")),
    (
        ToolInfo("search", idempotent=True),
        ToolInfo("delete", needs_approval=True),
        ToolInfo("write", exclusive=True),
    ),
    frozenset({"unknown"}),
)


def sample_streams(
    count: int, seed: int = 0, tools: GivenTools | None = None, max_runs: int = 3
) -> Iterator[tuple[str, list[tuple[float, Event]]]]:
    """Yield `count` streams like those of `event_streams`, without needing Hypothesis.

    Each is a session's id, and its events with their times. The same seed gives the same streams.
    """
    # Seed with a string, because `Random` ignores the sign of an int.
    known, rng = StreamTools.of(tools), random.Random(str(seed))

    def pick(options: Sequence[T], /) -> T:
        # `random` is the only method whose numbers Python keeps the same across versions.
        return options[int(rng.random() * len(options))]

    for _ in range(count):
        session = str(uuid.UUID(bytes=bytes(pick(range(256)) for _ in range(16)), version=4))
        events = Stream(pick, known, session).play(max_runs)
        yield session, [(_time_of(at) / 1000, event) for at, event in enumerate(events)]


def _time_of(event_index: int) -> int:
    return BEGINS_AT + event_index * _MILLISECONDS_PER_EVENT


class World:
    """Picks everything outside the core: the settings, the user, the model and the tools."""

    def __init__(self, pick: Pick, tools: StreamTools) -> None:
        self._pick, self._tools = pick, tools

    def setup(self) -> Setup:
        pick, tools = self._pick, self._tools
        policy = Policy(
            max_iterations=pick([6, 6, 1, 2]),
            max_cost=pick([None, None, None, 1, 3]),
            max_retries=pick([2, 2, 2, 0]),
            max_consecutive_errors=pick([1, 2]),
            fallback_model=pick([None, "spare"]),
            context_window=pick([None, 100]),
            keep_recent_tokens=1,
            on_compaction_failure=pick(["end", "skip"]),
            max_tool_concurrency=pick([4, 4, 4, 1]),
        )
        described = {info.name for info in tools.infos} | tools.missing
        names = [spec.name for spec in tools.specs if spec.name not in described]
        infos = (*tools.infos, *(ToolInfo(name, pick([False, False, True])) for name in names))
        spare = ModelInfo("spare", "spare", price=_PRICE) if policy.fallback_model else None
        model = ModelInfo("model", "model", price=_PRICE)
        return Setup(model, policy, Toolset(infos), fallback=spare)

    def command(self) -> inputs.Command:
        word, other = self._pick(_WORDS), ModelInfo("other", "other", price=_PRICE)
        options: list[inputs.Command] = [inputs.Stop(), inputs.Steer(word), inputs.FollowUp(word)]
        options += [inputs.Stop(), inputs.Stop(after_turn=True), inputs.Notify(word)]
        options += [inputs.Stop(), inputs.Pause(), inputs.SetModel(other)]
        return self._pick(options)

    def decision(self, call: PendingCall) -> Decision:
        if call.needs == "result":
            return Decision(call.id, result=self._output())
        return Decision(call.id, approved=self._pick([True, True, False]))

    def answers_to(self, effect: effects.Effect) -> list[inputs.Input]:
        """Return the inputs that an effect produces, in order. The last one ends the effect."""
        match effect:
            case effects.CallModel() | effects.Summarize():
                return self._model_answers(effect)
            case effects.CheckCall(_, call):
                refusal = self._pick([None] * 7 + ["Blocked."])
                asks = self._pick([True, False]) if self._info(call).asks_by_call else None
                return [inputs.CallChecked(effect.id, refusal, asks)]
            case effects.RunTool(_, call):
                if given := next((each.result for each in effect.given if each.result), None):
                    return [inputs.ToolFinished(effect.id, given, duration_ms=1)]
                # A nested agent's updates must be lines of a trace, so it gets no random words.
                words = [] if self._info(call).nested else self._words([0, 0, 1, 2])
                updates = [inputs.ToolProgress(effect.id, word) for word in words]
                return [*updates, inputs.ToolFinished(effect.id, self._output(), duration_ms=1)]
            case _:
                return [inputs.TimerFired(effect.id)]

    def _model_answers(self, effect: effects.CallModel | effects.Summarize) -> list[inputs.Input]:
        pick = self._pick
        ending = pick(["text", "failure", "calls", "calls", "failure"])
        thinking, text = self._words([0, 0, 1]), self._words([0, 1, 1, 2, 3])
        deltas: list[inputs.Input] = [inputs.ModelDelta(effect.id, "thinking", w) for w in thinking]
        deltas += [inputs.ModelDelta(effect.id, "text", word) for word in text]
        if ending == "failure":
            return [*deltas, inputs.ModelFailed(effect.id, Failure(pick(_FAILURES), "it failed"))]
        content: list[AssistantBlock] = [*map(Thinking, thinking), Text("".join(text))]
        if ending == "calls" and self._tools.specs:
            content += self._calls()
        usage = Usage(pick([1, 100]), 1)
        return [*deltas, inputs.ModelReplied(effect.id, Reply(tuple(content), usage))]

    def _calls(self) -> Iterator[ToolCall]:
        """Pick a batch. Half have no exclusive tool, since one makes the whole batch sequential."""
        pick, specs = self._pick, self._tools.specs
        alone = {info.name for info in self._tools.infos if info.exclusive} | self._tools.missing
        specs = pick([tuple(spec for spec in specs if spec.name not in alone) or specs, specs])
        for _ in range(pick([1, 2, 2, 3, 3])):
            spec = pick(specs)
            choices = [pick(range(12)) for _ in spec.parameters.get("properties", ())]
            tool = next((each for each in self._tools.real if each.name == spec.name), None)
            yield ToolCall("", spec.name, arguments_for(spec, choices or [0], {}, tool))

    def _info(self, call: ToolCall) -> ToolInfo:
        return Toolset(self._tools.infos).find(call.name) or ToolInfo(call.name)

    def _output(self) -> ToolOutput:
        return ToolOutput(self._pick(_WORDS), is_error=self._pick([False, False, True]))

    def _words(self, counts: Sequence[int]) -> list[str]:
        return [self._pick(_WORDS) for _ in range(self._pick(counts))]


class Stream:
    """A driver that makes every choice with `pick`.

    Between inputs, the stepper has nothing left to do, and `_due` holds the inputs that each
    running effect has yet to produce.
    """

    def __init__(self, pick: Pick, tools: StreamTools, session: str = "") -> None:
        self._pick, self._world = pick, World(pick, tools)
        self._events: list[Event] = []
        self._due: dict[int, list[inputs.Input]] = {}
        state = State(self._world.setup(), session=session)
        self._stepper = stepper.Stepper(
            state, lambda: _time_of(len(self._events)), core.step_by_table
        )

    def play(self, max_runs: int) -> list[Event]:
        self._run(inputs.Prompt("Hello"))
        for _ in range(max_runs - 1):
            if not self._pick([False, True, True, True]):
                break
            self._run(self._opening())
        return self._events

    def _run(self, opening: inputs.Command) -> None:
        self._give(opening)
        while self._stepper.state.phase != "idle":
            self._give(self._command() if self._user_interferes() else self._answer())

    def _command(self) -> inputs.Command:
        """Pick a command. While a call is pending, favour a pause, as when a person walks away."""
        leaves = bool(core.pending_calls(self._stepper.state)) and self._pick([True, False])
        return inputs.Pause() if leaves else self._world.command()

    def _user_interferes(self) -> bool:
        """Decide whether a command comes next. Waits have few steps, so they get higher odds."""
        state = self._stepper.state
        odds = {"retrying": 2, "compacting": 4}.get(state.phase, 20)
        if core.pending_calls(state):
            odds = 2 if core.blocked_on_approval(state) else 5
        return self._pick([False] * (odds - 1) + [True])

    def _opening(self) -> inputs.Command:
        state = self._stepper.state
        options: list[inputs.Command] = [inputs.Prompt("Again"), inputs.Compact()]
        if core.refusal(state, inputs.Resume()) is None:
            answered = [c for c in core.pending_calls(state) if self._pick([True, True, False])]
            resume = inputs.Resume(decisions=tuple(map(self._world.decision, answered)))
            options += [resume, resume]
        return self._pick([*options, inputs.Prompt("Again")])

    def _answer(self) -> inputs.Input:
        options: list[int | PendingCall] = [*self._due, *core.pending_calls(self._stepper.state)]
        chosen = self._pick(options)
        if isinstance(chosen, int):
            return self._due[chosen].pop(0)
        decision = self._world.decision(chosen)
        if decision.result:
            return inputs.GiveResult(chosen.id, decision.result)
        return inputs.Approve(chosen.id) if decision.approved else inputs.Deny(chosen.id)

    def _give(self, input: inputs.Input) -> None:
        self._stepper.post(input)
        while (action := self._stepper.next()) is not None:
            if isinstance(action, stepper.Open):
                self._stepper.opened(None)
            elif isinstance(action, stepper.Write):
                self._stepper.stored()
            elif isinstance(action, stepper.Tell):
                self._events += action.step.events
            elif isinstance(action, stepper.Start):
                self._due[action.effect.id] = self._world.answers_to(action.effect)
        awaited = core.awaited(self._stepper.state)
        self._due = {effect: due for effect, due in self._due.items() if effect in awaited}
