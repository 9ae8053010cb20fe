"""OpenTelemetry spans for an agent, by the GenAI semantic conventions."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rho_fsm import core, events
from rho_fsm.core import ModelInfo, State, Step, effects, inputs
from rho_fsm.errors import MissingExtraError
from rho_fsm.messages import AssistantMessage, Message, Text, Thinking, ToolCall, Usage
from rho_fsm.runtime import Agent, Instrument, SessionView

try:
    from opentelemetry import trace
except ImportError:
    raise MissingExtraError("otel") from None

__all__ = ["instrument"]

_PROVIDER_NAMES = {"gemini": "gcp.gemini", "mistral": "mistral_ai"}


def instrument(
    agent: Agent[Any],
    tracer_provider: trace.TracerProvider | None = None,
    *,
    capture_content: bool = False,
) -> Callable[[], None]:
    """Trace the agent's runs, model calls and tools. Returns the way to stop.

    Messages, arguments and results are left out unless `capture_content` is true.
    """
    tracer = trace.get_tracer("rho_fsm", tracer_provider=tracer_provider)

    spans = _Spans(tracer, capture_content)
    remove = agent.instrument(spans)

    def detach() -> None:
        remove()
        spans.end_all()

    return detach


class _Spans(Instrument):
    """The open spans of one agent: its run's, and those of the model calls and tools under way."""

    def __init__(self, tracer: trace.Tracer, capture_content: bool) -> None:
        self._tracer, self._capture = tracer, capture_content
        self._run: trace.Span | None = None
        self._chats: dict[int, tuple[trace.Span, ModelInfo]] = {}
        self._tools: dict[str, trace.Span] = {}

    def for_child(self) -> Instrument:
        return _Spans(self._tracer, self._capture)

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
            self._end_chat(*self._chats.pop(effect_id), answer)
        for event in step.events:
            self._hear(session, event, step.state)

    def end_all(self) -> None:
        chats = [span for span, _ in self._chats.values()]
        for span in filter(None, [*chats, *self._tools.values(), self._run]):
            span.end()
        self._run, self._chats, self._tools = None, {}, {}

    def _hear(self, session: SessionView, event: events.Event, state: State) -> None:
        match event:
            case events.AgentStart():
                self._run = self._start("invoke_agent", "", _about(session, state.setup.model))
            case events.ToolExecutionStart(call_id, name, arguments):
                about = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
                about["gen_ai.tool.type"] = "function"
                self._tools[call_id] = self._start("execute_tool", name, about)
                self._content(self._tools[call_id], "gen_ai.tool.call.arguments", lambda: arguments)
            case events.ToolExecutionEnd(call_id, _, text, is_error) if call_id in self._tools:
                span = self._tools.pop(call_id)
                self._content(span, "gen_ai.tool.call.result", lambda: text)
                if is_error:  # The text may quote the conversation.
                    _fail(span, "tool_error", text if self._capture else None)
                span.end()
            case events.Retry(attempt, most, delay_ms, error) if self._run:
                details = {"attempt": attempt, "max": most, "delay_ms": delay_ms, "error": error}
                self._run.add_event("retry", details)  # type: ignore[arg-type]
            case events.TurnEnd(error=str(error)) if self._run:
                self._run.add_event("error", {"message": error})
            case events.AgentEnd(reason) if self._run:
                self._run.set_attributes({"rho_fsm.end_reason": reason, **_counts(state.run.usage)})
                if reason == "error":
                    _fail(self._run, "run_error", None)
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
        about = _about(session, effect.model)
        if effect.max_output_tokens:
            about["gen_ai.request.max_tokens"] = effect.max_output_tokens
        span = self._start("chat", effect.model.id, about)
        self._chats[effect.id] = (span, effect.model)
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

    def _end_chat(self, span: trace.Span, model: ModelInfo, answer: inputs.Input) -> None:
        charge = model.price.charge if model.price else lambda usage: usage
        if isinstance(answer, inputs.ModelReplied):
            reply = AssistantMessage(answer.reply.content)
            why = "length" if answer.reply.truncated else "tool_call" if reply.calls else "stop"
            span.set_attributes(_counts(charge(answer.reply.usage)))
            span.set_attribute("gen_ai.response.finish_reasons", [why])
            output = [_message(reply) | {"finish_reason": why}]
            self._content(span, "gen_ai.output.messages", lambda: output)
        elif isinstance(answer, inputs.ModelFailed):
            span.set_attributes(_counts(charge(answer.usage)))
            _fail(span, answer.failure.kind, answer.failure.message)
        else:
            span.set_attribute("gen_ai.response.finish_reasons", ["aborted"])
        span.end()

    def _content(self, span: trace.Span, name: str, make: Callable[[], object]) -> None:
        if self._capture:
            value = make()
            span.set_attribute(name, value if isinstance(value, str) else json.dumps(value))


def _about(session: SessionView, model: ModelInfo) -> dict[str, Any]:
    return {
        "gen_ai.provider.name": _PROVIDER_NAMES.get(model.provider, model.provider),
        "gen_ai.request.model": model.id,
        "gen_ai.conversation.id": session.session_id,
    }


def _fail(span: trace.Span, kind: str, description: str | None) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR, description)


def _counts(usage: Usage) -> dict[str, Any]:
    counts = {
        "gen_ai.usage.input_tokens": usage.total - usage.output,  # With the cache's, here.
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
    }
    return counts if usage.cost is None else {**counts, "rho_fsm.cost_usd": usage.cost}


def _message(message: Message) -> dict[str, Any]:
    if message.role == "toolResult":
        part = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        return {"role": "tool", "parts": [part]}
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
    return parts
