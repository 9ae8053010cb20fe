"""A conversation as the AI SDK's `UIMessage`s, which `useChat` starts from after a reload.

Each answer is encoded as it would be streamed, and its chunks are put together as the SDK does.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Raw, json

from rho_fsm.base import recent
from rho_fsm.base.threads import in_thread
from rho_fsm.entries import Entry
from rho_fsm.runtime import Agent
from rho_fsm.web._following import is_under_way
from rho_fsm.web._items import Json, Prompt, Reply
from rho_fsm.web._session_transcript import SessionTranscript
from rho_fsm.web._threads import own_store, thread_log, transcript_for
from rho_fsm.web._vercel_encoder import VercelEncoder


async def ui_messages(agent: Agent[object], thread_id: str) -> bytes:
    """As JSON."""
    store, transcript = own_store(agent), transcript_for(agent)
    log = await thread_log(store, thread_id)
    await agent.load()
    pending = agent.pending
    await in_thread(lambda: transcript.restore(log))
    transcript.wait_for(pending)
    is_running = any(call.has_started and not call.outcome for call in transcript.open_calls)
    if is_running and not await is_under_way(agent):
        stored = await in_thread(store.load)  # The run may have ended well since the first look.
        if stored[-1:] == log[-1:]:
            transcript.show_interrupted(agent.tools)
    return await in_thread(lambda: _encoded(transcript, log, agent.settings["output"]))


def _encoded(transcript: SessionTranscript, log: Sequence[Entry], output: object) -> bytes:
    """All before the last prompt that has a reply is settled, so the next load reuses it."""
    items, name = transcript.items, "messages of a page"
    starts = (at - 1 for at in reversed(range(1, len(items))) if _is_first_reply(items, at))
    settled = next(starts, 0)
    # An item equals only itself, and transcripts share only the items that cannot change.
    basis = [
        (each, transcript.answer_id(each.id)) if isinstance(each, Prompt) else each
        for each in items[: settled + 1]
    ]
    done, messages = 0, []
    if found := recent.noted(name, log, output):
        _, (its_basis, its_messages) = found
        if its_basis and its_basis == basis[: len(its_basis)]:
            done, messages = len(its_basis) - 1, its_messages
    messages = [*messages, *_messages(transcript, items[done:settled])]
    recent.note(name, log, output, (basis, messages))
    queued = map(_user_message, transcript.queued)
    return json.encode([*messages, *_messages(transcript, items[settled:]), *queued])


def _is_first_reply(items: Sequence[Prompt | Reply], at: int) -> bool:
    return isinstance(items[at], Reply) and isinstance(items[at - 1], Prompt)


def _messages(transcript: SessionTranscript, shown: Sequence[Prompt | Reply]) -> Iterator[Raw]:
    prompt_id = ""
    for prompt, items in groupby(shown, lambda i: i if isinstance(i, Prompt) else None):
        if isinstance(prompt, Prompt):
            prompt_id = prompt.id
            yield _user_message(prompt)
            continue
        replies = [item for item in items if isinstance(item, Reply)]
        encoder = VercelEncoder(transcript, 7)
        encoder.lines_restored(replies)
        for call in (call for reply in replies for call in reply.calls if call.needs):
            encoder.call_waits(call)
        encoder.show_result(transcript.result_of(replies[-1].calls))
        parts = _parts(encoder.take())
        yield _message(transcript.answer_id(prompt_id), "assistant", parts)


def _user_message(prompt: Prompt) -> Raw:
    return _message(prompt.id, "user", [{"type": "text", "text": prompt.text}])


def _message(message_id: str, role: str, parts: list[Json]) -> Raw:
    return Raw(json.encode({"id": message_id, "role": role, "parts": parts}))


def _parts(chunks: list[Json]) -> list[Json]:
    parts: list[Json] = []
    calls: dict[str, Json] = {}
    for chunk in chunks:
        kind, call_id = chunk["type"], chunk.get("toolCallId", "")
        match kind:
            case "start-step":
                parts.append({"type": "step-start"})
            case "text-delta" | "reasoning-delta":  # A stored text comes in one piece.
                part_type = kind.removesuffix("-delta")
                parts.append({"type": part_type, "text": chunk["delta"], "state": "done"})
            case "tool-approval-request":
                calls[call_id] |= {"state": "approval-requested"}
                calls[call_id] |= {"approval": {"id": chunk["approvalId"]}}
            case "tool-output-denied":
                calls[call_id] |= {"state": "output-denied"}
                calls[call_id] |= {"approval": {"id": call_id, "approved": False}}
            case "tool-input-available" | "tool-output-available" | "tool-output-error":
                if call_id not in calls:
                    parts.append(calls.setdefault(call_id, {"type": f"tool-{chunk['toolName']}"}))
                fields = {key: chunk[key] for key in chunk if key not in ("type", "toolName")}
                calls[call_id] |= {**fields, "state": kind.removeprefix("tool-")}
            case _ if kind.startswith(("data-", "source-")):
                parts.append(chunk)
    return parts
