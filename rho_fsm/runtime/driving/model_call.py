"""Carrying out `CallModel` and `Summarize`. A reply and a failure each become one core input."""

import asyncio
import random
import re
from collections.abc import Awaitable
from typing import Any, Literal, Protocol

import msgspec
from attrs import evolve

from rho_fsm import limits
from rho_fsm.base.text import describe, mend, plain
from rho_fsm.core import Conversation, Failure, effects, inputs
from rho_fsm.errors import FormatError
from rho_fsm.messages import AssistantMessage, Text, ToolCall
from rho_fsm.model import Delta, Provider, ProviderError, Reply, Request
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.model_request import reply_request, summary_request, to_summarize
from rho_fsm.runtime.driving.outside_values import valid_failure, valid_reply
from rho_fsm.runtime.driving.result import OutputType

_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)


class Listener(Protocol):
    """Receives a model call's progress."""

    wants_arguments: bool

    def delta(self, kind: Literal["text", "thinking"], text: str) -> Awaitable[object] | None:
        """Receive a delta. If a reader is behind, this may return an awaitable to wait on."""

    def arguments(self, index: int, name: str, text: str) -> Awaitable[object] | None: ...

    def failed(self, error: BaseException) -> None:
        """The call ends with this exception, from the provider or from a hook."""


async def call_model(
    adapters: Adapters,
    conversation: Conversation,
    effect: effects.CallModel | effects.Summarize,
    listener: Listener,
    session_id: str,
    cache: dict[Any, Any],
) -> inputs.ModelReplied | inputs.ModelFailed:
    patience, log = adapters.policy.stream_idle_timeout, conversation.entries
    try:
        if isinstance(effect, effects.CallModel):
            request = await reply_request(adapters, conversation, effect, session_id, cache)
        elif adapters.summarize:
            older = await to_summarize(log, effect)
            context = adapters.context(session_id, log)
            return _as_summary(effect, await adapters.summarize(older, context=context))
        else:
            request = await summary_request(log, effect)
        provider = adapters.models.provider(effect.model.name)
        hearer = listener if isinstance(effect, effects.CallModel) else None
        reply = await _read(provider, request, hearer, patience)
        if adapters.output and request.result_tool and not adapters.output.takes_prose:
            reply = _with_json_as_result(reply, adapters.output)
        return inputs.ModelReplied(effect.id, reply)
    except ProviderError as error:
        listener.failed(error)
        return valid_failure(effect.id, error, random.random())
    except (Exception, SystemExit) as error:
        # The error came from the user's code, so a retry would only repeat it.
        listener.failed(error)
        return inputs.ModelFailed(effect.id, Failure("fatal", describe(error)))


def _with_json_as_result(reply: Reply, output: OutputType) -> Reply:
    """If the answer is JSON, add the call that was meant, so that it is judged like any other."""
    message = AssistantMessage(reply.content)
    if message.calls or reply.truncated or reply.unfinished:
        return reply
    fenced = _FENCED.fullmatch(text := message.answer.strip())
    try:
        value = plain(msgspec.json.decode(fenced[1] if fenced else text))
    except (msgspec.DecodeError, FormatError, RecursionError):
        return reply
    if output.boxed and not (isinstance(value, dict) and [*value] == ["value"]):
        value = {"value": value}
    if not isinstance(value, dict):
        return reply
    return evolve(reply, content=(*reply.content, ToolCall("", output.tool.name, value)))


def _as_summary(effect: effects.Summarize, text: object) -> inputs.ModelReplied:
    if not isinstance(text, str):
        raise TypeError(f"summarize must return a text, not {type(text).__name__}")
    return inputs.ModelReplied(effect.id, valid_reply(Reply((Text(text),))))


async def _read(
    provider: Provider, request: Request, listener: Listener | None, patience: float
) -> Reply:
    clock = asyncio.get_running_loop().time
    halves = _SurrogateJoiner()
    size, began, waited = 0, clock(), None
    stream = provider.stream(request)
    try:
        async with asyncio.timeout(None) as timeout:
            watchdog = _Watchdog(timeout, patience)
            try:
                async for item in stream:
                    if not isinstance(item, Delta):
                        return evolve(valid_reply(item), first_delta_after=waited)
                    kind, text = item.kind, item.text
                    if not text:
                        continue
                    watchdog.heard_at = clock()
                    if waited is None:
                        waited = watchdog.heard_at - began
                    if (size := size + len(text)) > limits.REPLY_CHARS:
                        raise ProviderError(f"the reply passed {limits.REPLY_CHARS} characters")
                    if listener is None:
                        continue
                    if kind == "text" or kind == "thinking":
                        if halves or not text.isascii() or type(text) is not str:
                            text = halves.join(kind, text)
                        reader = listener.delta(kind, text)
                    elif listener.wants_arguments and type(item.call) is int:
                        text = halves.join(f"call {item.call}", text)
                        reader = listener.arguments(item.call, mend(str(item.name)), text)
                    else:
                        continue
                    if reader:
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
    """Expires a timeout when the stream has been silent for too long.

    Recording the time of each delta is cheaper than resetting a timer for each.
    """

    def __init__(self, timeout: asyncio.Timeout, patience: float) -> None:
        self._loop, self._timeout, self._patience = asyncio.get_running_loop(), timeout, patience
        self.heard_at = self._loop.time()
        self._schedule_check()

    def cancel(self) -> None:
        self._timer.cancel()

    def _schedule_check(self) -> None:
        since = min(self.heard_at, self._loop.time())
        self._timer = self._loop.call_at(since + self._patience, self._check_for_stall, since)

    def _check_for_stall(self, since: float) -> None:
        if self.heard_at > since:
            self._schedule_check()
        else:
            self._timeout.reschedule(self._loop.time())


class _SurrogateJoiner(dict[str, str]):
    """Holds back the first half of a surrogate pair until the next delta brings the second."""

    def join(self, kind: str, text: str) -> str:
        text = self.pop(kind, "") + text
        if "\ud800" <= text[-1] <= "\udbff":
            text, self[kind] = text[:-1], text[-1]
        return mend(text)
