"""What a strict server would refuse in a request's conversation."""

import json
import re


def history_fault(api, body):
    """Why the conversation is broken, or None."""
    steps = {"chat": _chat, "responses": _responses, "anthropic": _anthropic}[api](body)
    waiting, seen, previous = [], set(), None
    for kind, value in steps:
        if kind == "fault":
            return value
        if kind == "result":
            if value not in waiting:
                return f"the result {value!r} answers no open call"
            waiting.remove(value)
        elif waiting and (kind == "user" or previous == "result"):
            return f"the calls {waiting} have no results"
        if kind == "call":
            if value in seen or not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", value):
                return f"the call id {value!r} is illegal or repeated"
            seen.add(value)
            waiting.append(value)
        if kind in ("user", "assistant") and not value:
            return f"a message of the {kind} is empty"
        if previous is None and kind != "user":
            return "the conversation does not start with the user"
        previous = kind
    if waiting:
        return f"the calls {waiting} have no results"
    return None if previous in ("user", "result") else "nothing is there to answer"


def _call(call_id, arguments):
    yield "call", call_id
    if not isinstance(json.loads(arguments), dict):
        yield "fault", "arguments are not an object"


def _chat(body):
    for message in body["messages"]:
        role, content = message["role"], message.get("content")
        if role == "tool":
            yield "result", message["tool_call_id"]
        elif role != "system":
            yield role, message.get("tool_calls") or (content and str(content).strip())
            for call in message.get("tool_calls", ()):
                yield from _call(call["id"], call["function"]["arguments"])


def _responses(body):
    items = body["input"]
    for item, following in zip(items, [*items[1:], {}], strict=True):
        kind = item.get("type")
        if kind == "function_call":
            yield from _call(item["call_id"], item["arguments"])
        elif kind == "function_call_output":
            yield "result", item["call_id"]
        elif item.get("role") == "developer" or str(kind).endswith("_call"):
            continue
        elif kind != "reasoning":
            yield item["role"], all(part.get("text", "image").strip() for part in item["content"])
        elif following.get("type") not in (
            "reasoning",
            "message",
            "function_call",
            "web_search_call",
        ):
            yield "fault", "a reasoning item lacks the item that follows it"


def _anthropic(body):
    for place, message in enumerate(body["messages"]):
        role = message["role"]
        if role != ("user", "assistant")[place % 2] or not message["content"]:
            yield "fault", "messages are empty or do not alternate"
        for block in message["content"]:
            if block["type"] == "tool_use":
                yield from _call(block["id"], json.dumps(block["input"]))
            elif block["type"] == "tool_result":
                yield "result", block["tool_use_id"]
            elif block["type"] == "thinking":
                yield role, block["signature"]
            else:
                yield role, block.get("text", "not text").strip()
