"""`rho-fsm worker`: serve an agent's sessions on Temporal."""

import asyncio
import contextlib
import signal
from typing import Any

import click

from rho_fsm.cli._loading import own_agent
from rho_fsm.cli._terminal import print_err


@click.command("worker")
@click.argument("factory", metavar="MODULE:FACTORY")
@click.option("--temporal", required=True, metavar="HOST:PORT", help="The Temporal server.")
@click.option(
    "--postgres",
    required=True,
    metavar="URL",
    envvar="DATABASE_URL",
    show_envvar=True,
    help="The database that sessions are kept in.",
)
@click.option("--task-queue", default="rho-fsm", show_default=True, metavar="NAME")
@click.option(
    "--heartbeat-interval",
    default=0.5,
    show_default=True,
    metavar="SECONDS",
    help="How often a running call reports to the server, and so how soon it can be stopped.",
)
@click.option(
    "--progress-interval",
    default=0.1,
    show_default=True,
    metavar="SECONDS",
    help="How often deltas and tool progress are sent on to clients.",
)
@click.option(
    "--lost-after",
    type=float,
    metavar="SECONDS",
    help="How long a silent worker has before it counts as lost. By default, 15 seconds "
    "or three heartbeats, whichever is longer.",
)
def command(factory: str, temporal: str, postgres: str, task_queue: str, **intervals: Any) -> None:
    """FACTORY is a function with no arguments that returns the Agent. MODULE is also looked for in
    the current folder.

    \b
    Example:
      rho-fsm worker app:make --temporal localhost:7233 --postgres postgresql://localhost/agents
    """
    asyncio.run(_work(factory, temporal, postgres, task_queue, intervals))


async def _work(
    factory: str, temporal: str, postgres: str, task_queue: str, intervals: dict[str, Any]
) -> None:
    from rho_fsm.integrations.temporal import serve

    async with (
        own_agent(factory) as agent,
        contextlib.aclosing(agent),
        serve(agent, temporal, postgres, task_queue=task_queue, **intervals),
    ):
        loop, leave = asyncio.get_running_loop(), asyncio.Event()

        def shut_down(number: int, frame: object) -> None:
            signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.
            loop.call_soon_threadsafe(leave.set)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, shut_down)
        print_err(f"serving {factory} on the task queue {task_queue!r} at {temporal}")
        await leave.wait()
        print_err("finishing the calls under way; interrupt again to leave at once")
