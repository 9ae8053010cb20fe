"""`rho-fsm demo`: a scripted model drives the real engine through all eight phases."""

import asyncio
import sys
import time
from typing import cast

import click

from rho_fsm import events, rules
from rho_fsm.cli._output import one_line, print_json
from rho_fsm.cli._terminal import Exit, print_out
from rho_fsm.core import Lifecycle, State, Step, inputs, phases_entered
from rho_fsm.entries import MessageEntry
from rho_fsm.model import ProviderError
from rho_fsm.policy import Policy
from rho_fsm.runtime import Agent, Instrument, SessionView
from rho_fsm.testing import Line, ScriptedProvider, call, monitored
from rho_fsm.verify import INVARIANTS, Violation

_PROMPT = "Order 7 arrived broken. Refund it, and tell me where order 8 is."
_COLOURS = {"agent": "magenta", "turn": "blue", "message": "reset", "tool": "cyan"}


async def look_up(order_id: str) -> str:
    """What was paid for an order, and where it is."""
    # Order 7 is slow, so that the call which starts first ends last.
    await asyncio.sleep(0.25 if order_id == "7" else 0)
    return {"7": "paid 40, delivered", "8": "paid 15, in transit"}[order_id]


def refund(order_id: str, amount: int) -> str:
    """Give the money back."""
    return f"refunded {amount} for order {order_id}"


def _agent() -> Agent:
    refund_it = call("refund", order_id="7", amount=40)
    script = [
        ["Let me", ProviderError("the connection dropped", "transient")],
        refund_it,
        ["Two look-ups.", call("look_up", order_id="7"), call("look_up", order_id="8")],
        ProviderError("the prompt is too long", "overflow"),
        "The user wants order 7 refunded and asks about order 8. Both were looked up.",
        refund_it,
        "Refunded 40; order 8 is in transit.",
    ]
    return Agent(
        "scripted",
        provider=ScriptedProvider(cast(list[Line], script)),
        tools=[look_up, refund],
        rules=[rules.requires("refund", after="look_up", same="order_id")],
        policy=Policy(retry_base=0.25),
    )


class _Phases(Instrument):
    def __init__(self) -> None:
        self.visited: dict[str, None] = {}

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        self.visited.update(dict.fromkeys(phases_entered(before, input)))


@click.command()
@click.option(
    "--json", "as_json", is_flag=True, help="Print the run's trace, as `run --json` does."
)
def command(as_json: bool) -> None:
    """
    \b
    Example:
      rho-fsm demo --json | rho-fsm view - -o demo.html
    """
    agent, phases = _agent(), _Phases()
    if not as_json:
        print_out(
            "The model is scripted. The engine, the tools and the checks are real.", bold=True
        )
        print_out("It will drop its connection, meet a rule, be steered, and overflow its context.")
        print_out(f"The rule: {agent.setup.rules[0].name}.\n")

    def show_and_steer(session_id: str, event: events.Event) -> None:
        print_json(session_id, time.time(), event) if as_json else _show(event)
        if event.type == "tool_execution_start" and event.arguments.get("order_id") == "8":
            agent.steer("Keep it short.")

    agent.instrument(phases)
    agent.subscribe(show_and_steer)
    try:
        with monitored(agent) as seen:
            agent.run_sync(_PROMPT)
    except Violation as violation:
        print_out(f"\n{violation}", fg="red")
        sys.exit(Exit.FAILED)
    if as_json:
        return
    visited = phases.visited
    print_out(f"\nPhases, {len(visited)} of {len(Lifecycle.states)}: {', '.join(visited)}")
    print_out(
        f"The monitor checked {len(seen)} events: all {len(INVARIANTS)} invariants hold.",
        fg="green",
    )
    print_out("\nNow with a real model (set ANTHROPIC_API_KEY first):")
    print_out(
        f'  {_program_name()} run "What is in README.md?" --model anthropic:claude-sonnet-5-5',
        bold=True,
    )


def _program_name() -> str:
    """Return the command as it was typed, since its folder may not be on the PATH."""
    return f"{sys.executable} -m rho_fsm" if sys.argv[0].endswith("__main__.py") else sys.argv[0]


def _show(event: events.Event) -> None:
    subject = event.type.partition("_")[0]
    depth = 3 if event.type == "message_update" else {"agent": 0, "turn": 1}.get(subject, 2)
    print_out(f"{'  ' * depth}{event.type}".ljust(27), end="", fg=_COLOURS.get(subject, "yellow"))
    print_out(_detail(event))


def _detail(event: events.Event) -> str:
    match event:
        case events.TurnStart(turn) | events.TurnEnd(turn):
            return str(turn)
        case events.MessageStart(MessageEntry(message=message)):
            return message.role
        case events.MessageEnd(MessageEntry(message=message)):
            return f"{message.role}: {one_line(message.text)}"
        case events.MessageUpdate(_, delta):
            return repr(delta)
        case events.ToolExecutionStart(_, name, arguments):
            return f"{name} {one_line(arguments)}"
        case events.ToolExecutionEnd(_, name, text):
            return f"{name} -> {text}"
        case events.Retry(attempt, most, delay_ms, error):
            return f"{attempt} of {most}, in {delay_ms} ms: {error}"
        case events.Queue(steering):
            return f"steering {one_line(steering)}"
        case events.CompactionStart(reason, tokens):
            return f"{reason}, about {tokens} tokens"
        case events.Compaction(_, summarized, kept):
            return f"{summarized} messages summarised, {kept} kept"
        case events.AgentEnd(reason):
            return reason
    return ""
