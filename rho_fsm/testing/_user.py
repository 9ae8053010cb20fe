"""The simulated people of an ordeal, who interfere with runs and answer pending calls."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from rho_fsm.answers import Approve, PendingCall
from rho_fsm.base import times
from rho_fsm.errors import RefusedError, SessionError
from rho_fsm.events import Event
from rho_fsm.messages import ToolCall, ToolOutput
from rho_fsm.outcomes import USER
from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.adapters import find_tool
from rho_fsm.runtime.driving.arguments import Answer
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.testing._arguments import Supplied, arguments_for
from rho_fsm.testing._clock import SECOND, Clock
from rho_fsm.testing._story import Narrator, signature

Action: TypeAlias = Literal["stop", "stop_after_turn", "steer", "follow_up", "notify", "cancel"]
# For an external tool, "deny" means a result that is an error, and "too_late" one that comes after
# a new prompt has closed the call.
AnswerKind: TypeAlias = Literal["approve", "deny", "edit", "ignore", "wrong_role", "too_late"]
# The answer, whether it comes at once or after the run has paused, and which values an edit uses.
PlannedAnswer: TypeAlias = tuple[AnswerKind, Literal["now", "later"], int]


class Plans:
    """What the people will do. Events and waiting calls are counted across all the sessions."""

    def __init__(
        self,
        actions: Sequence[tuple[int, Action, float | None]],
        answers: Sequence[PlannedAnswer],
        approves: bool,
    ) -> None:
        self._actions, self._answers, self._events = actions, deque(answers), itertools.count()
        self._last_answer: PlannedAnswer = ("approve" if approves else "deny", "now", 0)

    def at_next_event(self) -> list[tuple[Action, float | None]]:
        seen = next(self._events)
        return [(action, delay) for at, action, delay in self._actions if at == seen]

    def next_answer(self) -> PlannedAnswer:
        return self._answers.popleft() if self._answers else self._last_answer


class User:
    """Acts and answers in one session. It keeps each deferred answer until the run is resumed."""

    def __init__(self, plans: Plans, values: Supplied, clock: Clock, narrator: Narrator) -> None:
        self._plans, self._values, self._clock, self._tell = plans, values, clock, narrator.tell
        self._deferred: dict[str, PlannedAnswer] = {}
        self._timers: list[asyncio.Handle] = []
        self._late: dict[str, PendingCall] = {}  # Calls whose results are yet to come, too late.
        self.wrongly_taken: list[str] = []  # Calls for which a bad approval was not refused.

    def on_event(self, event: Event, agent: Agent[Any], run: "asyncio.Task[Any] | None") -> None:
        for action, delay in self._plans.at_next_event():
            if delay is None:
                self._act(action, agent, run)
            else:
                loop = asyncio.get_running_loop()
                self._timers.append(loop.call_later(delay, self._act, action, agent, run))
        if event.type == "tool_approval_request" or event.type == "tool_result_request":
            for call in (each for each in agent.pending if each.id == event.id):
                self._answer_live(agent, call)

    def cancel_timers(self) -> None:
        """Cancel the delayed actions of the run that has ended."""
        while self._timers:
            self._timers.pop().cancel()

    def late_results(self, agent: Agent[Any]) -> dict[str, Answer]:
        """The results that now come for calls which were closed without them."""
        due = [self._late.pop(call.id) for call in agent.unresolved if call.id in self._late]
        for call in due:
            self._tell(f"{signature(call)} gets its result from outside, after it was closed.")
        return {call.id: ToolOutput("Done.") for call in due}

    def answers_for_resume(self, agent: Agent[Any]) -> tuple[dict[str, Answer], bool] | None:
        """Answer the pending calls, and say whether the agent must refuse those answers.

        Returns None if the user sends a new prompt instead.
        """
        plans = [(call, self._plan_for(call)) for call in agent.pending]
        self._late |= {c.id: c for c, plan in plans if (c.needs, plan[0]) == ("result", "too_late")}
        if any(plan[0] == "ignore" or call.id in self._late for call, plan in plans):
            return None
        for call, plan in plans:
            if bad := self._bad_approval(call, plan):
                return {call.id: bad}, True
        answers = {call.id: self._answer(agent, call, plan) for call, plan in plans}
        for call, _ in plans:
            self._tell(_describe_answer(call, answers[call.id]))
        return answers, False

    def _act(self, action: Action, agent: Agent[Any], run: "asyncio.Task[Any] | None") -> None:
        if action == "cancel":
            self._tell("The task that awaits the run is cancelled.")
            if run:
                run.cancel()
        elif action in ("stop", "stop_after_turn"):
            after_turn = action == "stop_after_turn"
            self._tell(f"The user calls stop({'after_turn=True' if after_turn else ''}).")
            agent.stop(after_turn=after_turn)
        else:
            self._tell(f"The user calls {action}().")
            # The ordeal itself may have made the write fail.
            with contextlib.suppress(SessionError):
                getattr(agent, action)(f"A {action} from the ordeal.")

    def _plan_for(self, call: PendingCall) -> PlannedAnswer:
        return self._deferred.pop(call.id, None) or self._plans.next_answer()

    def _answer_live(self, agent: Agent[Any], call: PendingCall) -> None:
        plan = self._plan_for(call)
        if (
            plan[0] == "ignore"
            or plan[1] == "later"
            or (call.needs, plan[0]) == ("result", "too_late")
        ):
            self._deferred[call.id] = plan
            return
        bad = self._bad_approval(call, plan)
        answer = bad or self._answer(agent, call, plan)
        with contextlib.suppress(RefusedError):  # The agent may have its own approver.
            if isinstance(answer, ToolOutput):
                agent.give_result(call.id, answer)
            elif isinstance(answer, Approve):
                agent.approve(call.id, answer.arguments, role=answer.role)
            else:
                agent.deny(call.id)
            if bad:
                self.wrongly_taken.append(signature(call))
            else:
                self._tell(_describe_answer(call, answer))

    def _bad_approval(self, call: PendingCall, plan: PlannedAnswer) -> Approve | None:
        """An approval that must be refused, if one is planned and the call allows for one."""
        if plan[0] == "wrong_role" and call.roles:
            role = next(each for each in (USER, "a stranger", "") if each not in call.roles)
            self._tell(f"Somebody tries to approve {signature(call)} as {role!r}.")
            return Approve(role=role)
        if plan[0] == "too_late" and call.expires:
            self._clock.skip(times.to_milliseconds(call.expires) - times.now() + SECOND)
            self._tell(f"Somebody tries to approve {signature(call)} after its deadline.")
            return Approve(role=next(iter(call.roles), None))
        return None

    def _answer(self, agent: Agent[Any], call: PendingCall, plan: PlannedAnswer) -> Answer:
        kind, _, choice = plan
        if call.needs == "result":
            return (
                ToolOutput("It failed.", is_error=True) if kind == "deny" else ToolOutput("Done.")
            )
        if kind == "deny":
            return False
        role = call.roles[choice % len(call.roles)] if call.roles else None
        return Approve(self._edited(agent, call, choice) if kind == "edit" else None, role=role)

    def _edited(self, agent: Agent[Any], call: PendingCall, choice: int) -> dict[str, Any] | None:
        """Return edited arguments for the call, or None if its tool would reject them."""
        tools = {tool.name: tool for tool in agent.tools}
        if (tool := find_tool(tools, (*call.via, call.name))) is None:
            return None
        arguments = arguments_for(tool.spec, [choice], self._values, tool)
        numbers = [name for name, value in call.arguments.items() if type(value) in (int, float)]
        if choice > 2 and numbers and numbers[-1] in arguments:  # Only the amount is changed.
            arguments = call.arguments | {numbers[-1]: arguments[numbers[-1]]}
        return None if problem_with(tool, arguments) else arguments


def _describe_answer(call: PendingCall, answer: Answer) -> str:
    if isinstance(answer, ToolOutput):
        return (
            f"{signature(call)} gets {'an error' if answer.is_error else 'a result'} from outside."
        )
    if not isinstance(answer, Approve):
        return f"The user denies {signature(call)}."
    sentence = f"The {answer.role or USER} approves {signature(call)}"
    if answer.arguments is None:
        return f"{sentence}."
    return f"{sentence}, edited to {signature(ToolCall('', call.name, answer.arguments))}."
