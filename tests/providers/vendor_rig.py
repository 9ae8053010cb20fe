"""An agent on a mock vendor, and the streams in which each vendor reports its own tools."""

import json

import httpx

from rho_fsm import Agent
from rho_fsm.providers import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from rho_fsm.testing import monitored
from tests.providers.cloud_rig import Transport, gemini
from tests.support import wire

MODELS = {
    "anthropic": (Anthropic, "claude-sonnet-4-6"),
    "responses": (OpenAIResponses, "gpt-5.5"),
    "gemini": (Gemini, "gemini-3-flash-preview"),
    "chat": (OpenAIChat, "gpt-4.1"),
}
PAGE = {"url": "https://news.test/a", "title": "News"}


class Vendor(Transport):
    """A list in the script is a stream of those events."""

    def __init__(self, api, *script):
        super().__init__(*[streaming(each) if isinstance(each, list) else each for each in script])
        kind, self.model = MODELS[api]
        self.provider = kind(api_key="the-key", client=self.client)

    def agent(self, model=None, **settings):
        return Agent(model or self.model, provider=self.provider, **settings)

    @property
    def bodies(self):
        return [json.loads(each.content) for each in self.requests]


def run(agent, text="Go."):
    with monitored(agent):
        return agent.run_sync(text)


def streaming(events):
    return lambda _: httpx.Response(200, content=wire.sse(*events))


def refusing(message, status=400):
    return lambda _: httpx.Response(status, json={"error": {"message": message}})


def message(stop_reason, *blocks, tokens=10, **delta):
    """Anthropic's events for these blocks. A hosted call's input is streamed, as it really is."""
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": tokens}}}]
    for index, block in enumerate(blocks):
        streams = block["type"] == "server_tool_use"
        start = block | {"input": {}} if streams else block
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        if streams:
            piece = {"partial_json": json.dumps(block["input"])}
            events.append({"type": "content_block_delta", "index": index, "delta": piece})
    end = {"delta": {"stop_reason": stop_reason, **delta}, "usage": {"output_tokens": 2}}
    return [*events, {"type": "message_delta", **end}, {"type": "message_stop"}]


def response(*items):
    """The Responses events for these items."""
    events = [
        {"type": f"response.output_item.{stage}", "output_index": index, "item": item}
        for index, item in enumerate(items)
        for stage in ("added", "done")
    ]
    whole = {"output": list(items), "usage": {"input_tokens": 10, "output_tokens": 2}}
    return [*events, {"type": "response.completed", "response": whole}]


def said(text, item_id="msg_1", annotations=(), **fields):
    content = [{"type": "output_text", "text": text, "annotations": list(annotations)}]
    return {"type": "message", "id": item_id, "content": content, **fields}


THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "sealed"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
CITED = {"type": "web_search_result_location", "cited_text": "Sun.", "encrypted_index": "i", **PAGE}
SEARCH = {
    "anthropic": [
        THOUGHT,
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "sky"}},
        {
            "type": "web_search_tool_result",
            "tool_use_id": "s1",
            "content": [{"type": "web_search_result", "encrypted_content": "page", **PAGE}],
        },
        {"type": "text", "text": "Sunny.", "citations": [CITED]},
    ],
    "responses": [
        REASONING,
        {
            "type": "web_search_call",
            "id": "ws_1",
            "status": "completed",
            "action": {"type": "search", "query": "sky"},
        },
    ],
    "gemini": [
        {"text": "Hm.", "thought": True, "thoughtSignature": "c2VhbGVk"},
        {"toolCall": {"id": "s1", "toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["sky"]}}},
        {"toolResponse": {"id": "s1", "toolType": "GOOGLE_SEARCH_WEB"}, "thoughtSignature": "cA=="},
        {"text": "Sunny."},
    ],
}


def searching(api, then=None):
    """A reply that thinks, searches and cites a page, and `then` calls that tool."""
    if api == "anthropic":
        calls = [{"type": "tool_use", "id": "c1", "name": then, "input": {}}] if then else []
        return message("tool_use" if then else "end_turn", *SEARCH[api], *calls)
    if api == "responses":
        call = {"type": "function_call", "call_id": "c1", "name": then, "arguments": "{}"}
        text = said("Sunny.", annotations=[{"type": "url_citation", **PAGE}])
        return response(*SEARCH[api], text, *[call] * bool(then))
    source = {"web": {"uri": PAGE["url"], "title": PAGE["title"]}}
    grounding = {"webSearchQueries": ["sky"], "groundingChunks": [source]}
    calls = [{"functionCall": {"name": then}, "thoughtSignature": "Yw=="}] if then else []
    end = gemini(*calls, finishReason="STOP", groundingMetadata=grounding)
    counts = {"promptTokenCount": 10, "candidatesTokenCount": 2}
    return [gemini(*SEARCH[api]), end | {"usageMetadata": counts}]
