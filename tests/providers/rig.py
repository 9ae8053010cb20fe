"""Short ways to make a request and to see what an adapter does with it."""

import asyncio
import json
from dataclasses import dataclass, field

import httpx
import pytest

from rho_fsm.messages import (
    AssistantMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from rho_fsm.providers import Delta, Gemini, ProviderError, Reply, Request
from tests.support import wire
from tests.support.server import APIS, Say, adapter
from tests.support.strict import history_fault

every_api = pytest.mark.parametrize("api", APIS)


def user(*content):
    return UserMessage(_blocks(content))


def assistant(*content):
    return AssistantMessage(_blocks(content))


def result(call_id, *content, is_error=False):
    return ToolResultMessage(call_id, "f", _blocks(content), is_error)


def _blocks(content):
    return tuple(Text(part) if isinstance(part, str) else part for part in content)


def request(*messages, model="m", **fields):
    return Request(model, messages or (user("hi"),), **fields)


@dataclass
class Outcome:
    deltas: list = field(default_factory=list)
    reply: Reply | None = None
    error: ProviderError | None = None

    def said(self, kind):
        return "".join(delta.text for delta in self.deltas if delta.kind == kind)

    @property
    def calls(self):
        blocks = self.reply.content if self.reply else ()
        return [(block.name, block.arguments) for block in blocks if isinstance(block, ToolCall)]


async def collect(provider, asked=None):
    """Run a stream to its end, holding it to what every stream promises."""
    outcome = Outcome()
    try:
        async for item in provider.stream(asked or request()):
            assert outcome.reply is None
            if isinstance(item, Delta):
                outcome.deltas.append(item)
            else:
                outcome.reply = item
    except ProviderError as error:
        outcome.error = error
        return outcome
    content = outcome.reply.content
    assert "".join(b.text for b in content if isinstance(b, Text)) == outcome.said("text")
    thinking = "".join(b.thinking for b in content if isinstance(b, Thinking))
    assert thinking == outcome.said("thinking")
    return outcome


def ask(provider, asked=None):
    return asyncio.run(collect(provider, asked))


def mocked(api, handler, **options):
    client = httpx.AsyncClient(transport=httpx.MockTransport(handler))
    kind = Gemini if api == "gemini" else adapter(api)
    return kind(client=client, **{"base_url": "http://mock.test"} | options)


def playing(api, chunks):
    async def body():
        for chunk in chunks:
            yield chunk

    return mocked(api, lambda _: httpx.Response(200, content=body()))


def play(api, *events):
    """The outcome of a stream of these events; bytes go unframed."""
    return ask(playing(api, [e if isinstance(e, bytes) else wire.sse(e) for e in events]))


def answering(api, seen):
    def handler(http_request):
        seen.append(http_request)
        return httpx.Response(200, content=b"".join(wire.events(api, Say("ok"))))

    return handler


def sent(api, asked, **options):
    """The body that goes out, which a strict server must accept."""
    seen = []
    outcome = ask(mocked(api, answering(api, seen), **{"api_key": "k"} | options), asked)
    assert outcome.error is None
    body = json.loads(seen[0].content)
    assert history_fault(api, body) is None
    return body
