"""`rho-fsm serve`."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rho_fsm.cli._opening import open_agent
from rho_fsm.cli._options import AgentOptions, agent_options
from rho_fsm.cli._terminal import Exit, print_err
from rho_fsm.peer import Hub
from rho_fsm.peer._limits import MAX_WORKERS
from rho_fsm.peer._roster import provider_at
from rho_fsm.peer._stdio import Stdio
from rho_fsm.runtime import Agent
from rho_fsm.tools import READ_ONLY_TOOLS


@click.command("serve")
@click.option(
    "--socket",
    type=click.Path(path_type=Path),
    help="Serve any number of clients on this Unix socket, in place of stdio.",
)
@click.option(
    "--sessions",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Store the root and its workers here, and bring back those that it holds.",
)
@click.option(
    "--events",
    type=click.Choice(["peer", "native"]),
    default="peer",
    show_default=True,
    help="Which events to stream.",
)
@click.option(
    "--max-workers",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"The most workers that clients may define: by default {MAX_WORKERS:,}, or none if the "
    "agent has rules that are not shared.",
)
@agent_options
def command(
    socket: Path | None, sessions: Path | None, events: str, max_workers: int | None, **options: Any
) -> None:
    """
    \b
    Examples:
      rho-fsm serve --model anthropic:claude-sonnet-5-5
      rho-fsm serve --agent app:make --socket agent.sock --sessions sessions
    """
    settings = {"sessions": sessions, "events": events, "max_workers": max_workers}
    raise SystemExit(asyncio.run(_serve(socket or Stdio(), AgentOptions(**options), settings)))


async def _serve(place: Path | Stdio, options: AgentOptions, settings: dict[str, Any]) -> Exit:
    stop = asyncio.Event()
    status = Exit.OK

    def on_signal(number: int) -> None:
        nonlocal status
        status = Exit.STOPPED if number == signal.SIGINT else status
        stop.set()

    async with contextlib.AsyncExitStack() as stack:
        subject: str | Agent[Any]
        if options.agent is None:
            if options.ledger or options.label:
                raise click.UsageError("serve takes --ledger and --label only with --agent")
            subject, provider = options.model_name, options.provider()
            if close := getattr(provider, "aclose", None):
                stack.push_async_callback(close)
            tools = await stack.enter_async_context(options.open_tools())
            settings |= {"provider": provider, "tools": tools, **options.settings()}
        else:
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            opening = open_agent(options, follow_mcp=False)
            subject = await stack.enter_async_context(opening)
        hub = Hub(
            subject,
            approve_all=options.yes,
            # List only built-in tools. An MCP tool of the same name may not be read-only.
            read_only_tools={*READ_ONLY_TOOLS} & {*options.tool_names},
            worker_provider=lambda url, key: provider_at(
                url or options.base_url, key, options.adapter
            ),
            **settings,
        )
        await stack.enter_async_context(hub)
        _handle_signals(on_signal)
        if isinstance(place, Path):
            await stack.enter_async_context(hub.listen(place))
            print_err(f"listening on {place}")
            client = None
        else:
            client = asyncio.create_task(hub._serve(place.read, place.write, stop.set))
        await stop.wait()
    if client and (await client).overflowed:
        print_err("error: the client stopped reading, so the runs were stopped")
        return Exit.FAILED
    return status


def _handle_signals(handler: Callable[[int], None]) -> None:
    loop = asyncio.get_running_loop()
    if sys.platform == "win32":  # The event loop on Windows has no signal handlers.
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda number, _: loop.call_soon_threadsafe(handler, number))
    else:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            # Leave an ignored signal ignored, as under nohup.
            if signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, handler, number)
