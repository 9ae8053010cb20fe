"""Carrying out `CallModel` and `Summarize`. However the provider behaves, one input comes back."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, TypeAlias

from attrs import evolve

from rho_fsm import limits
from rho_fsm._driving.adapters import Adapters, resolved
from rho_fsm._text import describe, mend, plain
from rho_fsm.core import (
    Conversation,
    Failure,
    build_summary_request,
    effects,
    inputs,
    without_reasoning,
)
from rho_fsm.messages import (
    AssistantBlock,
    AssistantMessage,
    Message,
    Text,
    Thinking,
    ToolCall,
    Usage,
)
from rho_fsm.model import Delta, Provider, ProviderError, Reply, Request

# It may return something to wait for, when a reader has fallen behind.
OnDelta: TypeAlias = Callable[[Literal["text", "thinking"], str], Awaitable[object] | None]


async def call_model(
    adapters: Adapters,
    conversation: Conversation,
    effect: effects.CallModel | effects.Summarize,
    on_delta: OnDelta,
    session_id: str,
    cache: dict[Any, Any],
) -> inputs.ModelReplied | inputs.ModelFailed:
    patience = adapters.policy.stream_idle_timeout
    try:
        if isinstance(effect, effects.Summarize):
            request, on_delta = build_summary_request(conversation.entries, effect), _ignore
        else:
            request = await _request(adapters, conversation, effect, session_id, cache)
        provider = adapters.models.provider(effect.model.name)
        return inputs.ModelReplied(effect.id, await _read(provider, request, on_delta, patience))
    except ProviderError as error:
        failure = Failure(error.kind, mend(str(error)), error.retry_after, random.random())
        return inputs.ModelFailed(effect.id, failure, error.usage)
    except (Exception, SystemExit) as error:  # In the user's code: a retry would only repeat it.
        return inputs.ModelFailed(effect.id, Failure("fatal", describe(error)))


def _ignore(kind: str, text: str) -> None:
    return None


async def _request(
    adapters: Adapters,
    conversation: Conversation,
    effect: effects.CallModel,
    session_id: str,
    cache: dict[Any, Any],
) -> Request:
    messages = conversation.messages(effect.model, effect.prompt_hash)
    if adapters.transform_context:
        changed = await resolved(adapters.transform_context(list(messages)))
        messages = _resigned(messages, changed)
    return Request(
        effect.model.id,
        messages,
        adapters.system,
        tuple([tool.spec for tool in adapters.toolsets[effect.toolset].values()]),
        effect.effort,
        effect.max_output_tokens,
        effect.room,
        session_id,
        cache,
    )


def _resigned(original: Sequence[Message], changed: Sequence[Message]) -> tuple[Message, ...]:
    """Signed thinking is void once anything before it has been changed."""
    if not isinstance(changed, Sequence) or not all(isinstance(m, Message) for m in changed):
        raise TypeError("transform_context must return a list of messages")
    pairs = enumerate(zip(original, changed, strict=False))
    same = next((at for at, (old, new) in pairs if old != new), len(original))
    return (
        *changed[:same],
        *[
            without_reasoning(m, True) if isinstance(m, AssistantMessage) else m
            for m in changed[same:]
        ],
    )


async def _read(provider: Provider, request: Request, on_delta: OnDelta, patience: float) -> Reply:
    clock = asyncio.get_running_loop().time
    halves = _Halves()
    size = 0
    stream = provider.stream(request)
    try:
        async with asyncio.timeout(None) as timeout:
            watchdog = _Watchdog(timeout, patience)
            try:
                async for item in stream:
                    if not isinstance(item, Delta):
                        return _mended(item)
                    kind, text = item.kind, item.text
                    if not text:
                        continue
                    watchdog.heard_at = clock()
                    if (size := size + len(text)) > limits.REPLY_CHARS:
                        raise ProviderError(f"the reply passed {limits.REPLY_CHARS} characters")
                    if kind == "other":
                        continue
                    if halves or not text.isascii():
                        text = halves.join(kind, text)
                    if reader := on_delta(kind, text):
                        watchdog.heard_at = float("inf")  # The reader is slow, not the model.
                        await reader
                        watchdog.heard_at = clock()
            finally:
                watchdog.cancel()
    except TimeoutError:
        if not timeout.expired():
            raise
        raise ProviderError(
            f"the stream stalled: no output for {patience:g} s", "transient"
        ) from None
    finally:
        if close := getattr(stream, "aclose", None):
            await close()
    raise ProviderError("the stream ended without a reply", "transient")


class _Watchdog:
    """Expires a timeout after a silence. Noting the time of each delta is cheaper than a timer."""

    def __init__(self, timeout: asyncio.Timeout, patience: float) -> None:
        self._loop, self._timeout, self._patience = asyncio.get_running_loop(), timeout, patience
        self.heard_at = self._loop.time()
        self._look_later()

    def cancel(self) -> None:
        self._timer.cancel()

    def _look_later(self) -> None:
        since = min(self.heard_at, self._loop.time())
        self._timer = self._loop.call_at(since + self._patience, self._look, since)

    def _look(self, since: float) -> None:
        if self.heard_at > since:
            self._look_later()
        else:
            self._timeout.reschedule(self._loop.time())


class _Halves(dict[str, str]):
    """Holds back the first half of a surrogate pair until the next delta brings the second."""

    def join(self, kind: str, text: str) -> str:
        text = self.pop(kind, "") + text
        if "\ud800" <= text[-1] <= "\udbff":
            text, self[kind] = text[:-1], text[-1]
        return mend(text)


def _mended(reply: Reply) -> Reply:
    if not isinstance(reply, Reply):
        raise TypeError(f"a provider yields Delta and Reply, not {type(reply).__name__}")
    if not isinstance(reply.usage, Usage):
        raise TypeError(f"a reply's usage is a Usage, not {type(reply.usage).__name__}")
    if sum([isinstance(block, ToolCall) for block in reply.content]) > limits.TOOL_CALLS:
        raise ProviderError(f"the reply has more than {limits.TOOL_CALLS} tool calls")
    return evolve(reply, content=tuple([_mended_block(block) for block in reply.content]))


def _mended_block(block: AssistantBlock) -> AssistantBlock:
    signature = block.signature and mend(block.signature)
    if isinstance(block, Text):
        return Text(mend(block.text), signature)
    if isinstance(block, Thinking):
        return Thinking(mend(block.thinking), signature, block.redacted)
    arguments, malformed = plain(block.arguments), block.malformed and mend(block.malformed)
    if not isinstance(arguments, dict):
        arguments, malformed = {}, "they are not a JSON object"
    return ToolCall(mend(block.id), mend(block.name), arguments, signature, malformed)
