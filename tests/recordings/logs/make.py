"""Runs one scripted conversation through other libraries, and saves it in each one's own way.

    pip install pydantic-ai-slim langchain openai-agents ag-ui-protocol opentelemetry-sdk
    python make.py

The model looks up order 7, refunds it, tries to refund order 9, which fails, and refunds order 7
again. `make.mjs` does the same with the AI SDK. No test runs either script.
"""

import asyncio
import json
import os
from pathlib import Path

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}

PROMPT, ANSWER = "Refund order 7, café included.", "It is refunded."
TURNS = [
    [("c1", "look_up", {"order": 7})],
    [("c2", "refund", {"order": 7, "cents": 500}), ("c3", "refund", {"order": 9, "cents": 100})],
    [("c4", "refund", {"order": 7, "cents": 500})],
    [],
]


def save(name, text):
    Path(__file__).with_name(name).write_text(text + "\n", encoding="utf-8")


def tools(failure):
    def look_up(order: int) -> dict:
        """Look up an order."""
        return {"order": order, "cents": 500}

    def refund(order: int, cents: int) -> str:
        """Refund an order."""
        if order != 7:
            raise failure("No such order.")
        return "Refunded."

    return [look_up, refund]


def with_pydantic_ai():
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from pydantic_ai import Agent, ModelResponse, ModelRetry, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.models.instrumented import InstrumentationSettings
    from pydantic_ai.ui.ag_ui import AGUIAdapter

    turns = iter(TURNS)

    def reply(messages, info):
        calls = [ToolCallPart(name, arguments, id) for id, name, arguments in next(turns)]
        return ModelResponse(calls or [TextPart(ANSWER)])

    # An exception's event would hold the paths of the machine.
    provider, spans = TracerProvider(span_limits=SpanLimits(max_events=0)), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    Agent.instrument_all(InstrumentationSettings(tracer_provider=provider))
    agent = Agent(FunctionModel(reply), tools=tools(ModelRetry), system_prompt="Be brief.")
    result = agent.run_sync(PROMPT)
    save("pydantic-ai.json", result.all_messages_json().decode())
    ag_ui = AGUIAdapter.dump_messages(result.all_messages())
    listed = [each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in ag_ui]
    save("ag-ui.json", json.dumps(listed, indent=1))
    finished = spans.get_finished_spans()
    save("otel-spans.jsonl", "\n".join(span.to_json(indent=None) for span in finished))
    save("otel-messages.json", finished[-1].attributes["pydantic_ai.all_messages"])


def with_langchain():
    from langchain.agents import create_agent
    from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
    from langchain_core.load import dumps
    from langchain_core.messages import AIMessage, messages_to_dict
    from langchain_core.tools import StructuredTool, ToolException

    class Scripted(FakeMessagesListChatModel):
        def bind_tools(self, tools, **options):
            return self

    replies = [
        AIMessage(
            "" if turn else ANSWER,
            tool_calls=[{"id": id, "name": name, "args": args} for id, name, args in turn],
        )
        for turn in TURNS
    ]
    made = [StructuredTool.from_function(f, handle_tool_error=True) for f in tools(ToolException)]
    agent = create_agent(Scripted(responses=replies), made)
    state = agent.invoke({"messages": [("user", PROMPT)]})
    save("langchain-to-dict.json", json.dumps(messages_to_dict(state["messages"])))
    save("langchain-dumps.json", dumps(state, pretty=True))
    save("langchain-dump.jsonl", "\n".join(each.model_dump_json() for each in state["messages"]))


def with_openai_agents():
    from agents import Agent, Model, ModelResponse, Runner, SQLiteSession, Usage, function_tool
    from openai.types import responses

    turns = iter(TURNS)

    class Scripted(Model):
        async def get_response(self, *arguments, **options):
            calls = [
                responses.ResponseFunctionToolCall(
                    type="function_call", call_id=id, name=name, arguments=json.dumps(args)
                )
                for id, name, args in next(turns)
            ]
            text = responses.ResponseOutputText(type="output_text", text=ANSWER, annotations=[])
            answer = responses.ResponseOutputMessage(
                type="message", id="m1", role="assistant", status="completed", content=[text]
            )
            return ModelResponse(calls or [answer], Usage(), None)

        def stream_response(self, *arguments, **options):
            raise NotImplementedError

    agent = Agent("desk", model=Scripted(), tools=[function_tool(f) for f in tools(ValueError)])
    session = SQLiteSession("chat")
    result = asyncio.run(Runner.run(agent, PROMPT, session=session))
    save("openai-agents.json", json.dumps(result.to_input_list(), indent=1))
    save(
        "openai-agents-session.jsonl", "\n".join(map(json.dumps, asyncio.run(session.get_items())))
    )


if __name__ == "__main__":
    with_pydantic_ai()
    with_langchain()
    with_openai_agents()
