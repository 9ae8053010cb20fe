"""`rho-fsm run`: one run, for a person or for a program."""

import sys
from pathlib import Path
from typing import Any

import click

from rho_fsm.answers import Approve, Deny
from rho_fsm.base.loops import run_blocking
from rho_fsm.cli._approval import login_name
from rho_fsm.cli._host import Host, exit_status
from rho_fsm.cli._opening import open_agent
from rho_fsm.cli._options import (
    AgentOptions,
    agent_options,
    file_option,
    journal_option,
    json_option,
    role_option,
    typed_options,
)
from rho_fsm.cli._session import check_resumable, session_store
from rho_fsm.cli._terminal import print_err
from rho_fsm.formats.attachments import load_files
from rho_fsm.messages import ToolOutput
from rho_fsm.runtime import Result
from rho_fsm.runtime.driving.arguments import Answer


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
@click.option(
    "--result",
    "results",
    type=(str, str),
    multiple=True,
    metavar="ID TEXT",
    help="With --resume, the result of this call to an external tool.",
)
@role_option
@file_option
@json_option
@journal_option
@click.option("--temporal", metavar="HOST:PORT", help="Run on a worker; see `rho-fsm worker`.")
@click.option("--task-queue", metavar="NAME", help="With --temporal, the workers' task queue.")
def command(
    prompt: str | None,
    session: str | None,
    resume: bool,
    approve: tuple[str, ...],
    deny: tuple[str, ...],
    results: tuple[tuple[str, str], ...],
    roles: tuple[str, ...],
    files: tuple[str, ...],
    as_json: bool,
    journal: Path | None,
    temporal: str | None,
    task_queue: str | None,
    **options: Any,
) -> None:
    """
    Exit status: 0 done; 1 failed; 2 bad usage; 3 a cap, a pause or a cut-off answer; 130 stopped.

    \b
    Examples:
      rho-fsm run "Summarise this" --file report.pdf --model anthropic:claude-sonnet-5-5
      rho-fsm run "Refund order 7" --agent app:make --session refund.jsonl
      rho-fsm run --agent app:make --session refund.jsonl --resume --approve ID
    """
    if (approve or deny or results) and not resume:
        raise click.UsageError("--approve, --deny and --result go with --resume")
    answered = [call_id for call_id, _ in results]
    if len({*answered} - {*approve, *deny}) < len(answered):
        raise click.UsageError("a call that has a --result takes no other answer")
    if files and resume:
        raise click.UsageError("--file goes with a PROMPT")
    if resume == (prompt is not None):
        raise click.UsageError("give either a PROMPT or --resume")
    # A user's agent may bring its own session.
    if resume and not session and options["agent"] is None:
        raise click.UsageError("--resume needs --session")
    _check_temporal_options(temporal, task_queue, ["journal", *options.keys() - {"yes", "label"}])
    if prompt == "-":
        prompt = _read_prompt()
    if prompt is not None and not prompt.strip():
        raise click.UsageError("the prompt is empty")

    settings = AgentOptions(**options)
    attached = load_files(files)
    answers: dict[str, Answer] = {
        **dict.fromkeys(approve, Approve(by=login_name())),
        **dict.fromkeys(deny, Deny(by=login_name())),
        **{call_id: ToolOutput(text) for call_id, text in results},
    }
    if temporal:
        from rho_fsm.integrations.temporal import TASK_QUEUE, connect

        queue = task_queue or TASK_QUEUE
        opening: Any = connect(temporal, session, task_queue=queue, labels=settings.label)
    else:
        store = session_store(settings, session, journal)
        if store and resume:
            check_resumable(store, settings, deny)
        opening = open_agent(settings, store, journal)
    host = Host(as_json, settings.yes, roles)

    async def run() -> Result[Any]:
        async with host.attached(opening):
            return await (host.resume(answers) if prompt is None else host.run(prompt, attached))

    result = run_blocking(run())
    if temporal and not session:
        print_err(f"session: {(session := host.agent.session_id)}", dim=True)
    host.explain(result, session)
    if host.output_error:
        raise host.output_error
    sys.exit(exit_status(result))


def _read_prompt() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig") if sys.stdin else ""
    except UnicodeDecodeError:
        raise click.UsageError("the prompt on standard input is not UTF-8 text") from None


def _check_temporal_options(
    temporal: str | None, task_queue: str | None, local_only: list[str]
) -> None:
    if task_queue and not temporal:
        raise click.UsageError("--task-queue goes with --temporal")
    if temporal and (typed := typed_options().intersection(local_only)):
        option = "--" + min(typed).replace("_", "-")
        raise click.UsageError(f"{option} does not go with --temporal: the worker's agent decides")
