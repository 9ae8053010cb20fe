"""OpenTelemetry spans and metrics for an agent, by the GenAI semantic conventions."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rho_fsm import core, events
from rho_fsm.core import ModelInfo, State, Step, effects, inputs
from rho_fsm.errors import MissingExtraError
from rho_fsm.messages import (
    AssistantMessage,
    File,
    HostedCall,
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
    Usage,
)
from rho_fsm.runtime import Agent, Instrument, SessionView

try:
    from opentelemetry import metrics, trace
except ImportError:
    raise MissingExtraError("otel") from None

__all__ = ["instrument"]

_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "moonshot": "moonshot_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
# The buckets that the conventions advise. The SDK's defaults suit neither seconds nor tokens.
_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]


def instrument(
    agent: Agent[Any],
    tracer_provider: trace.TracerProvider | None = None,
    *,
    capture_content: bool = False,
    meter_provider: metrics.MeterProvider | None = None,
) -> Callable[[], None]:
    """Trace the agent's runs and tools, and trace and measure its model calls.

    Messages, arguments, results and errors' texts are left out unless `capture_content` is true.
    Returns a function that removes the instrumentation.
    """
    tracer = trace.get_tracer("rho_fsm", tracer_provider=tracer_provider)
    meter = metrics.get_meter("rho_fsm", meter_provider=meter_provider)
    spans = _Spans(tracer, _Metrics(meter), capture_content)
    remove = agent.instrument(spans)

    def detach() -> None:
        remove()
        spans.end_all()

    return detach


class _Chat(NamedTuple):
    span: trace.Span
    model: ModelInfo
    began: float  # A reading of `time.perf_counter`.


class _Metrics:
    def __init__(self, meter: metrics.Meter) -> None:
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Number of input and output tokens used.",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )
        self._duration = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "GenAI operation duration.",
            explicit_bucket_boundaries_advisory=_SECOND_BUCKETS,
        )

    def record(self, chat: _Chat, answer: inputs.Input) -> None:
        """Record a model call. Ids are left out, since each value would start a new time series."""
        about = {"gen_ai.operation.name": "chat", **_about_model(chat.model)}
        usage, failure = Usage(), {}
        if isinstance(answer, inputs.ModelReplied):
            usage = answer.reply.usage
            about |= _known({"gen_ai.response.model": answer.reply.model})
        elif isinstance(answer, inputs.ModelFailed):
            usage, failure = answer.usage, {"error.type": answer.failure.kind}
        context = trace.set_span_in_context(chat.span)  # This links exemplars to the span.
        self._duration.record(time.perf_counter() - chat.began, about | failure, context)
        if usage.total:  # Record nothing, and not 0, if the server gave no counts.
            for kind, count in (("input", _input_tokens(usage)), ("output", usage.output)):
                self._tokens.record(count, about | {"gen_ai.token.type": kind}, context)


class _Spans(Instrument):
    """The open spans of one agent.

    There is one for the run, from `agent_start` to `agent_end`, and one for each model call and
    tool in progress. The end of the run ends them all.
    """

    def __init__(self, tracer: trace.Tracer, measures: _Metrics, capture_content: bool) -> None:
        self._tracer, self._metrics, self._capture = tracer, measures, capture_content
        self._run: trace.Span | None = None
        self._chats: dict[int, _Chat] = {}
        self._tools: dict[str, trace.Span] = {}

    def for_child(self) -> Instrument:
        return _Spans(self._tracer, self._metrics, self._capture)

    @contextlib.contextmanager
    def around(self, session: SessionView, effect: effects.Effect) -> Iterator[None]:
        """Make the effect's span current, so that what a tool or a transport traces nests in it."""
        span = self._run
        if isinstance(effect, effects.CallModel | effects.Summarize):
            span = self._start_chat(session, effect)
        elif isinstance(effect, effects.RunTool):
            span = self._tools.get(effect.call.id)
        with trace.use_span(span or trace.get_current_span(), False, False, False):
            yield

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        if isinstance(input, inputs.Progress):
            return
        answer = input.input if isinstance(input, inputs.StoreFailed) else input
        for effect_id in self._chats.keys() - core.awaited(step.state):
            self._end_chat(self._chats.pop(effect_id), answer)
        for event in step.events:
            self._on_event(session, event, step.state)

    def end_all(self) -> None:
        chats = [chat.span for chat in self._chats.values()]
        for span in filter(None, [*chats, *self._tools.values(), self._run]):
            span.end()
        self._run, self._chats, self._tools = None, {}, {}

    def _on_event(self, session: SessionView, event: events.Event, state: State) -> None:
        match event:
            case events.AgentStart():
                self._run = self._start("invoke_agent", "", _about(session, state.setup.model))
            case events.ToolExecutionStart(call_id, name, arguments):
                if not (self._capture or state.setup.toolset.find(name)):
                    name = "unknown"  # The model wrote this name, so it may hold anything.
                about = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
                about["gen_ai.tool.type"] = "function"
                self._tools[call_id] = self._start("execute_tool", name, about)
                self._content(self._tools[call_id], "gen_ai.tool.call.arguments", lambda: arguments)
            case events.ToolExecutionEnd(call_id, _, text, is_error) if call_id in self._tools:
                span = self._tools.pop(call_id)
                self._content(span, "gen_ai.tool.call.result", lambda: text)
                if event.outcome and event.cause:
                    span.set_attributes(
                        {"rho_fsm.outcome": event.outcome, "rho_fsm.cause": event.cause}
                    )
                if is_error:
                    self._fail(span, "tool_error", text)
                span.end()
            case events.Retry(attempt, most, delay_ms, error) if self._run:
                details = {"attempt": attempt, "max": most, "delay_ms": delay_ms}
                self._run.add_event("retry", details | self._if_captured(error=error))
            case events.TurnEnd(error=str(error)) if self._run:
                self._run.add_event("error", self._if_captured(message=error))
            case events.AgentEnd(reason) if self._run:
                self._run.set_attributes({"rho_fsm.end_reason": reason, **_counts(state.run.usage)})
                if reason == "error":
                    self._fail(self._run, "run_error", None)
                self.end_all()

    def _start(self, operation: str, subject: str, attributes: dict[str, Any]) -> trace.Span:
        return self._tracer.start_span(
            f"{operation} {subject}".strip(),
            trace.set_span_in_context(self._run) if self._run else None,
            trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            {"gen_ai.operation.name": operation, **attributes},
        )

    def _start_chat(
        self, session: SessionView, effect: effects.CallModel | effects.Summarize
    ) -> trace.Span:
        about = _about(session, effect.model) | {"gen_ai.request.stream": True}
        if url := session.url_for(effect.model):
            server = urlsplit(url)
            port = server.port or (443 if server.scheme == "https" else 80)
            about |= {"server.address": server.hostname, "server.port": port}
        if isinstance(effect, effects.CallModel) and effect.effort:
            about["gen_ai.request.reasoning.level"] = effect.effort
        if effect.max_output_tokens:
            about["gen_ai.request.max_tokens"] = effect.max_output_tokens
        span = self._start("chat", effect.model.id, about)
        self._chats[effect.id] = _Chat(span, effect.model, time.perf_counter())
        if isinstance(effect, effects.Summarize):
            span.set_attribute("rho_fsm.compaction", True)
            return span
        if self._capture:
            request = session.request_for(effect)
            self._content(
                span, "gen_ai.input.messages", lambda: list(map(_message, request.messages))
            )
            if system := request.system:
                self._content(span, "gen_ai.system_instructions", lambda: _parts([Text(system)]))
        return span

    def _end_chat(self, chat: _Chat, answer: inputs.Input) -> None:
        self._metrics.record(chat, answer)
        span, model = chat.span, chat.model
        charge = model.price.charge if model.price else lambda usage: usage
        if isinstance(answer, inputs.ModelReplied):
            reply = AssistantMessage(answer.reply.content)
            why = "length" if answer.reply.truncated else "tool_call" if reply.calls else "stop"
            span.set_attributes(_counts(charge(answer.reply.usage), answer.reply.fees))
            if (waited := answer.reply.first_delta_after) is not None:
                span.set_attribute("gen_ai.response.time_to_first_chunk", waited)
            span.set_attribute("gen_ai.response.finish_reasons", [why])
            span.set_attributes(_known({"gen_ai.response.model": answer.reply.model}))
            span.set_attributes(_known({"gen_ai.response.id": answer.reply.response_id}))
            output = [_message(reply) | {"finish_reason": why}]
            self._content(span, "gen_ai.output.messages", lambda: output)
        elif isinstance(answer, inputs.ModelFailed):
            span.set_attributes(_counts(charge(answer.usage), answer.fees))
            failure = answer.failure
            span.set_attributes(_known({"http.response.status_code": failure.status}))
            span.set_attributes(_known({"rho_fsm.request_id": failure.request_id}))
            self._fail(span, failure.kind, failure.message)
        else:
            span.set_attribute("gen_ai.response.finish_reasons", ["aborted"])
        span.end()

    def _fail(self, span: trace.Span, kind: str, text: str | None) -> None:
        """An error's text counts as content, since it may quote the conversation."""
        span.set_attribute("error.type", kind)
        span.set_status(trace.StatusCode.ERROR, text if self._capture else None)

    def _if_captured(self, **attributes: str) -> dict[str, Any]:
        return attributes if self._capture else {}

    def _content(self, span: trace.Span, name: str, make: Callable[[], object]) -> None:
        if self._capture:
            value = make()
            span.set_attribute(name, value if isinstance(value, str) else json.dumps(value))


def _about(session: SessionView, model: ModelInfo) -> dict[str, Any]:
    return {**_about_model(model), "gen_ai.conversation.id": session.session_id}


def _about_model(model: ModelInfo) -> dict[str, str]:
    return {
        "gen_ai.provider.name": _PROVIDER_NAMES.get(model.provider, model.provider),
        "gen_ai.request.model": model.id,
    }


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value}


def _input_tokens(usage: Usage) -> int:
    return usage.total - usage.output  # The conventions count the cache's tokens too.


def _counts(usage: Usage, fees: float = 0.0) -> dict[str, Any]:
    if not (usage.total or usage.cost or fees):  # No counts, which does not mean zero.
        return {}
    counts = {
        "gen_ai.usage.input_tokens": _input_tokens(usage),
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        # The conventions have renamed this count, and back ends read one name or the other.
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
    }
    return counts if usage.cost is None else {**counts, "rho_fsm.cost_usd": usage.cost + fees}


def _message(message: Message) -> dict[str, Any]:
    if message.role == "toolResult":
        part = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        attached = [block for block in message.content if not isinstance(block, Text)]
        return {"role": "tool", "parts": [part, *_parts(attached)]}
    return {"role": message.role, "parts": _parts(message.content)}


def _parts(blocks: Sequence[object]) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for block in blocks:
        if isinstance(block, Text):
            parts.append({"type": "text", "content": block.text})
        elif isinstance(block, Thinking):
            parts.append({"type": "reasoning", "content": block.thinking})
        elif isinstance(block, ToolCall):
            call = {"id": block.id, "name": block.name, "arguments": block.arguments}
            parts.append({"type": "tool_call", **call})
        elif isinstance(block, HostedCall):
            made = {"type": block.name, "arguments": block.arguments}
            call = {"id": block.id, "name": block.name, "server_tool_call": made}
            parts.append({"type": "server_tool_call", **call})
        elif isinstance(block, Image | File):
            kind = "image" if isinstance(block, Image) else "document"
            blob = {"modality": kind, "mime_type": block.mime_type}
            # The bytes are left out: each later span would repeat them, past any exporter's limit.
            parts.append({"type": "blob", **blob, "content": ""})
    return parts
