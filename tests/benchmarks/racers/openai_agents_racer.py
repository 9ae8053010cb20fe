"""openai-agents on its chat completions model, with tracing off."""

from __future__ import annotations

from _harness import API_KEY, MAX_TURNS, PROMPT, SYSTEM, Run, Tally, race

# isort: split
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI


def build(base_url: str, model: str, tally: Tally) -> Run:
    set_tracing_disabled(True)

    @function_tool
    async def add(a: int, b: int) -> int:
        """Add two integers."""
        tally.tool_calls += 1
        return a + b

    chat = OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=base_url, api_key=API_KEY))
    agent = Agent(name="adder", instructions=SYSTEM, model=chat, tools=[add])

    async def run() -> None:
        async for event in Runner.run_streamed(agent, PROMPT, max_turns=MAX_TURNS).stream_events():
            if event.type == "raw_response_event":
                is_text = event.data.type == "response.output_text.delta"
                tally.deltas += is_text and bool(event.data.delta)

    return run


if __name__ == "__main__":
    race(build)
