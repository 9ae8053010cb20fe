"""Drives runs at a plain terminal or in a pipe, for `run` and for line-by-line `chat`."""

import asyncio
import contextlib
import inspect
import shlex
import signal
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, TextIO

from attrs import define, field

from rho_fsm import events
from rho_fsm.cli import _approval
from rho_fsm.cli._opening import keeps_session, refusing_input
from rho_fsm.cli._options import AgentOptions
from rho_fsm.cli._output import TextPrinter, one_line, print_json
from rho_fsm.cli._terminal import Exit, discard_output, print_err
from rho_fsm.core import State, Step, inputs
from rho_fsm.errors import RefusedError
from rho_fsm.formats.attachments import FileSource
from rho_fsm.runtime import Agent, Instrument, Result, RunError, SessionView
from rho_fsm.runtime.driving.arguments import Answer
from rho_fsm.runtime.yes import YES, yes_answers

_EXITS = {"done": Exit.OK, "error": Exit.FAILED, "stopped": Exit.STOPPED}
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@define
class Host:
    """Shows the events of an `Agent` or a Temporal client, and passes on the user's answers.

    It has an agent only inside `attached`, where it is either between runs or in a run. During a
    run it handles SIGINT and SIGTERM, which stop that run.
    """

    as_json: bool
    yes: bool
    options: AgentOptions | None  # None if the agent runs on a Temporal worker.
    agent: Any = None
    output_error: OSError | None = None
    _output: TextIO = field(factory=lambda: sys.stdout)
    _printer: TextPrinter = field(factory=TextPrinter)
    _asking: asyncio.Lock = field(factory=asyncio.Lock)
    _tasks: set["asyncio.Task[None]"] = field(factory=set)

    @contextlib.asynccontextmanager
    async def attached(self, opening: Any) -> AsyncIterator[None]:
        # Keep what a user's module or tool prints out of the JSON lines.
        with contextlib.redirect_stdout(sys.stderr if self.as_json else sys.stdout):
            async with opening as self.agent:
                self._listen()
                yield

    @property
    def keeps_session(self) -> bool:
        return not isinstance(self.agent, Agent) or keeps_session(self.agent)

    async def run(self, prompt: str, files: Sequence[FileSource] = ()) -> Result[Any]:
        attached = {"files": files} if files else {}
        with refusing_input(self.agent):
            return await self._await_run(
                self.agent.run(prompt, wait_for_approval=self._can_answer, **attached)
            )

    async def resume(self, answers: Mapping[str, Answer]) -> Result[Any]:
        return await self._await_run(self.agent.resume(answers, wait_for_approval=self._can_answer))

    @property
    def _can_answer(self) -> bool:
        return self.yes or _approval.can_ask()

    async def _await_run(self, running: Awaitable[Result[Any]]) -> Result[Any]:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as handlers:
            for number in _SIGNALS:
                # Windows has no such handlers. There, Ctrl-C cancels this task.
                with contextlib.suppress(NotImplementedError):
                    loop.add_signal_handler(number, self._stop)
                    handlers.callback(loop.remove_signal_handler, number)
            try:
                result = await running
            except RunError as error:
                result = error.result
        for task in self._tasks:
            task.cancel()
        if result.error:
            print_err(f"error: {result.error}", fg="red")
        if not self.as_json:
            self._printer.close(result)
        return result

    def _listen(self) -> None:
        # Use the times that the journal records, so that a replay prints the same lines.
        if isinstance(self.agent, Agent):
            self.agent.instrument(_TimedEvents(self._on_event))
        else:
            self.agent.subscribe(lambda _, event: self._on_event(time.time(), event))

    def _on_event(self, now: float, event: events.Event) -> None:
        try:
            if self.as_json:
                print_json(self.agent.session_id, now, event, self._output)
            else:
                self._printer.see(event)
        except OSError as error:  # For example, after `| head` or on a full disk.
            discard_output(self._output)
            self.output_error = error
            self._stop()
        if isinstance(event, events.ToolApprovalRequest) and self._can_answer:
            self._call_soon(self._decide, event.id)

    def _stop(self) -> None:
        if self._asking.locked():
            print_err()  # End the line of the open question.
        self._call_soon(self.agent.stop)

    async def _decide(self, call_id: str) -> None:
        async with self._asking:
            agent = self.agent
            pending = agent.pending if isinstance(agent, Agent) else await agent.pending()
            if (call := next((each for each in pending if each.id == call_id), None)) is None:
                return
            if self.yes and yes_answers(call):
                await _send(agent.approve, call.id, None, YES)
                return
            answer = await _approval.ask(call, self.options) if _approval.can_ask() else None
            if answer is None:
                self._call_soon(self._pause)
            elif answer is True:
                await _send(agent.approve, call.id, None, _approval.login_name())
            else:
                await _send(agent.deny, call.id, answer, _approval.login_name())

    async def _pause(self) -> None:
        async with self._asking:  # The other calls of the batch get their answers first.
            await _send(self.agent.pause)

    def _call_soon(self, verb: Callable[..., object], *arguments: object) -> None:
        self._tasks.add(task := asyncio.create_task(_send(verb, *arguments)))
        task.add_done_callback(self._tasks.discard)


async def _send(verb: Callable[..., object], *arguments: object) -> None:
    with contextlib.suppress(RefusedError):  # The run was stopped before the answer arrived.
        if inspect.isawaitable(sent := verb(*arguments)):
            await sent


def exit_status(result: Result[Any]) -> Exit:
    if result.reason == "done" and result.truncated:
        return Exit.HELD
    return _EXITS.get(result.reason, Exit.HELD)


def explain(result: Result[Any], session: str | None, kept: bool) -> None:
    """Print what the run left unfinished, and how to continue. `kept` is whether it is stored."""
    if result.truncated:
        print_err("warning: the reply is cut off: it reached the model's limit on output")
    if not result.pending:
        return
    for call in result.pending:
        what = "approval" if call.needs == "approval" else "its result"
        print_err(f"waiting for {what}: {call.id} {call.name} {one_line(call.arguments)}")
        if call.rule:
            print_err(f'  against the rule "{call.rule}", which --yes does not overrule')
    needs = {call.needs for call in result.pending}
    yes_will_do = not any(call.rule for call in result.pending)
    if kept:
        again = f"--session {shlex.quote(session)} --resume" if session else "--resume"
        approving = (
            "--approve ID, --deny ID or --yes" if yes_will_do else "--approve ID or --deny ID"
        )
        ways = {"approval": approving, "result": "--result ID TEXT"}
        answers = ", and ".join(ways[need] for need in sorted(needs))
        print_err(f"to go on, run with the same options, {again} and {answers}")
    elif "result" in needs:
        print_err("nothing is kept: pass --session FILE to give the result later")
    else:
        yes = "--yes, or " if yes_will_do else ""
        print_err(f"nobody approved, and nothing is kept: pass {yes}--session FILE to resume")


class _TimedEvents(Instrument):
    def __init__(self, see: Callable[[float, events.Event], None]) -> None:
        self._on_event = see

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        for event in step.events:
            self._on_event(now, event)
