"""`rho-fsm run`: one run, for a person or for a program."""

import asyncio
import contextlib
import inspect
import shlex
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import click
from attrs import define, field

from rho_fsm import events
from rho_fsm._loops import run_blocking
from rho_fsm.cli import _approval
from rho_fsm.cli._options import AgentOptions, agent_options
from rho_fsm.cli._output import Narrator, glimpse, print_json
from rho_fsm.cli._session import check_resumable
from rho_fsm.cli._terminal import Exit, complain, discard_output
from rho_fsm.core import State, Step, inputs
from rho_fsm.errors import RefusedError
from rho_fsm.runtime import Agent, Instrument, Result, RunError, SessionView
from rho_fsm.sessions import FileStore, file_in_folder
from rho_fsm.tools import keep_todos

_EXITS = {"done": Exit.OK, "error": Exit.FAILED, "stopped": Exit.STOPPED}
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("prompt", required=False)
@agent_options
@click.option(
    "--session",
    metavar="FILE",
    help="Keep the session here, or continue it. With --temporal, a session's id.",
)
@click.option("--resume", is_flag=True, help="Go on with a session that was paused or cut short.")
@click.option("--approve", multiple=True, metavar="ID", help="With --resume, approve this call.")
@click.option("--deny", multiple=True, metavar="ID", help="With --resume, deny this call.")
@click.option("--json", "as_json", is_flag=True, help="Print each event as a line of JSON.")
@click.option("--journal", type=_FILE, help="Record the core's inputs, for `rho-fsm replay`.")
@click.option("--temporal", metavar="HOST:PORT", help="Run on a worker; see `rho-fsm worker`.")
@click.option("--task-queue", metavar="NAME", help="With --temporal, the workers' task queue.")
def command(
    prompt: str | None,
    session: str | None,
    resume: bool,
    approve: tuple[str, ...],
    deny: tuple[str, ...],
    as_json: bool,
    journal: Path | None,
    temporal: str | None,
    task_queue: str | None,
    **options: Any,
) -> None:
    """Run an agent on PROMPT (- reads it from standard input).

    Exit status: 0 done; 1 failed; 2 bad usage; 3 a cap or a pause; 130 stopped.
    """
    if (approve or deny) and not resume:
        raise click.UsageError("--approve and --deny go with --resume")
    if resume == (prompt is not None):
        raise click.UsageError("give either a PROMPT or --resume")
    if resume and not session:
        raise click.UsageError("--resume needs --session")
    if journal and session and journal.resolve() == Path(session).resolve():
        raise click.UsageError("--journal and --session must be different files")
    _check_place(temporal, task_queue, ["journal", *options.keys() - {"yes"}])
    if prompt == "-":
        prompt = _read_prompt()
    if prompt is not None and not prompt.strip():
        raise click.UsageError("the prompt is empty")

    settings = AgentOptions(**options)
    approvals = dict.fromkeys(approve, True) | dict.fromkeys(deny, False)
    if temporal:
        from rho_fsm.cli._remote import open_remote

        opening: Any = open_remote(temporal, session, task_queue)
    else:
        store = file_in_folder(session, settings.cwd) if session else None
        if store and resume:
            unstated_cwd = None if _was_typed("cwd") else settings.cwd
            check_resumable(store, settings.tool_names, deny, unstated_cwd)
        opening = _open_local(settings, store, journal)
    host = _Host(as_json, settings.yes, None if temporal else settings.cwd)
    result = run_blocking(host.run(opening, prompt, approvals))
    if temporal and not session:
        complain(f"session: {(session := host.agent.session_id)}", dim=True)
    _explain(result, session)
    if host.output_error:
        raise host.output_error
    sys.exit(_EXITS.get(result.reason, Exit.HELD))


def _read_prompt() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig") if sys.stdin else ""
    except UnicodeDecodeError:
        raise click.UsageError("the prompt on standard input is not UTF-8 text") from None


def _check_place(temporal: str | None, task_queue: str | None, local_only: list[str]) -> None:
    if task_queue and not temporal:
        raise click.UsageError("--task-queue goes with --temporal")
    if temporal and (typed := list(filter(_was_typed, local_only))):
        option = "--" + min(typed).replace("_", "-")
        raise click.UsageError(f"{option} does not go with --temporal: the worker's agent decides")


def _was_typed(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is click.core.ParameterSource.COMMANDLINE


@contextlib.asynccontextmanager
async def _open_local(
    settings: AgentOptions, session: FileStore | None, journal: Path | None
) -> AsyncIterator[Agent]:
    model, provider = settings.model_name, settings.provider()
    async with (
        settings.open_tools(lambda changed: agent.set_tools(changed)) as tools,
        Agent(
            model,
            provider=provider,
            tools=tools,
            system=settings.system,
            session=session,
            policy=settings.policy(),
            effort=settings.effort,
            prices=settings.prices(),
            keep_details=keep_todos,
            journal=journal,
        ) as agent,
    ):
        yield agent


@define
class _Host:
    """Shows the events of an `Agent` or a Temporal client, and passes on what the user does."""

    as_json: bool
    approves_all: bool
    workspace: Path | None
    agent: Any = None
    output_error: OSError | None = None
    _narrator: Narrator = field(factory=Narrator)
    _asking: asyncio.Lock = field(factory=asyncio.Lock)
    _tasks: set["asyncio.Task[None]"] = field(factory=set)

    async def run(
        self, opening: Any, prompt: str | None, approvals: dict[str, bool]
    ) -> Result[Any]:
        async with opening as self.agent:
            for number in (signal.SIGINT, signal.SIGTERM):
                with contextlib.suppress(NotImplementedError):  # On Windows, Ctrl-C cancels us.
                    asyncio.get_running_loop().add_signal_handler(number, self._stop)
            self._listen()
            wait = self.approves_all or _approval.can_ask()
            try:
                if prompt is None:
                    result: Result[Any] = await self.agent.resume(approvals, wait_for_approval=wait)
                else:
                    result = await self.agent.run(prompt, wait_for_approval=wait)
            except RunError as error:
                result = error.result
            for task in self._tasks:
                task.cancel()
        if result.error:
            complain(f"error: {result.error}", fg="red")
        if not self.as_json:
            self._narrator.close(result)
        return result

    def _listen(self) -> None:
        if isinstance(self.agent, Agent):  # The journal's own times, so that a replay matches.
            self.agent.instrument(_TimedEvents(self._see))
        else:
            self.agent.subscribe(lambda _, event: self._see(time.time(), event))

    def _see(self, now: float, event: events.Event) -> None:
        try:
            if self.as_json:
                print_json(self.agent.session_id, now, event)
            else:
                self._narrator.see(event)
        except OSError as error:  # As after `| head`, or on a full disk.
            discard_output()
            self.output_error = error
            self._stop()
        if isinstance(event, events.ToolApprovalRequest):
            self._soon(self._decide, event)

    def _stop(self) -> None:
        if self._asking.locked():
            complain()  # The question's line is still open.
        self._soon(self.agent.stop)

    async def _decide(self, request: events.ToolApprovalRequest) -> None:
        if not (self.approves_all or _approval.can_ask()):
            return
        async with self._asking:
            answer = self.approves_all or await _approval.ask(request, self.workspace)
        if answer is None:
            self._soon(self.agent.pause)
        elif answer is True:
            self._soon(self.agent.approve, request.id)
        else:
            self._soon(self.agent.deny, request.id, answer)

    def _soon(self, verb: Callable[..., object], *arguments: object) -> None:
        async def call() -> None:
            with contextlib.suppress(RefusedError):  # A stop has overtaken the answer.
                if inspect.isawaitable(pending := verb(*arguments)):
                    await pending

        self._tasks.add(task := asyncio.create_task(call()))
        task.add_done_callback(self._tasks.discard)


def _explain(result: Result[Any], session: str | None) -> None:
    if result.truncated:
        complain("warning: the reply is cut off: it reached the model's limit on output")
    for call in result.pending:
        complain(f"waiting for approval: {call.id} {call.name} {glimpse(call.arguments)}")
    if result.pending and session:
        again = f"--session {shlex.quote(session)} --resume"
        complain(
            f"to go on, run with the same options, {again} and --approve ID, --deny ID or --yes"
        )
    elif result.pending:
        complain("nobody approved, and nothing is kept: pass --yes, or --session FILE to resume")


class _TimedEvents(Instrument):
    def __init__(self, see: Callable[[float, events.Event], None]) -> None:
        self._see = see

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        for event in step.events:
            self._see(now, event)
