"""Handles typed lines and keys, whose meaning depends on what the agent is doing."""

import asyncio
import contextlib
import json
import re
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from attrs import evolve

from rho_fsm import events
from rho_fsm.answers import Approve, Deny, PendingCall
from rho_fsm.cli import _approval
from rho_fsm.cli._chat._display import Display, messages_of
from rho_fsm.cli._chat._screen import DIM, Controls, Screen
from rho_fsm.cli._opening import keeps_session, refusing_input
from rho_fsm.cli._options import AgentOptions
from rho_fsm.cli._output import Note
from rho_fsm.cli._terminal import safe
from rho_fsm.core import outline_of
from rho_fsm.errors import ConfigError, RefusedError, RhoError
from rho_fsm.formats.attachments import FileSource, load_file
from rho_fsm.messages import ToolOutput, UserMessage
from rho_fsm.runtime import Agent, Result, RunError
from rho_fsm.runtime.asking import end_calls_at_deadlines
from rho_fsm.runtime.yes import YES, yes_answers

_HELP = """\
Enter sends a message, and during a run steers it. Alt-Enter starts a new line.
Ctrl-C stops the run. Ctrl-D leaves. Up, Down and Ctrl-R find earlier messages.
/attach PATH       attach a file to the next prompt
/compact [FOCUS]   summarise the older messages
/fail TEXT         answer a call that waits for its result with an error
/resume            go on with a run that was stopped, paused or cut short
/rules             show where each rule stands, and why it last refused a call
/exit              leave"""


async def converse(
    opening: contextlib.AbstractAsyncContextManager[Agent[Any]],
    options: AgentOptions,
    files: Sequence[FileSource],
    roles: Sequence[str],
) -> None:
    async with opening as agent:
        await Conversation(agent, options, files, roles).run_until_exit()


class Conversation:
    """An interactive chat. Its state decides what a typed line means.

    - Idle (`_job` is None): a line starts a run.
    - Busy: a line steers the run, or waits in `_held` until the agent can take it.
    - Asking (`_question` is set, whether idle or busy): a line answers the pending call.
    - Editing (`_editing`, while asking): a line is the call's new arguments.

    A draft that a question interrupted is restored after the answer.
    """

    def __init__(
        self,
        agent: Agent[Any],
        options: AgentOptions,
        files: Sequence[FileSource],
        roles: Sequence[str],
    ) -> None:
        self._roles = roles
        self._agent, self._options, self._files = agent, options, list(files)
        self._job: asyncio.Task[None] | None = None
        self._steerable = self._stopping = self._editing = self._leaving = False
        self._held: list[str] = []
        self._question: PendingCall | None = None
        self._asks_questions = True  # False after the user dismisses a paused session's questions.
        self._interrupted_draft = ""
        controls = Controls(
            lambda: self._display.status(), self._prompt, self._enter, self._interrupt, self._leave
        )
        prompts = [m.text for m in messages_of(agent) if isinstance(m, UserMessage)]
        self._screen = Screen(controls, prompts)
        self._display: Display = Display(agent, self._screen)

    async def run_until_exit(self) -> None:
        agent, loop = self._agent, asyncio.get_running_loop()
        agent.instrument(self._display)
        agent.subscribe(self._on_event)
        end_calls_at_deadlines(agent)
        if sys.platform != "win32":
            for number in (signal.SIGTERM, signal.SIGHUP):
                loop.add_signal_handler(number, self._leave)
        unkept = "" if keeps_session(agent) else " Nothing is kept without --session FILE."
        self._screen.note(Note(f"Ctrl-D leaves, and /help lists the rest.{unkept}", DIM))
        self._display.recap(messages_of(agent))
        if outline_of(agent.entries).open and not agent.pending:
            self._screen.note(Note("The last run was cut short: /resume goes on with it."))
        self._show_what_waits_for_others()
        loop.call_soon(self._ask)
        try:
            with contextlib.suppress(EOFError):  # The terminal has closed.
                await self._screen.run()
        finally:
            self._leaving = True
            if self._job:
                if self._question and keeps_session(agent):
                    agent.pause()  # Keep the call pending, so that the next chat can answer it.
                else:
                    self._stop()
                await self._job

    # Keys

    def _prompt(self) -> str:
        if self._question is None:
            return "steer> " if self._job else "you> "
        if self._question.needs == "result":
            return "result> "
        return "arguments> " if self._editing else "Allow? [y, n, e to edit, or why not] "

    def _enter(self, text: str) -> None:
        command = re.fullmatch(r"/([a-z]+)(?:\s+(.*))?", text.strip(), re.DOTALL)
        with self._reporting(text):
            if command:
                self._command(command[1], command[2] or "")
            elif text.strip() and self._question:
                self._answer(self._question, text)
            elif text.strip():
                self._screen.remember(text)
                self._send(text)

    def _interrupt(self) -> None:
        if self._editing:
            self._editing, self._screen.draft = False, ""
        elif self._job:
            self._stop()
        elif self._question:
            self._asks_questions = False
            self._screen.note(Note("A new message cancels the waiting calls. /resume asks again."))
            self._ask()
        elif self._screen.draft:
            self._screen.draft = ""
        else:
            self._screen.note(Note("Nothing is running. Ctrl-D leaves.", DIM))

    def _leave(self) -> None:
        self._screen.close()

    def _stop(self) -> None:
        self._stopping = True
        if self._job and not self._steerable and self._agent.phase == "idle":
            self._job.cancel()  # The run has not begun, perhaps because `check_input` is running.
        self._agent.stop()

    def _command(self, name: str, rest: str) -> None:
        agent, question = self._agent, self._question
        if name in ("compact", "resume") and self._job:
            raise RefusedError(f"/{name} has to wait for the run to end")
        match name:
            case "help":
                self._screen.note(Note(_HELP, None))
            case "exit" | "quit":
                self._leave()
            case "rules":
                self._screen.note(*self._display.rules())
            case "attach" if rest:
                self._files.append(load_file(rest))
                self._screen.note(Note(f"{rest} goes with the next prompt.", DIM))
            case "compact":
                self._start(lambda: agent.compact(rest or None))
            case "resume" if self._answerable:
                self._asks_questions = True
                self._ask()
            case "resume":
                self._start(lambda: agent.resume(wait_for_approval=True))
            case "fail" if question and question.needs == "result":
                self._decide(question, ToolOutput(rest or "It failed.", is_error=True))
            case _:
                raise ConfigError(f"/{name} is no command that can be used like this: see /help")

    # Messages and runs

    def _send(self, text: str) -> None:
        async def run() -> Result[Any]:
            with refusing_input(self._agent):
                return await self._agent.run(text, files=self._files, wait_for_approval=True)

        if self._job is None:
            self._start(run, text)
        elif self._steerable and not self._stopping and self._agent.phase != "idle":
            with refusing_input(self._agent):
                self._agent.steer(text)
        else:
            self._held.append(text)

    def _start(self, work: Callable[[], Awaitable[object]], prompt: str = "") -> None:
        async def job() -> None:
            try:
                with self._reporting(prompt):
                    try:
                        result = await work()
                    except RunError as error:
                        result = error.result
                    if isinstance(result, Result):
                        self._files = [] if prompt else self._files
                        self._display.finish(result)
                        self._restore_input(result.unsent)
                        self._show_what_waits_for_others()
            except asyncio.CancelledError:
                self._restore_input([prompt])

        self._asks_questions, self._stopping = True, False
        self._job = asyncio.create_task(job())
        self._job.add_done_callback(self._ended)

    def _ended(self, job: "asyncio.Task[None]") -> None:
        self._job, self._steerable = None, False
        if self._leaving:
            return
        if not job.cancelled() and (error := job.exception()):
            self._screen.note(Note(f"error: {error!r}", "red"))
        self._ask()
        # Do not send the held lines, since a new run would cancel the pending call.
        if self._question:
            held, self._held = self._held, []
            self._restore_input(held)
        self._send_held()
        self._screen.refresh()

    def _send_held(self) -> None:
        held, self._held = self._held, []
        for text in held:
            with self._reporting(text):
                self._send(text)

    def _on_event(self, _: str, event: events.Event) -> None:
        loop = asyncio.get_running_loop()
        if isinstance(event, events.AgentStart):
            self._steerable = True
            loop.call_soon(self._send_held)
        elif self._question or isinstance(event, events.ToolApprovalRequest):
            loop.call_soon(self._ask)

    def _restore_input(self, texts: Sequence[str]) -> None:
        """Put texts that the agent did not accept back into the input line."""
        if not any(texts):
            return
        if self._question:
            self._interrupted_draft = "\n".join(filter(None, [*texts, self._interrupted_draft]))
        else:
            self._screen.draft = "\n".join(filter(None, [*texts, self._screen.draft]))

    @contextlib.contextmanager
    def _reporting(self, text: str) -> Iterator[None]:
        """Show an error from the block, and put `text` back in the input line to be corrected."""
        try:
            yield
        except (RhoError, OSError) as error:
            self._screen.note(Note(f"error: {error}", "red"))
            if self._editing:
                self._screen.draft = text
            elif not text.startswith("/"):
                self._restore_input([text])

    # Pending calls

    def _ask(self) -> None:
        """Show the first question that can be answered now, or remove one that no longer can."""
        call = self._next_question()
        if call is None and any(each.needs == "approval" for each in self._agent.pending):
            self._agent.pause()  # What is left is for other people to decide.
        # A call that is asked about again, as for a second role, is a new question.
        if self._leaving or call == self._question:
            return
        if self._question is None:
            self._interrupted_draft = self._screen.draft
        self._question, self._editing = call, False
        self._screen.draft = "" if call else self._interrupted_draft
        if call and self._options.yes and yes_answers(call) and self._agent.phase != "idle":
            with self._reporting(""):
                self._decide(call, Approve(by=YES))
        elif call:
            self._screen.note(*_approval.question(call, self._agent))
        self._screen.refresh()

    @property
    def _answerable(self) -> list[PendingCall]:
        return [call for call in self._agent.pending if _approval.may_decide(call, self._roles)]

    def _show_what_waits_for_others(self) -> None:
        others = [call for call in self._agent.pending if call not in self._answerable]
        for call in others:
            self._screen.note(*_approval.question(call, self._agent))
        if others:
            self._screen.note(
                Note("A new message waits until that is decided. /resume looks again.")
            )

    def _next_question(self) -> PendingCall | None:
        if self._agent.phase == "idle":
            asks = self._asks_questions and not self._job
            return next(iter(self._answerable), None) if asks else None
        # During a run, ask only for approvals. A result is asked for once the run has paused.
        return next((call for call in self._answerable if call.needs == "approval"), None)

    def _answer(self, call: PendingCall, text: str) -> None:
        if call.needs == "result":
            self._decide(call, ToolOutput(text))
        elif self._editing:
            self._decide(call, Approve(_arguments_in(text), by=_approval.login_name()))
        elif text.strip().lower() in ("e", "edit"):
            shown = json.dumps(call.arguments, ensure_ascii=False)
            self._editing = True
            self._screen.draft = shown if safe(shown) == shown else json.dumps(call.arguments)
        elif (verdict := _approval.verdict(text)) is True:
            self._decide(call, Approve(by=_approval.login_name()))
        else:
            self._decide(call, Deny(verdict, by=_approval.login_name()))

    def _decide(self, call: PendingCall, answer: Approve | Deny | ToolOutput) -> None:
        if isinstance(answer, Approve):
            answer = evolve(answer, role=_approval.role_for(call, self._roles), shown=call)

        async def resume() -> Result[Any]:
            await self._agent.load()  # Another process may have changed the request meanwhile.
            if call not in self._agent.pending:
                raise RefusedError("that request has changed, expired or been answered")
            return await self._agent.resume({call.id: answer}, wait_for_approval=True)

        if self._agent.phase == "idle":
            self._start(resume)
        elif isinstance(answer, Approve):
            self._agent.approve(call.id, answer.arguments, answer.by, answer.role, call)
        elif isinstance(answer, Deny):
            self._agent.deny(call.id, answer.reason, answer.by)
        self._ask()


def _arguments_in(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the arguments are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ConfigError("the arguments must be a JSON object")
    return arguments
