import json

import pytest

from rho_fsm import Agent, Policy, Price, RunError
from rho_fsm.messages import Usage
from rho_fsm.model import ProviderError
from rho_fsm.testing import ScriptedProvider, call

sdk = pytest.importorskip("opentelemetry.sdk.trace")

from opentelemetry.sdk.trace.export import SimpleSpanProcessor  # noqa: E402
from opentelemetry.sdk.trace.export.in_memory_span_exporter import (  # noqa: E402
    InMemorySpanExporter,
)

from rho_fsm.integrations.otel import instrument  # noqa: E402


@pytest.fixture
def tracing(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
    provider, exporter = sdk.TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    provider.spans = exporter.get_finished_spans
    return provider


def lineage(tracing):
    names = {span.context.span_id: span.name for span in tracing.spans()}
    return [(span.name, span.parent and names[span.parent.span_id]) for span in tracing.spans()]


def busy_agent(tracing):
    def lookup(word: str) -> str:
        with tracing.get_tracer("app").start_as_current_span("query"):
            raise KeyError("secret failure")

    script = [
        ProviderError("overloaded", "transient"),
        [call("lookup", word="secret argument"), Usage(10, 2, cache_read=5)],
        ["secret answer", Usage(20, 3)],
    ]
    return Agent(
        "m",
        provider=ScriptedProvider(script),
        tools=[lookup],
        system="secret system",
        policy=Policy(retry_base=0),
        prices={"m": Price(1e6, 1e6)},
    )


def test_spans_nest_under_the_callers_and_carry_usage_retries_and_errors(tracing):
    agent = busy_agent(tracing)
    instrument(agent, tracing)
    with tracing.get_tracer("app").start_as_current_span("request"):
        agent.run_sync("secret prompt")
    assert lineage(tracing) == [
        ("chat m", "invoke_agent"),
        ("chat m", "invoke_agent"),
        ("query", "execute_tool lookup"),
        ("execute_tool lookup", "invoke_agent"),
        ("chat m", "invoke_agent"),
        ("invoke_agent", "request"),
        ("request", None),
    ]
    failed, asked, _, tool, _, run, _ = tracing.spans()
    assert (failed.attributes["error.type"], failed.status.is_ok) == ("transient", False)
    assert asked.attributes["gen_ai.usage.input_tokens"] == 15
    assert asked.attributes["gen_ai.response.finish_reasons"] == ("tool_call",)
    assert tool.attributes["error.type"] == "tool_error"
    assert (run.attributes["rho_fsm.cost_usd"], run.events[0].name) == (40, "retry")


@pytest.mark.parametrize("capture", [False, True])
def test_content_is_left_out_unless_asked_for(tracing, capture):
    agent = busy_agent(tracing)
    instrument(agent, tracing, capture_content=capture)
    agent.run_sync("secret prompt")
    text = json.dumps([span.to_json() for span in tracing.spans() if span.name != "query"])
    for secret in ("prompt", "system", "argument", "failure", "answer"):
        assert (f"secret {secret}" in text) is capture


def test_a_stop_and_a_failure_end_every_span(tracing):
    agent = Agent("m", provider=ScriptedProvider(["a b c", ProviderError("bad")]))
    instrument(agent, tracing)
    unsubscribe = agent.subscribe(lambda _, event: event.type == "message_update" and agent.stop())
    agent.run_sync("hi")
    unsubscribe()
    with pytest.raises(RunError):
        agent.run_sync("hi")
    aborted, stopped, _, failed = tracing.spans()
    assert aborted.attributes["gen_ai.response.finish_reasons"] == ("aborted",)
    assert (stopped.status.is_ok, failed.status.is_ok) == (True, False)


def test_an_instrumented_sub_agent_nests_in_its_tool_call(tracing):
    child = Agent("small", provider=ScriptedProvider(["found"]))
    script = ScriptedProvider([call("ask", task="look"), "done"])
    parent = Agent("big", provider=script, tools=[child.as_tool("ask", "Ask.")])
    instrument(parent, tracing)
    instrument(child, tracing)
    parent.run_sync("hi")
    assert lineage(tracing)[1:3] == [
        ("chat small", "invoke_agent"),
        ("invoke_agent", "execute_tool ask"),
    ]


def test_tracing_can_be_turned_off_again(tracing):
    agent = Agent("m", provider=ScriptedProvider(["hi"]))
    instrument(agent, tracing)()
    agent.run_sync("hi")
    assert tracing.spans() == ()
