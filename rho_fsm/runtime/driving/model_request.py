"""What a model call is sent: the request for a reply or a summary."""

import asyncio
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, TypeVar

from rho_fsm.base import recent
from rho_fsm.base.threads import off_the_loop
from rho_fsm.core import (
    Conversation,
    build_summary_request,
    effects,
    messages_to_summarize,
    without_reasoning,
)
from rho_fsm.entries import Entry
from rho_fsm.messages import AssistantMessage, Message
from rho_fsm.model import HostedSpec, Request
from rho_fsm.runtime.driving import kept_work
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.copies import copy_message

T = TypeVar("T")

_ENTRIES_AT_ONCE = 1_000  # A long session must not hold up the event loop.


async def reply_request(
    adapters: Adapters,
    conversation: Conversation,
    effect: effects.CallModel,
    session_id: str,
    cache: dict[Any, Any],
) -> Request:
    if not (cache or effect.without) and (start := kept_work.start_to_share(conversation.entries)):
        await _prepare(start, effect)
        kept_work.note_messages(start)
        if not adapters.transform_context:  # It may add messages of any size.
            cache[recent.Shelf] = recent.shelf_of(conversation.entries)
    await _prepare(conversation, effect)
    messages = conversation.messages(effect.model, effect.prompt_hash, effect.without)
    if adapters.transform_context:
        copies = await _off_the_loop_if_long(messages, partial(_copies, messages))
        context = adapters.context(session_id, conversation.entries)
        messages = _without_stale_thinking(
            messages, await adapters.transform_context(copies, context=context)
        )
    # A sub-agent's tools may have changed since they were checked.
    adapters.check_hosted(adapters.offers[effect.toolset].tools, effect.model)
    return request_with(adapters, effect, messages, session_id, cache)


async def _prepare(conversation: Conversation, effect: effects.CallModel) -> None:
    kept_work.take_noted_messages(conversation)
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


async def summary_request(log: Sequence[Entry], effect: effects.Summarize) -> Request:
    return await _off_the_loop_if_long(log, lambda: build_summary_request(log, effect))


async def to_summarize(log: Sequence[Entry], effect: effects.Summarize) -> list[Message]:
    """Copies, for the user's own `summarize`."""
    return await _off_the_loop_if_long(log, lambda: _copies(messages_to_summarize(log, effect)))


async def _off_the_loop_if_long(items: Sized, work: Callable[[], T]) -> T:
    """`work` goes through all the `items`, and changes nothing."""
    return await off_the_loop(work) if len(items) > _ENTRIES_AT_ONCE else work()


def _copies(messages: Sequence[Message]) -> list[Message]:
    return list(map(copy_message, messages))
