import asyncio
import contextlib
import json

import pytest

from rho_fsm import Agent, Policy, Price, RunError
from rho_fsm.errors import ToolError
from rho_fsm.messages import Text, Usage
from rho_fsm.model import ProviderError, Reply
from rho_fsm.testing import ScriptedProvider, call
from tests.support.server import Call, Fail, Say, Server

sdk = pytest.importorskip("opentelemetry.sdk.trace")

from opentelemetry.sdk.metrics import MeterProvider  # noqa: E402
from opentelemetry.sdk.metrics.export import InMemoryMetricReader  # noqa: E402
from opentelemetry.sdk.trace.export import SimpleSpanProcessor  # noqa: E402
from opentelemetry.sdk.trace.export.in_memory_span_exporter import (  # noqa: E402
    InMemorySpanExporter,
)
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes  # noqa: E402
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics  # noqa: E402

from rho_fsm.integrations.otel import instrument  # noqa: E402


@pytest.fixture
def tracing(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
    provider, exporter = sdk.TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    provider.spans = exporter.get_finished_spans
    return provider


@pytest.fixture
def measuring(tracing):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)

    def collected(name):
        (resource,) = reader.get_metrics_data().resource_metrics
        return next((m for m in resource.scope_metrics[0].metrics if m.name == name), None)

    provider.tokens = lambda: collected(gen_ai_metrics.GEN_AI_CLIENT_TOKEN_USAGE)
    provider.duration = lambda: collected(gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION)
    return provider


def totals(metric, attribute):
    points = metric.data.data_points
    return {point.attributes.get(attribute): (point.count, point.sum) for point in points}


def test_a_chat_span_has_the_server_the_stream_the_effort_and_the_attachments(tracing):
    with Server(Say(calls=[Call("look")]), "A cat.") as server:
        provider = server.provider("chat")
        provider.name = "moonshot"
        agent = Agent("m", provider=provider, effort="low")
        instrument(agent, tracing, capture_content=True)
        agent.run_sync("What is it?", images=[b"\x89PNG...."])
    about = next(span.attributes for span in tracing.spans() if span.name == "chat m")
    assert (about["server.address"], about["server.port"]) == ("127.0.0.1", server.port)
    assert about["gen_ai.provider.name"] == "moonshot_ai" and about["gen_ai.request.stream"] is True
    assert about["gen_ai.request.reasoning.level"] == "low"
    assert about["gen_ai.response.time_to_first_chunk"] > 0  # Though the reply has no text.
    attached = json.loads(about["gen_ai.input.messages"])[0]["parts"][1]
    assert (attached["type"], attached["mime_type"]) == ("blob", "image/png")


class Dated:
    """It resolves an alias to a model with a date, as vendors do."""

    def __init__(self, name="openai"):
        self.name = name

    async def stream(self, request):
        await asyncio.sleep(0.03)
        usage = Usage(10, 2, cache_read=5, cache_write=7)
        yield Reply([Text("Hi.")], usage, model="m-2026-01-01", response_id="resp_1")


def run_dated(tracing, measuring, name="openai"):
    agent = Agent("m", provider=Dated(name))
    instrument(agent, tracing, meter_provider=measuring)
    agent.run_sync("hi")
    return tracing.spans()[0].attributes


def lineage(tracing):
    names = {span.context.span_id: span.name for span in tracing.spans()}
    return [(span.name, span.parent and names[span.parent.span_id]) for span in tracing.spans()]


def busy_agent(tracing):
    def lookup(word: str) -> str:
        with tracing.get_tracer("app").start_as_current_span("query"):
            raise ToolError("secret failure")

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
    assert (tool.attributes["rho_fsm.outcome"], tool.attributes["rho_fsm.cause"]) == (
        "no_effect",
        "failed",
    )
    assert (run.attributes["rho_fsm.cost_usd"], run.events[0].name) == (40, "retry")


@pytest.mark.parametrize("capture", [False, True])
def test_content_is_left_out_unless_asked_for(tracing, capture):
    agent = busy_agent(tracing)
    instrument(agent, tracing, capture_content=capture)
    agent.run_sync("secret prompt")
    text = json.dumps([span.to_json() for span in tracing.spans() if span.name != "query"])
    for secret in ("prompt", "system", "argument", "failure", "answer"):
        assert (f"secret {secret}" in text) is capture


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize(
    "script",
    [
        [ProviderError("a secret", "transient"), "ok"],
        [ProviderError("a secret")],
        [ValueError("a secret")],
        [call("a secret"), "ok"],
    ],
    ids=["retried", "fatal", "raised", "invented tool"],
)
def test_an_errors_text_and_an_invented_name_are_content(tracing, script, capture):
    agent = Agent("m", provider=ScriptedProvider(script), policy=Policy(retry_base=0))
    instrument(agent, tracing, capture_content=capture)
    with contextlib.suppress(RunError):
        agent.run_sync("hi")
    assert any("secret" in span.to_json() for span in tracing.spans()) is capture


def test_a_failed_call_has_its_kind_status_and_request_id_and_no_usage_is_not_zero(tracing):
    refusal = Fail(503, "a secret", headers={"x-request-id": "req_7"})
    with Server(refusal, Say("ok", usage=None)) as server:
        settings = {"policy": Policy(retry_base=0), "prices": {"m": Price(1, 1)}}
        agent = Agent("m", provider=server.provider("chat"), **settings)
        instrument(agent, tracing)
        agent.run_sync("hi")
    failed, uncounted, _ = (span.attributes for span in tracing.spans())
    names = ("error.type", "http.response.status_code", "rho_fsm.request_id")
    assert [failed[name] for name in names] == ["transient", 503, "req_7"]
    assert not {"gen_ai.usage.input_tokens", "rho_fsm.cost_usd"} & {*uncounted}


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


def test_a_chat_span_names_the_response_and_counts_cache_writes(tracing, measuring):
    chat = run_dated(tracing, measuring)
    assert chat[gen_ai_attributes.GEN_AI_RESPONSE_MODEL] == "m-2026-01-01"
    assert chat[gen_ai_attributes.GEN_AI_RESPONSE_ID] == "resp_1"
    assert chat[gen_ai_attributes.GEN_AI_USAGE_CACHE_CREATION_INPUT_TOKENS] == 7
    assert chat["gen_ai.usage.cache_write.input_tokens"] == 7


def test_a_response_that_says_nothing_of_itself_gets_no_empty_values(tracing, measuring):
    agent = Agent("m", provider=ScriptedProvider([["Hi.", Usage()]]))
    instrument(agent, tracing, meter_provider=measuring)
    agent.run_sync("hi")
    assert not {"gen_ai.response.model", "gen_ai.response.id"} & set(tracing.spans()[0].attributes)
    assert list(totals(measuring.duration(), "gen_ai.response.model")) == [None]
    assert measuring.tokens() is None


def test_a_model_call_is_measured_as_the_conventions_say(tracing, measuring):
    run_dated(tracing, measuring)
    tokens, duration = measuring.tokens(), measuring.duration()
    assert totals(tokens, gen_ai_attributes.GEN_AI_TOKEN_TYPE) == {
        "input": (1, 22),
        "output": (1, 2),
    }
    (point,) = duration.data.data_points
    assert point.attributes == {
        gen_ai_attributes.GEN_AI_OPERATION_NAME: "chat",
        gen_ai_attributes.GEN_AI_PROVIDER_NAME: "openai",
        gen_ai_attributes.GEN_AI_REQUEST_MODEL: "m",
        gen_ai_attributes.GEN_AI_RESPONSE_MODEL: "m-2026-01-01",
    }
    chat = tracing.spans()[0]
    assert 0.01 < point.sum < (chat.end_time - chat.start_time) / 1e9 + 1
    assert (point.explicit_bounds[0], point.explicit_bounds[-1]) == (0.01, 81.92)
    assert tokens.data.data_points[0].explicit_bounds[-1] == 67108864

    class Described:
        def create_histogram(self, name, description, unit):
            return name, description, unit

    for ours, create in [
        (tokens, gen_ai_metrics.create_gen_ai_client_token_usage),
        (duration, gen_ai_metrics.create_gen_ai_client_operation_duration),
    ]:
        assert (ours.name, ours.description, ours.unit) == create(Described())


def test_each_attempt_is_measured_and_a_failed_ones_tokens_count(tracing, measuring):
    script = [ProviderError("cut off", "transient", usage=Usage(9, 1)), ["Hi.", Usage(9, 4)]]
    agent = Agent("m", provider=ScriptedProvider(script), policy=Policy(retry_base=0))
    instrument(agent, tracing, meter_provider=measuring)
    agent.run_sync("hi")
    by_error = totals(measuring.duration(), "error.type")
    assert {kind: count for kind, (count, _) in by_error.items()} == {"transient": 1, None: 1}
    assert totals(measuring.tokens(), "gen_ai.token.type") == {"input": (2, 18), "output": (2, 5)}


def test_a_sub_agents_tokens_are_counted_once(tracing, measuring):
    child = Agent("m", provider=ScriptedProvider([["found", Usage(100, 10)]]))
    script = ScriptedProvider([[call("ask", task="look"), Usage(1, 1)], ["done", Usage(2, 1)]])
    parent = Agent("m", provider=script, tools=[child.as_tool("ask", "Ask.")])
    for agent in (parent, child):
        instrument(agent, tracing, meter_provider=measuring)
    parent.run_sync("hi")
    assert totals(measuring.tokens(), "gen_ai.token.type") == {"input": (3, 103), "output": (3, 12)}


@pytest.mark.parametrize(
    "prefix", ["anthropic", "azure", "bedrock", "deepseek", "gemini", "mistral", "vertex", "xai"]
)
def test_a_vendor_has_the_name_that_the_conventions_give_it(tracing, measuring, prefix):
    known = {each.value for each in gen_ai_attributes.GenAiProviderNameValues}
    assert run_dated(tracing, measuring, prefix)["gen_ai.provider.name"] in known
