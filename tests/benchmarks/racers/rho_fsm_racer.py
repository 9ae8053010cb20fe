"""rho-fsm on its defaults, through `agent.stream`: one agent a session, one provider for all."""

from __future__ import annotations

import os

from _harness import API_KEY, MAX_TURNS, PROMPT, SYSTEM, Run, Tally, race

# isort: split
from rho_fsm import Agent, Policy
from rho_fsm.providers import OpenAIChat

VARIANT = os.environ.get("RACE_VARIANT")


def build(base_url: str, model: str, tally: Tally) -> Run:
    async def add(a: int, b: int) -> int:
        """Add two integers."""
        tally.tool_calls += 1
        return a + b

    provider = OpenAIChat(base_url=base_url, api_key=API_KEY, client=client())
    policy = Policy(max_iterations=MAX_TURNS)

    async def run(session: str | None = None) -> None:
        agent = Agent(
            model, provider=provider, system=SYSTEM, tools=[add], policy=policy, session=session
        )
        async with agent:
            async for event in agent.stream(PROMPT):
                tally.deltas += event.type == "message_update"

    async def run_with_file() -> None:
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            await run(f"{folder}/session.jsonl")

    return run_with_file if VARIANT == "file" else run


def client():
    return "aiohttp" if VARIANT == "aiohttp" else None


if __name__ == "__main__":
    race(build)
