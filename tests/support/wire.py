"""A scripted answer as the events of each protocol."""

import json
from dataclasses import dataclass, field

APIS = ("chat", "responses", "anthropic")


@dataclass
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)  # A string is sent as it is.
    id: str | None = None  # By default, one that no other call from that server has.

    @property
    def text(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)

    @property
    def fragments(self):
        middle = len(self.text) // 2
        return [piece for piece in (self.text[:middle], self.text[middle:]) if piece]


def sse(*events):
    """Frame events. Those with a `type` are named after it, and strings go as they are."""
    return b"".join(map(_frame, events))


def _frame(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def events(api, say, serial=0):
    """The framed events of a `Say`. The first carries no output."""
    calls = [
        Call(call.name, call.arguments, f"call_{serial}_{n}" if call.id is None else call.id)
        for n, call in enumerate(say.calls)
    ]
    write = {"chat": _chat, "responses": _responses, "anthropic": _anthropic}[api]
    made = write(say, _pieces(say.thinking), _pieces(say.text), calls, serial)
    return [_frame(event) for event in made]


def ping(api):
    return sse({"type": "ping"}) if api == "anthropic" else b": ping\n\n"


def _pieces(text):
    return [piece for piece in ([text] if isinstance(text, str) else text) if piece]


def _chat(say, thinking, text, calls, serial):
    yield chunk(role="assistant", content="")
    yield from (chunk(reasoning_content=piece) for piece in thinking)
    yield from (chunk(content=piece) for piece in text)
    for index, call in enumerate(calls):
        opening = {"name": call.name, "arguments": ""}
        yield chunk(tool_calls=[{"index": index, "id": call.id, "function": opening}])
        for piece in call.fragments:
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    yield chunk("length" if say.truncated else "tool_calls" if calls else "stop")
    if say.usage:
        usage = dict(zip(("prompt_tokens", "completion_tokens"), say.usage, strict=True))
        yield {"choices": [], "usage": usage}
    yield "[DONE]"


def _responses(say, thinking, text, calls, serial):
    items = []
    if thinking:
        item = {"type": "reasoning", "id": f"rs_{serial}"}
        summary = [{"type": "summary_text", "text": "".join(thinking)}]
        whole = {"summary": summary, "encrypted_content": say.signature}
        items.append((item, "reasoning_summary_text", thinking, whole))
    if text:
        item = {"type": "message", "id": f"msg_{serial}", "role": "assistant"}
        whole = {"content": [{"type": "output_text", "text": "".join(text)}]}
        items.append((item, "output_text", text, whole))
    for call in calls:
        item = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id}
        item["name"] = call.name
        items.append((item, "function_call_arguments", call.fragments, {"arguments": call.text}))
    yield {"type": "response.created", "response": {"status": "in_progress"}}
    for index, (item, kind, pieces, whole) in enumerate(items):
        at = {"output_index": index}
        yield {"type": "response.output_item.added", "item": item} | at
        yield from ({"type": f"response.{kind}.delta", "delta": piece} | at for piece in pieces)
        yield {"type": "response.output_item.done", "item": item | whole} | at
    response = {"status": "incomplete" if say.truncated else "completed"}
    if say.truncated:
        response["incomplete_details"] = {"reason": "max_output_tokens"}
    if say.usage:
        response["usage"] = dict(zip(("input_tokens", "output_tokens"), say.usage, strict=True))
    yield {"type": f"response.{response['status']}", "response": response}


def _anthropic(say, thinking, text, calls, serial):
    blocks = []
    if thinking:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in thinking]
        deltas.append({"type": "signature_delta", "signature": say.signature})
        blocks.append(({"type": "thinking", "thinking": ""}, deltas))
    if text:
        deltas = [{"type": "text_delta", "text": piece} for piece in text]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call in calls:
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in call.fragments]
        blocks.append(({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}, deltas))
    tokens_in, tokens_out = say.usage or (None, None)
    yield {"type": "message_start", "message": {"usage": {"input_tokens": tokens_in}}}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    reason = "max_tokens" if say.truncated else "tool_use" if calls else "end_turn"
    usage = {"output_tokens": tokens_out}
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}
