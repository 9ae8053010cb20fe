"""The simulated user of an ordeal, who interferes with runs and answers pending calls."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from rho_fsm.answers import Approve, PendingCall
from rho_fsm.errors import RefusedError, SessionError
from rho_fsm.events import Event
from rho_fsm.messages import ToolCall, ToolOutput
from rho_fsm.runtime import Agent
from rho_fsm.runtime.driving.adapters import AgentTool
from rho_fsm.runtime.driving.arguments import Answer
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.testing._arguments import Supplied, arguments_for
from rho_fsm.testing._story import Story, signature

Action: TypeAlias = Literal["stop", "stop_after_turn", "steer", "follow_up", "notify", "cancel"]
# The answer, whether it comes at once or after the run has paused, and which values an edit uses.
# For an external tool, "deny" means a result that is an error.
PlannedAnswer: TypeAlias = tuple[
    Literal["approve", "deny", "edit", "ignore"], Literal["now", "later"], int
]


class User:
    """Acts and answers as planned. One instance serves all the processes of an ordeal.

    It counts events across processes, and keeps each deferred answer until the run is resumed.
    """

    def __init__(
        self,
        actions: Sequence[tuple[int, Action, float | None]],
        answers: Sequence[PlannedAnswer],
        approves: bool,
        values: Supplied,
        story: Story,
    ) -> None:
        self._actions, self._values, self._story = actions, values, story
        self._answers = deque(answers)
        self._last_answer: PlannedAnswer = ("approve" if approves else "deny", "now", 0)
        self._deferred: dict[str, PlannedAnswer] = {}
        self._timers: list[asyncio.Handle] = []
        self._seen = 0

    def on_event(self, event: Event, agent: Agent[Any], run: "asyncio.Task[Any] | None") -> None:
        for _, action, delay in (each for each in self._actions if each[0] == self._seen):
            if delay is None:
                self._act(action, agent, run)
            else:
                loop = asyncio.get_running_loop()
                self._timers.append(loop.call_later(delay, self._act, action, agent, run))
        self._seen += 1
        if event.type == "tool_approval_request" or event.type == "tool_result_request":
            for call in (each for each in agent.pending if each.id == event.id):
                self._answer_live(agent, call)

    def cancel_timers(self) -> None:
        """Cancel the delayed actions of the run that has ended."""
        while self._timers:
            self._timers.pop().cancel()

    def answers_for_resume(self, agent: Agent[Any]) -> dict[str, Answer] | None:
        """Answer the pending calls, or return None if the user sends a new prompt instead."""
        plans = [(call, self._plan_for(call)) for call in agent.pending]
        if any(plan[0] == "ignore" for _, plan in plans):
            return None
        answers = {call.id: self._answer(agent, call, plan) for call, plan in plans}
        for call, _ in plans:
            self._story.tell(_describe_answer(call, answers[call.id]))
        return answers

    def _act(self, action: Action, agent: Agent[Any], run: "asyncio.Task[Any] | None") -> None:
        if action == "cancel":
            self._story.tell("The task that awaits the run is cancelled.")
            if run:
                run.cancel()
        elif action in ("stop", "stop_after_turn"):
            after_turn = action == "stop_after_turn"
            self._story.tell(f"The user calls stop({'after_turn=True' if after_turn else ''}).")
            agent.stop(after_turn=after_turn)
        else:
            self._story.tell(f"The user calls {action}().")
            # The ordeal itself may have made the write fail.
            with contextlib.suppress(SessionError):
                getattr(agent, action)(f"A {action} from the ordeal.")

    def _plan_for(self, call: PendingCall) -> PlannedAnswer:
        if call.id in self._deferred:
            return self._deferred.pop(call.id)
        return self._answers.popleft() if self._answers else self._last_answer

    def _answer_live(self, agent: Agent[Any], call: PendingCall) -> None:
        plan = self._plan_for(call)
        if plan[0] == "ignore" or plan[1] == "later":
            self._deferred[call.id] = plan
            return
        answer = self._answer(agent, call, plan)
        with contextlib.suppress(RefusedError):  # The agent has its own approver.
            if isinstance(answer, ToolOutput):
                agent.give_result(call.id, answer)
            elif isinstance(answer, Approve):
                agent.approve(call.id, answer.arguments)
            else:
                (agent.approve if answer else agent.deny)(call.id)
            self._story.tell(_describe_answer(call, answer))

    def _answer(self, agent: Agent[Any], call: PendingCall, plan: PlannedAnswer) -> Answer:
        kind, _, choice = plan
        if call.needs == "result":
            return (
                ToolOutput("It failed.", is_error=True) if kind == "deny" else ToolOutput("Done.")
            )
        edited = self._edited(agent, call, choice) if kind == "edit" else None
        return kind != "deny" if edited is None else Approve(edited)

    def _edited(self, agent: Agent[Any], call: PendingCall, choice: int) -> dict[str, Any] | None:
        """Return edited arguments for the call, or None if its tool would reject them."""
        tools = {tool.name: tool for tool in agent.tools}
        for name in call.via:
            parent = tools.get(name)
            tools = parent.child_tools() if isinstance(parent, AgentTool) else {}
        if (tool := tools.get(call.name)) is None:
            return None
        arguments = arguments_for(tool.spec, [choice], self._values, tool)
        return None if problem_with(tool, arguments) else arguments


def _describe_answer(call: PendingCall, answer: Answer) -> str:
    if isinstance(answer, ToolOutput):
        return (
            f"{signature(call)} gets {'an error' if answer.is_error else 'a result'} from outside."
        )
    if isinstance(answer, Approve):
        edited = signature(ToolCall("", call.name, answer.arguments or {}))
        return f"The user approves {signature(call)}, edited to {edited}."
    return f"The user {'approves' if answer else 'denies'} {signature(call)}."
