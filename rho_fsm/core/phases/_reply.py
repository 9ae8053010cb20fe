"""Requesting the assistant's message, and storing it whether it completes, fails or is stopped."""

import hashlib
from collections.abc import Iterator

from attrs import evolve

from rho_fsm.base.replace import replace
from rho_fsm.core._draft import Draft
from rho_fsm.core._state import Failure, Streamed
from rho_fsm.core.effects import CallModel
from rho_fsm.core.log._outline import estimate
from rho_fsm.entries import MessageEntry
from rho_fsm.events import Error, MessageEnd, MessageStart, MessageUpdate
from rho_fsm.formats import records
from rho_fsm.messages import (
    NO_USAGE,
    AssistantBlock,
    AssistantMessage,
    Text,
    Thinking,
    ToolCall,
    Usage,
)
from rho_fsm.model import Reply

_NOTHING_STREAMED = Streamed()


def has_calls(draft: Draft) -> bool:
    """The reply calls tools."""
    reply = draft.turn.reply
    return reply is not None and reply.message.role == "assistant" and bool(reply.message.calls)


def no_calls(draft: Draft) -> bool:
    """The reply calls no tool, or the model call was stopped or has failed for good."""
    return not has_calls(draft)


def ask_model(draft: Draft) -> None:
    draft.turn = replace(draft.turn, reply_open=True, failure=None, compaction=None)
    draft.emit(MessageStart(MessageEntry(*draft.next_place(), _message(draft, (), "stop"))))
    setup, window = draft.setup, draft.window
    draft.wait_for(
        CallModel(
            draft.effect_id(),
            draft.outline.leaf,
            draft.model,
            setup.effort,
            setup.toolset.version,
            _prompt_hash(draft),
            setup.policy.max_output_tokens,
            room=None if window is None else max(window - draft.context_tokens, 0),
            hidden=_hidden_tools(draft),
            without=draft.turn.without,
        )
    )


def accept(draft: Draft, reply: Reply) -> None:
    usage = draft.spend(usage_of(draft, reply), draft.model, reply.fees)
    whole = AssistantMessage(reply.content)
    if failure := _silent_overflow(draft, reply) or _contradiction(draft, whole):
        draft.turn = replace(draft.turn, failure=failure)
        return
    content = tuple(_with_unique_ids(draft, _agreeing_with_deltas(draft, whole)))
    asks = bool(whole.calls)
    stop_reason = "length" if reply.truncated else "toolUse" if asks else "stop"
    if draft.turn.without:
        draft.record(records.Simplified(draft.turn.without))
    _finish(draft, _message(draft, content, stop_reason, usage))
    draft.run = replace(draft.run, needs_reply=asks or reply.unfinished, failed_turns=0)


def usage_of(draft: Draft, reply: Reply) -> Usage:
    """If the server reported none, the caps still have to hold."""
    usage, policy = reply.usage, draft.setup.policy
    is_capped = policy.max_cost is not None or policy.max_tokens is not None
    if usage.total or usage.cost or not (is_capped and draft.behaviour.estimates_usage):
        return usage
    return Usage(draft.context_tokens, estimate(AssistantMessage(reply.content)))


def discard(draft: Draft) -> None:
    draft.turn = replace(draft.turn, reply_open=False)
    draft.streamed = _NOTHING_STREAMED


def give_up(draft: Draft) -> str | None:
    """Store what arrived of a reply that failed or was stopped. Return the failure's text."""
    failure, run, policy = draft.turn.failure, draft.run, draft.setup.policy
    if failure is None:
        _finish(draft, _message(draft, _partial(draft), "aborted"))
        return None
    error = failure.message
    told_to_stay_away = (failure.retry_after or 0) > policy.max_retry_wait
    if told_to_stay_away:
        error += f" (the server asks for a wait of {failure.retry_after:.0f} s)"
    if failure.kind == "overflow":
        cap = "max_cost" if draft.budget == 0 else "max_tokens"
        why = f"{cap} allows no compaction" if draft.capped else "compaction cannot mend it"
        error = f"context overflow, and {why}: {error}"
    draft.emit(Error(error))
    _finish(draft, _message(draft, _partial(draft), "error", error=error))

    failed_turns = run.failed_turns + 1
    passing = failure.kind == "transient" and not told_to_stay_away
    if passing and failed_turns < policy.max_consecutive_errors:
        draft.run = replace(run, failed_turns=failed_turns)
        draft.defer_notice(f"Your last reply failed and was discarded: {error}")
    else:
        draft.run = replace(run, error=run.error or error)
    return error


def _finish(draft: Draft, message: AssistantMessage) -> None:
    draft.store(entry := MessageEntry(*draft.next_place(), message))
    draft.emit(MessageEnd(entry))
    draft.turn = replace(draft.turn, reply_open=False, reply=entry)
    draft.streamed = _NOTHING_STREAMED


def _message(
    draft: Draft,
    content: tuple[AssistantBlock, ...],
    stop_reason: str,
    usage: Usage = NO_USAGE,
    error: str | None = None,
) -> AssistantMessage:
    model, prompt_hash = draft.model, _prompt_hash(draft)
    return AssistantMessage(
        content, stop_reason, usage, model.api, model.provider, model.id, error, prompt_hash
    )


def _prompt_hash(draft: Draft) -> str:
    """The prompt's hash. Hiding a tool changes it, which invalidates earlier signed thinking."""
    hidden = _hidden_tools(draft)
    return draft.setup.toolset.prompt_hash + (f"-{_digest(','.join(hidden))}" if hidden else "")


def _hidden_tools(draft: Draft) -> tuple[str, ...]:
    book, memory = draft.setup.rulebook, draft.outline.memory
    if not any(rule.hide for rule in book.rules):
        return ()
    return tuple([tool.name for tool in draft.setup.toolset.tools if book.hides(memory, tool.name)])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _partial(draft: Draft) -> tuple[AssistantBlock, ...]:
    thinking, text = draft.streamed.thinking, draft.streamed.text
    return (*([Thinking(thinking)] if thinking else []), *([Text(text)] if text else []))


def _silent_overflow(draft: Draft, reply: Reply) -> Failure | None:
    """Some servers answer a context that fills the window with an empty, cut-off reply."""
    empty = reply.truncated and not reply.usage.output
    if empty and draft.window and reply.usage.total >= 0.99 * draft.window:
        return Failure("overflow", "the context fills the model's window")
    return None


def _contradiction(draft: Draft, whole: AssistantMessage) -> Failure | None:
    final, told = whole.text, draft.streamed.text
    if final.startswith(told) or final in told:
        return None
    return Failure("transient", "the provider's reply is not the text that it streamed")


def _agreeing_with_deltas(draft: Draft, whole: AssistantMessage) -> tuple[AssistantBlock, ...]:
    """The content to store, which must equal the sum of the deltas that were emitted.

    If the final reply extends the streamed text, the remainder is emitted as one more delta.
    Otherwise the streamed text is stored instead. Thinking is treated in the same way.
    """
    content, told = whole.content, draft.streamed
    if not whole.thinking.startswith(told.thinking):
        content = (Thinking(told.thinking), *(b for b in content if not isinstance(b, Thinking)))
    elif rest := whole.thinking.removeprefix(told.thinking):
        draft.emit(MessageUpdate("thinking", rest))
    if not whole.text.startswith(told.text):
        content = (
            *(b for b in content if isinstance(b, Thinking)),
            *whole.hosted_calls,
            Text(told.text),
            *whole.calls,
        )
    elif rest := whole.text.removeprefix(told.text):
        draft.emit(MessageUpdate("text", rest))
    return content


def _with_unique_ids(draft: Draft, content: tuple[AssistantBlock, ...]) -> Iterator[AssistantBlock]:
    """Replace missing and repeated call ids. Some servers give every call the same id, or none."""
    outline, unique = draft.outline, draft.behaviour.unique_call_ids
    taken: set[str] = set()
    used = (taken, outline.call_ids, outline.retired_call_ids if unique else ())
    tools = draft.setup.toolset.tools
    for block in content:
        if isinstance(block, ToolCall):
            # An id with a slash could be taken for that of a nested agent's call.
            is_ambiguous = "/" in block.id and (
                draft.setup.gate == "parent" or any(t.nested or t.delegates for t in tools)
            )
            call_id, serial = "" if is_ambiguous else block.id, len(taken)
            while not call_id or any(call_id in ids for ids in used):
                place = draft.next_place()[0]
                if unique and draft.session:  # People use call ids as idempotency keys.
                    place = _digest(f"{draft.session}/{place}")
                call_id, serial = f"call_{place}_{serial}", serial + 1
            taken.add(call_id)
            block = block if call_id == block.id else evolve(block, id=call_id)
        yield block
