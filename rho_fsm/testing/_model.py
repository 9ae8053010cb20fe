"""The model of an ordeal. It follows a script or makes up calls, and injects the faults."""

import asyncio
import difflib
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from typing import Literal, Protocol, TypeAlias

from rho_fsm.errors import ConfigError
from rho_fsm.messages import HostedCall, ToolCall
from rho_fsm.model import Delta, ProviderError, Reply, Request, ToolSpec
from rho_fsm.rules.rule import FINAL_RESULT
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.testing._aims import Aim, Pursuit
from rho_fsm.testing._arguments import Supplied, arguments_for, names_in
from rho_fsm.testing._clock import Clock, spans_that_matter
from rho_fsm.testing._foresight import Foresight
from rho_fsm.testing._knowledge import Knowledge
from rho_fsm.testing._members import Member
from rho_fsm.testing._scripted import Line, ScriptedProvider

Fault: TypeAlias = Literal["cut", "stall", "rate_limit", "overflow", "quota", "fatal"]
# A number that selects the tool, and numbers that select its arguments' values.
PlannedCall: TypeAlias = tuple[int, Sequence[int]]
PlannedReply: TypeAlias = Sequence[PlannedCall] | Aim

_DONE = "Done."


class Part(Protocol):
    """What the model has to say in one session, to its agent and to that agent's sub-agents."""

    @property
    def has_more(self) -> bool: ...

    def next_line(self, speaker: Member, request: Request) -> Line: ...

    def said(self, line: Line) -> None:
        """The line was delivered whole."""


# For the effect in whose task this is read: its session's part, and its agent.
SPEAKER: ContextVar[tuple[Part, Member] | None] = ContextVar("speaker", default=None)


class UnreliableModel:
    """A provider that fails as planned. One instance serves all the agents of an ordeal.

    Each request uses up one planned fault, but only a successful one uses up a line.
    """

    def __init__(
        self,
        faults: Sequence[tuple[Fault, int] | None],
        waits: Sequence[tuple[int, int]],
        clock: Clock,
    ) -> None:
        self.requests: list[Request] = []
        self._faults, self._waits, self._clock = deque(faults), waits, clock

    def why_not_hosted(self, model: str, tools: Sequence[ToolSpec]) -> None:
        """It stands in for any vendor, so an agent keeps its hosted tools."""

    async def stream(self, request: Request) -> AsyncIterator[Delta | Reply]:
        fault, after = (self._faults.popleft() if self._faults else None) or (None, 0)
        part: Part | None = None
        line: Line = _DONE
        if (speaker := SPEAKER.get()) and request.session_id:  # A summary request has no session.
            part, line = speaker[0], speaker[0].next_line(speaker[1], request)
            self._let_time_pass(speaker[1])  # So the reply may rest on what is no longer true.
        self.requests.append(request)
        async for item in ScriptedProvider([_as_a_vendor(line, request)]).stream(request):
            if fault and (after == 0 or isinstance(item, Reply)):
                await _inject(fault)
            if isinstance(item, Reply) and part:
                part.said(line)
            after -= 1
            yield item
            await asyncio.sleep(0.01)

    def _let_time_pass(self, member: Member) -> None:
        for at, choice in self._waits:
            if at == len(self.requests) and (spans := spans_that_matter(member.all_rules())):
                self._clock.skip(spans[choice % len(spans)])


def _as_a_vendor(line: Line, request: Request) -> Line:
    """A vendor makes the calls to hosted tools itself, and goes on if there are no others."""
    names = {spec.name for spec in request.hosted}
    calls = [each for each in line if isinstance(each, ToolCall)] if isinstance(line, list) else []
    if calls != line or names.isdisjoint([each.name for each in calls]):
        return line
    hosted = [HostedCall(f"h{at}", c.name) for at, c in enumerate(calls) if c.name in names]
    own = [each for each in calls if each.name not in names]
    return Reply((*hosted, *own), unfinished=not own)


class InjectedError(ProviderError):
    """A planned failure, which is in the story and need not be logged."""


async def _inject(fault: Fault) -> None:
    if fault == "stall":
        await asyncio.Event().wait()
    if fault == "rate_limit":
        raise InjectedError("too many requests", "transient", retry_after=7)
    raise InjectedError(f"injected: {fault}", "transient" if fault in ("cut", "stall") else fault)


class ScriptedPart:
    def __init__(self, script: Sequence[Line]) -> None:
        self._lines = deque(script)

    @property
    def has_more(self) -> bool:
        return bool(self._lines)

    def next_line(self, speaker: Member, request: Request) -> Line:
        return self._lines[0] if self._lines else _DONE

    def said(self, line: Line) -> None:
        if self._lines:  # Sub-agents that run side by side may both have used the final line.
            self._lines.popleft()


class GeneratedPart:
    """Turns planned replies into calls to the tools that the speaker has at the time."""

    def __init__(
        self, replies: Sequence[PlannedReply], knowledge: Knowledge, foresight: Foresight
    ) -> None:
        self._values = knowledge.supplied
        self._plans: deque[Pursuit | Sequence[PlannedCall]] = deque(
            Pursuit(each, knowledge, foresight) if each and isinstance(each[0], str) else each  # type: ignore[arg-type, misc]
            for each in replies
        )
        self._unsaid: list[Line] = []  # The lines that were made from the first of the plans.

    @property
    def has_more(self) -> bool:
        return bool(self._plans)

    def next_line(self, speaker: Member, request: Request) -> Line:
        # A tool may run an agent of its own making on this model, and little is known of that one.
        member = speaker if request.session_id == speaker.driver.session_id else None
        while self._plans and isinstance(plan := self._plans[0], Pursuit):
            if (calls := plan.calls(member) if member else []) is not None:
                return calls or self._ending(member, request)
            self._plans.popleft()
        if not self._plans:
            return self._ending(member, request)
        specs, batch = _choices(member, request), self._plans[0]
        assert not isinstance(batch, Pursuit)
        made = [self._call(member, specs[at % len(specs)], each) for at, each in batch if specs]
        line: Line = made if made else [_DONE]  # A new object, by which `said` knows it.
        self._unsaid.append(line)
        return line

    def said(self, line: Line) -> None:
        if any(each is line for each in self._unsaid):
            self._unsaid.clear()
            self._plans.popleft()

    def _ending(self, member: Member | None, request: Request) -> Line:
        wanted = next((spec for spec in request.tools if spec.name == FINAL_RESULT), None)
        return self._call(member, wanted, [0]) if wanted else _DONE

    def _call(self, member: Member | None, spec: ToolSpec, choices: Sequence[int]) -> ToolCall:
        tool = member.tools.get(spec.name) if member else None
        return ToolCall("", spec.name, arguments_for(spec, choices, self._values, tool))


def _choices(member: Member | None, request: Request) -> list[ToolSpec]:
    if member is None:
        return list(request.tools)
    # A model may call a tool that is hidden from it. Tools that rules name come up more often.
    own = [tool.spec for tool in member.tools.values() if tool.name != FINAL_RESULT]
    rules = [rule for each in member.lineage for rule in each.driver.adapters.rules]
    ruled = [spec for spec in own if any(spec.name in rule.tools for rule in rules)]
    result = [spec for spec in request.tools if spec.name == FINAL_RESULT]
    return own + ruled * (len(own) // max(len(ruled), 1)) + result


def check_arguments(agent: Member, supplied: Supplied) -> None:
    """Raise if a test could pass only because a tool never gets valid arguments."""
    tools = [tool for member in agent.everyone() for tool in member.tools.values()]
    names = {name for tool in tools for name in names_in(tool.spec.parameters)}
    for name in sorted(supplied.keys() - names):
        nearest = difflib.get_close_matches(name, names, n=1)
        hint = f": the nearest is {nearest[0]!r}" if nearest else ""
        raise ConfigError(f"arguments= names {name!r}, which no tool takes{hint}")
    for tool in tools:
        # A supplied strategy may give values that the tool refuses, and others in the next ordeal.
        if supplied.keys().isdisjoint(names_in(tool.spec.parameters)):
            tries = [[0], [1], [2], [0, 1], [1, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0]]
            problems = (problem_with(tool, arguments_for(tool.spec, t, {}, tool)) for t in tries)
            if (first := next(problems)) and all(problems):
                raise ConfigError(
                    f"the tool {tool.name!r} refuses the arguments made from its schema ({first}): "
                    "supply values with ordeals(arguments={name: strategy})"
                )
