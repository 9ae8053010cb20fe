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

from attrs import define, evolve, field

from rho_fsm import events
from rho_fsm.answers import Approve, PendingCall
from rho_fsm.cli import _approval
from rho_fsm.cli._opening import keeps_session, refusing_input
from rho_fsm.cli._output import TextPrinter, one_line, print_json
from rho_fsm.cli._terminal import Exit, discard_output, print_err
from rho_fsm.core import State, Step, inputs
from rho_fsm.errors import RefusedError
from rho_fsm.formats.attachments import FileSource
from rho_fsm.runtime import Agent, Instrument, Result, RunError, SessionView
from rho_fsm.runtime.asking import RequestIds, is_for_others, seconds_left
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
    roles: Sequence[str] = ()
    agent: Any = None
    output_error: OSError | None = None
    _request_ids: RequestIds = field(factory=RequestIds)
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
        """`answers` are by the ids that `explain` printed."""
        await self.agent.load()
        pending, ids = await self._view("pending"), RequestIds(await self._view("entries"))
        requests = {ids.of(call): call for call in pending if call.needs == "approval"}
        by_call = {}
        for given, answer in answers.items():
            call = requests.get(given)
            if isinstance(answer, Approve):
                answer = (
                    self._signed(answer, call) if call else _unless_stale(answer, given, requests)
                )
            by_call[call.id if call else given] = answer
        return await self._await_run(self.agent.resume(by_call, wait_for_approval=self._can_answer))

    def explain(self, result: Result[Any], session: str | None) -> None:
        """Print what the run left unfinished, and how to continue."""
        if result.truncated:
            print_err("warning: the reply is cut off: it reached the model's limit on output")
        for call in result.pending:
            is_approval = call.needs == "approval"
            what = (
                f"approval: {self._request_ids.of(call)}"
                if is_approval
                else f"its result: {call.id}"
            )
            print_err(f"waiting for {what} {call.name} {one_line(call.arguments)}")
            if call.rules:
                print_err(f"  {_approval.against(call)}, which --yes does not overrule")
            if terms := _approval.terms_of(call):
                print_err(f"  {terms}")
        if result.pending:
            print_err(_how_to_go_on(result.pending, session, self.keeps_session))

    def _signed(self, answer: Approve, call: PendingCall) -> Approve:
        if not _approval.may_decide(call, self.roles):
            role = shlex.quote(call.roles[0])
            raise RefusedError(f"the call {call.id!r} needs another role: add --role {role}")
        return evolve(answer, role=_approval.role_for(call, self.roles), shown=call)

    async def _view(self, name: str) -> Any:
        """What is a property of an `Agent` is an async method of a Temporal client."""
        view = getattr(self.agent, name)
        return view if isinstance(self.agent, Agent) else await view()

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
        if result.pending:
            self._request_ids = RequestIds(await self._view("entries"))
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
            self._call_soon(self._decide, event)

    def _stop(self) -> None:
        if self._asking.locked():
            print_err()  # End the line of the open question.
        self._call_soon(self.agent.stop)

    async def _decide(self, request: events.ToolApprovalRequest) -> None:
        try:
            async with asyncio.timeout(seconds_left(request)), self._asking:
                if call := await self._waiting(request.id):
                    await self._ask(call)
        except TimeoutError:
            print_err()
        if request.expires and not await self._waiting(request.id):
            await _send(self.agent.deny, request.id)  # This ends it as expired, if it still waits.

    async def _waiting(self, call_id: str) -> PendingCall | None:
        return next((call for call in await self._view("pending") if call.id == call_id), None)

    async def _ask(self, call: PendingCall) -> None:
        agent, name = self.agent, _approval.login_name()
        if self.yes and yes_answers(call):
            return await _send(agent.approve, call.id, None, YES)
        can_answer = _approval.can_ask() and _approval.may_decide(call, self.roles)
        answer = await _approval.ask(call, self.agent) if can_answer else None
        if answer is None:
            self._call_soon(self._pause)
        elif answer is not True:
            await _send(agent.deny, call.id, answer, name)
        else:  # If another client has changed the request, its new event has it asked again.
            role = _approval.role_for(call, self.roles)
            await _send(agent.approve, call.id, None, name, role, call)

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


def _unless_stale(answer: Approve, given: str, requests: Mapping[str, PendingCall]) -> Approve:
    for request_id, call in requests.items():
        if call.id == given.partition("@")[0]:
            raise RefusedError(
                f"the call {call.id!r} has been asked about again, as {request_id}: "
                "--resume alone shows the new request"
            )
    return answer


def _how_to_go_on(pending: Sequence[PendingCall], session: str | None, kept: bool) -> str:
    needs = {call.needs for call in pending}
    yes_will_do = not any(call.rules for call in pending)
    if kept:
        again = f"--session {shlex.quote(session)} --resume" if session else "--resume"
        role = " --role ROLE" if any(map(is_for_others, pending)) else ""
        others = ", --deny ID or --yes" if yes_will_do else " or --deny ID"
        ways = {"approval": f"--approve ID{role}{others}", "result": "--result ID TEXT"}
        answers = ", and ".join(ways[need] for need in sorted(needs))
        return f"to go on, run with the same options, {again} and {answers}"
    if "result" in needs:
        return "nothing is kept: pass --session FILE to give the result later"
    yes = "--yes, or " if yes_will_do else ""
    return f"nobody approved, and nothing is kept: pass {yes}--session FILE to resume"


class _TimedEvents(Instrument):
    def __init__(self, see: Callable[[float, events.Event], None]) -> None:
        self._on_event = see

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        for event in step.events:
            self._on_event(now, event)
