"""One session that moves between all the protocols sends only what each vendor's types accept."""

import asyncio
import json
from collections.abc import Iterator
from itertools import pairwise

import pytest

from rho_fsm import Policy
from rho_fsm.tools import code_execution, web_search
from tests.providers.vendor_rig import Vendor, run, searching
from tests.support.server import Call, Say
from tests.support.strict import history_fault

pytestmark = pytest.mark.slow  # The SDKs take seconds to import.


def look() -> str:
    return "Clouds. " * 100


def whole(value):
    """pydantic checks the items of an iterable only as they are read."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    return [whole(each) for each in value] if isinstance(value, list | Iterator) else value


@pytest.fixture
def check():
    anthropic, openai = pytest.importorskip("anthropic"), pytest.importorskip("openai")
    genai = pytest.importorskip("google.genai").types
    from pydantic import TypeAdapter

    kinds = {
        "anthropic": anthropic.types.message_create_params.MessageCreateParamsStreaming,
        "responses": openai.types.responses.response_create_params.ResponseCreateParamsStreaming,
        "chat": openai.types.chat.completion_create_params.CompletionCreateParamsStreaming,
    }
    adapters = {api: TypeAdapter(kind) for api, kind in kinds.items()}

    def check(api, body):
        if api == "gemini":  # Its types forbid fields that they do not know.
            config = {key: value for key, value in body.items() if key != "contents"}
            genai.GenerateContentConfig.model_validate(config.pop("generationConfig") | config)
            turns = [genai.Content.model_validate_json(json.dumps(c)) for c in body["contents"]]
            assert all(each.parts for each in turns) and turns[0].role == turns[-1].role == "user"
            for turn, following in pairwise(turns):
                calls = [each for each in turn.parts if each.function_call]
                results = [p.function_response.name for p in following.parts if p.function_response]
                assert [each.function_call.name for each in calls] == results
                assert not calls or calls[0].thought_signature
            return
        assert history_fault(api, body) is None
        for item in body.get("input", ()):
            # The type wants an id. The server refuses one whose reasoning it is not also sent.
            if item.get("role") == "assistant":
                item.setdefault("id", "msg")
        assert whole(adapters[api].validate_python(body)) == body  # Unknown fields are dropped.

    return check


def test_a_session_with_tools_thinking_searches_and_a_compaction(check, tmp_path):
    order = ["anthropic", "responses", "gemini", "chat"]
    for turn, api in enumerate([*order, *order[::-1], *order[1:]]):
        calling = Say(thinking="Hm.", calls=[Call("look")])
        searches = api != "chat" and turn < 3
        vendor = Vendor(api, searching(api, then="look") if searches else calling)
        hosted = [] if api == "chat" else [web_search(), code_execution()]
        agent = vendor.agent(
            tools=[look, *hosted],
            system="Be brief.",
            effort="low",
            session=tmp_path / "s",
            policy=Policy(keep_recent_tokens=1000),
        )
        assert run(agent).text == "ok"
        if turn == 7:
            asyncio.run(agent.compact())
            assert agent.entries[-1].type == "compaction"
        for body in vendor.bodies:
            check(api, body)
