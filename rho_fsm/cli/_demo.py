"""`rho-fsm demo`: a scripted model drives the real engine through all eight phases."""

import asyncio
import statistics
import sys

import click

from rho_fsm import events
from rho_fsm.cli._output import glimpse
from rho_fsm.cli._terminal import Exit, say
from rho_fsm.core import Lifecycle, State, Step, inputs, phases_entered
from rho_fsm.entries import MessageEntry
from rho_fsm.model import ProviderError
from rho_fsm.policy import Policy
from rho_fsm.runtime import Agent
from rho_fsm.testing import ScriptedProvider, call, monitored
from rho_fsm.verify import INVARIANTS, Violation

_PROMPT = "Find the mean of 12, 15 and 21, and count the primes below 1000."
_COLOURS = {"agent": "magenta", "turn": "blue", "message": "reset", "tool": "cyan"}


async def mean(numbers: list[float]) -> float:
    """The arithmetic mean."""
    await asyncio.sleep(0.25)  # So that it is called first and ends last.
    return statistics.mean(numbers)


def count_primes(below: int) -> int:
    """How many primes there are below a number."""
    return sum(all(n % d for d in range(2, n)) for n in range(2, below))


def _script() -> ScriptedProvider:
    calls = [call("mean", numbers=[12, 15, 21]), call("count_primes", below=1000)]
    return ScriptedProvider(
        [
            ["Let me", ProviderError("the connection dropped", "transient")],
            ["Two tools.", *calls],
            ProviderError("the prompt is too long", "overflow"),
            "The user asked for a mean and a count of primes. The tools gave 16 and 168.",
            "Mean 16; 168 primes.",
        ]
    )


@click.command()
def command() -> None:
    """Watch a run go through all eight phases, with no key or network."""
    say("The model is scripted. The engine, the tools and the checks are real.", bold=True)
    say("It will drop its connection, call two tools, be steered, and overflow its context.\n")
    policy = Policy(retry_base=0.25)
    agent = Agent("scripted", provider=_script(), tools=[mean, count_primes], policy=policy)
    visited: dict[str, None] = {}

    def note_phases(before: State, input: inputs.Input, step: Step, now: float) -> None:
        visited.update(dict.fromkeys(phases_entered(before, input)))

    def show_and_steer(session_id: str, event: events.Event) -> None:
        _show(event)
        if event.type == "tool_execution_start" and event.name == "count_primes":
            agent.steer("Keep it short.")

    agent._driver.observers += (note_phases,)
    agent.subscribe(show_and_steer)
    try:
        with monitored(agent) as seen:
            agent.run_sync(_PROMPT)
    except Violation as violation:
        say(f"\n{violation}", fg="red")
        sys.exit(Exit.FAILED)
    say(f"\nPhases, {len(visited)} of {len(Lifecycle.states)}: {', '.join(visited)}")
    say(
        f"The monitor checked {len(seen)} events: all {len(INVARIANTS)} invariants hold.",
        fg="green",
    )
    say("\nNow with a real model (set ANTHROPIC_API_KEY first):")
    say(
        f'  {_own_name()} run "What is in README.md?" --model anthropic:claude-sonnet-4-5',
        bold=True,
    )


def _own_name() -> str:
    """As it was typed, since its folder may not be on the PATH."""
    return f"{sys.executable} -m rho_fsm" if sys.argv[0].endswith("__main__.py") else sys.argv[0]


def _show(event: events.Event) -> None:
    subject = event.type.partition("_")[0]
    depth = 3 if event.type == "message_update" else {"agent": 0, "turn": 1}.get(subject, 2)
    say(f"{'  ' * depth}{event.type}".ljust(27), end="", fg=_COLOURS.get(subject, "yellow"))
    say(_detail(event))


def _detail(event: events.Event) -> str:
    match event:
        case events.TurnStart(turn) | events.TurnEnd(turn):
            return str(turn)
        case events.MessageStart(MessageEntry(message=message)):
            return message.role
        case events.MessageEnd(MessageEntry(message=message)):
            return f"{message.role}: {glimpse(message.text)}"
        case events.MessageUpdate(_, delta):
            return repr(delta)
        case events.ToolExecutionStart(_, name, arguments):
            return f"{name} {glimpse(arguments)}"
        case events.ToolExecutionEnd(_, name, text):
            return f"{name} -> {text}"
        case events.Retry(attempt, most, delay_ms, error):
            return f"{attempt} of {most}, in {delay_ms} ms: {error}"
        case events.Queue(steering):
            return f"steering {glimpse(steering)}"
        case events.CompactionStart(reason, tokens):
            return f"{reason}, about {tokens} tokens"
        case events.Compaction(_, summarized, kept):
            return f"{summarized} messages summarised, {kept} kept"
        case events.AgentEnd(reason):
            return reason
    return ""
