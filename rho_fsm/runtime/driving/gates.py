"""Who else has a say in an agent's calls: a ledger, or the agent that it works for."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import Literal, Protocol, TypeAlias

from rho_fsm.base.replace import replace
from rho_fsm.core import effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.messages import ToolCall
from rho_fsm.rules.engine import Attempt

ReadLog: TypeAlias = Callable[[], Awaitable[Sequence[Entry]]]


class Gate(Protocol):
    """Carries out `Reserve` and `Settle`. Neither method raises."""

    @property
    def kind(self) -> Literal["ledger", "parent"]: ...

    async def reserve(
        self, session_id: str, effect: effects.Reserve, read_log: ReadLog
    ) -> inputs.Reserved: ...

    async def settle(self, session_id: str, effect: effects.Settle) -> None: ...


class ParentGate:
    """A sub-agent's line to the run in which it is a tool."""

    kind: Literal["parent"] = "parent"

    def __init__(
        self,
        host: int,
        post: Callable[[inputs.ChildAsks | inputs.ChildEnded], None],
        answer_to: Callable[[int], Awaitable[effects.AnswerChild]],
        attempt: int = 1,
    ) -> None:
        """`host` is the id of the parent's `RunTool`. `answer_to` takes a request's ticket."""
        self._host, self._post, self._answer_to, self._attempt = host, post, answer_to, attempt
        self._tickets = count(attempt << 32)  # No attempt may take an answer meant for another.

    async def reserve(
        self, session_id: str, effect: effects.Reserve, read_log: ReadLog
    ) -> inputs.Reserved:
        request = replace(effect.request, ticket=next(self._tickets), attempt=self._attempt)
        coming = self._answer_to(request.ticket)
        self._post(inputs.ChildAsks(self._host, replace(effect.call, amounts={}), request))
        answer = await coming
        return inputs.Reserved(effect.id, answer.objections, answer.unavailable, answer.again)

    async def settle(self, session_id: str, effect: effects.Settle) -> None:
        self._post(inputs.ChildEnded(self._host, effect.call, effect.via, effect.message))


class PassingGate:
    """A sub-agent's line past a parent that has no say in its calls, to that parent's own gate."""

    kind: Literal["parent"] = "parent"

    def __init__(self, beyond: Gate, host: ToolCall) -> None:
        """`host` is the parent's call that runs the sub-agent."""
        self._beyond, self._host = beyond, host

    async def reserve(
        self, session_id: str, effect: effects.Reserve, read_log: ReadLog
    ) -> inputs.Reserved:
        request = replace(effect.request, via=(self._host.name, *effect.request.via))
        passed = replace(effect, call=self._seen_from_beyond(effect.call), request=request)
        return await self._beyond.reserve(session_id, passed, read_log)

    async def settle(self, session_id: str, effect: effects.Settle) -> None:
        call, via = self._seen_from_beyond(effect.call), (self._host.name, *effect.via)
        await self._beyond.settle(session_id, replace(effect, call=call, via=via))

    def _seen_from_beyond(self, call: Attempt) -> Attempt:
        return replace(call, id=f"{self._host.id}/{call.id}")
