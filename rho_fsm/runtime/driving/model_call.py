"""Carrying out `CallModel` and `Summarize`. A reply and a failure each become one core input."""

import asyncio
import random
import re
from collections.abc import Awaitable, Sequence
from typing import Any, Literal, Protocol

import msgspec
from attrs import evolve

from rho_fsm import limits
from rho_fsm.base import recent
from rho_fsm.base.text import describe, mend, plain
from rho_fsm.core import (
    Conversation,
    Failure,
    build_summary_request,
    effects,
    inputs,
    messages_to_summarize,
    without_reasoning,
)
from rho_fsm.entries import Entry
from rho_fsm.errors import FormatError
from rho_fsm.messages import (
    AssistantMessage,
    Message,
    Text,
    ToolCall,
)
from rho_fsm.model import Delta, HostedSpec, Provider, ProviderError, Reply, Request
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.copies import copy_message
from rho_fsm.runtime.driving.outside_values import valid_failure, valid_reply
from rho_fsm.runtime.driving.result import OutputType

_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)
_ENTRIES_AT_ONCE = 1_000  # A long session's first request must not hold up the event loop.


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
    patience = adapters.policy.stream_idle_timeout
    try:
        if isinstance(effect, effects.CallModel):
            request = await _request(adapters, conversation, effect, session_id, cache)
        elif adapters.summarize:
            older = list(map(copy_message, messages_to_summarize(conversation.entries, effect)))
            context = adapters.context(session_id, conversation.entries)
            return _as_summary(effect, await adapters.summarize(older, context=context))
        else:
            request = build_summary_request(conversation.entries, effect)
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


async def _request(
    adapters: Adapters,
    conversation: Conversation,
    effect: effects.CallModel,
    session_id: str,
    cache: dict[Any, Any],
) -> Request:
    if conversation.is_unread and recent.counted(conversation.entries) and not effect.without:
        conversation.go_on_from(await _shared_start(conversation.entries, effect))
        if not adapters.transform_context:
            cache[recent.Shelf] = recent.shelf_of(conversation.entries)
    await _prepare(conversation, effect)
    messages = conversation.messages(effect.model, effect.prompt_hash, effect.without)
    if adapters.transform_context:
        copies = list(map(copy_message, messages))
        context = adapters.context(session_id, conversation.entries)
        messages = _without_stale_thinking(
            messages, await adapters.transform_context(copies, context=context)
        )
    # A sub-agent's tools may have changed since they were checked.
    adapters.check_hosted(adapters.offers[effect.toolset].tools, effect.model)
    return request_with(adapters, effect, messages, session_id, cache)


async def _shared_start(log: Sequence[Entry], effect: effects.CallModel) -> Conversation:
    """The part of `log` that a server has kept, read on from where its last request stopped."""
    start, terms = Conversation(log[: recent.counted(log)]), (effect.model, effect.prompt_hash)
    if found := recent.noted("messages", start.entries, terms):
        start.go_on_from(found[1])
    await _prepare(start, effect)
    recent.note("messages", start.entries, terms, start)
    return start


async def _prepare(conversation: Conversation, effect: effects.CallModel) -> None:
    terms = effect.model, effect.prompt_hash, effect.without
    while not conversation.prepare(*terms, most=_ENTRIES_AT_ONCE):
        await asyncio.sleep(0)


def request_with(
    adapters: Adapters,
    effect: effects.CallModel,
    messages: tuple[Message, ...],
    session_id: str,
    cache: dict[Any, Any],
) -> Request:
    system, tools = adapters.offers[effect.toolset]
    specs = [tool.spec_for_the_model for name, tool in tools.items() if name not in effect.hidden]
    functions = tuple([spec for spec in specs if not isinstance(spec, HostedSpec)])
    hosted = tuple([spec for spec in specs if isinstance(spec, HostedSpec)])
    output = adapters.output
    result_tool = output.tool.name if output and output.tool.name not in effect.hidden else None
    # A forced call could keep the model from its hosted tools.
    may_force = bool(result_tool and output and not output.takes_prose and not hosted)
    return Request(
        effect.model.id,
        messages,
        system,
        functions,
        effect.effort,
        effect.max_output_tokens,
        effect.room,
        session_id,
        cache,
        hosted,
        result_tool,
        # With other tools, the model is free to remark on its work until it ends in plain text.
        must_call=may_force and (len(specs) == 1 or _last_reply_is_prose(messages)),
    )


def _last_reply_is_prose(messages: Sequence[Message]) -> bool:
    """Whether it called no tool, and is no paused turn that is about to go on."""
    reply = next((each for each in reversed(messages) if isinstance(each, AssistantMessage)), None)
    return reply is not None and not reply.calls and reply is not messages[-1]


def _without_stale_thinking(
    original: Sequence[Message], changed: Sequence[Message]
) -> tuple[Message, ...]:
    """The messages with signed thinking removed from the first changed message onwards.

    A signature is invalid once anything before it has changed.
    """
    if not isinstance(changed, Sequence) or not all(isinstance(m, Message) for m in changed):
        raise TypeError("transform_context must return a list of messages")
    pairs = enumerate(zip(original, changed, strict=False))
    same = next((at for at, (old, new) in pairs if old != new), len(original))
    return (
        *original[: min(same, len(changed))],  # The provider has these objects encoded already.
        *[
            without_reasoning(m, True) if isinstance(m, AssistantMessage) else m
            for m in changed[same:]
        ],
    )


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
