"""A conversation as the AI SDK's `UIMessage`s, which `useChat` starts from after a reload.

Each answer is encoded as it would be streamed, and its chunks are put together as the SDK does.
"""

from collections.abc import Iterator
from itertools import groupby

from rho_fsm.base.threads import in_thread
from rho_fsm.runtime import Agent
from rho_fsm.web._following import is_under_way
from rho_fsm.web._items import Json, Prompt, Reply
from rho_fsm.web._session_transcript import SessionTranscript
from rho_fsm.web._threads import own_store, thread_log, transcript_for
from rho_fsm.web._vercel_encoder import VercelEncoder


async def ui_messages(agent: Agent[object], thread_id: str) -> list[Json]:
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
    return await in_thread(lambda: [*_messages(transcript), *map(_user_message, transcript.queued)])


def _messages(transcript: SessionTranscript) -> Iterator[Json]:
    prompt_id = ""
    for prompt, items in groupby(transcript.items, lambda i: i if isinstance(i, Prompt) else None):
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
        yield {"id": transcript.answer_id(prompt_id), "role": "assistant", "parts": parts}


def _user_message(prompt: Prompt) -> Json:
    return {"id": prompt.id, "role": "user", "parts": [{"type": "text", "text": prompt.text}]}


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
