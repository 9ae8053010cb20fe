import asyncio
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rho_fsm.messages import Image, Text, Thinking, ToolCall
from rho_fsm.providers import ToolSpec
from rho_fsm.providers._vendors import VENDORS
from tests.providers.rig import (
    answering,
    ask,
    assistant,
    collect,
    every_api,
    mocked,
    request,
    result,
    sent,
    user,
)
from tests.support.strict import history_fault

PICTURE = Image("QUJD", "image/png")
TOOL = ToolSpec("f", "Does f.", {"type": "object", "properties": {}})
CACHED = {"cache_control": {"type": "ephemeral"}}
ROUND_TRIP = (user("hi"), assistant(ToolCall("c1", "f")), result("c1", "r"))


def at(vendor, asked, api="chat"):
    return sent(api, asked, base_url=VENDORS[vendor].base_url)


def test_a_chat_body():
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    function = {"name": "f", "description": "Does f.", "parameters": TOOL.parameters}
    assert sent("chat", request(*ROUND_TRIP, system="s", tools=(TOOL,))) == {
        "model": "m",
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "system", "content": "s"},
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "r"},
        ],
    }


def test_a_responses_body():
    asked = request(system="s", tools=(TOOL,), effort="low", max_output_tokens=1, session_id="id")
    function = {"name": "f", "description": "Does f.", "parameters": TOOL.parameters}
    assert at("openai", asked, "responses") == {
        "model": "m",
        "stream": True,
        "store": False,
        "instructions": "s",
        "tools": [{"type": "function", "strict": False} | function],
        "prompt_cache_key": "id",
        "max_output_tokens": 16,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "low", "summary": "auto"},
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "hi"}]}],
    }


def test_an_anthropic_body():
    answer = {"type": "tool_result", "tool_use_id": "c1", "content": "r", "is_error": False}
    call = {"type": "tool_use", "id": "c1", "name": "f", "input": {}}
    assert sent("anthropic", request(*ROUND_TRIP, system="s", tools=(TOOL,), room=900)) == {
        "model": "m",
        "stream": True,
        "max_tokens": 900,
        "system": [{"type": "text", "text": "s"} | CACHED],
        "tools": [
            {"name": "f", "description": "Does f.", "input_schema": TOOL.parameters} | CACHED
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "hi"}]},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [answer | CACHED]},
        ],
    }


USAGE = {"stream_options": {"include_usage": True}}
EFFORT = {"reasoning_effort": "low"}
KEPT_THINKING = {"type": "enabled", "clear_thinking": False}


@pytest.mark.parametrize(
    ("vendor", "fields"),
    [
        ("openai", USAGE | EFFORT | {"max_completion_tokens": 500, "prompt_cache_key": "id"}),
        ("openrouter", USAGE | {"max_tokens": 500, "reasoning": {"effort": "low"}}),
        ("deepseek", USAGE | EFFORT | {"max_tokens": 500, "thinking": {"type": "enabled"}}),
        ("groq", USAGE | EFFORT | {"max_completion_tokens": 500}),
        ("mistral", EFFORT | {"max_tokens": 500, "prompt_cache_key": "id"}),
        ("xai", USAGE | EFFORT | {"max_completion_tokens": 500}),
        ("together", USAGE | EFFORT | {"max_tokens": 500, "reasoning": {"enabled": True}}),
        ("fireworks", USAGE | EFFORT | {"max_tokens": 500}),
        ("cerebras", USAGE | EFFORT | {"max_completion_tokens": 500}),
        ("moonshot", USAGE | EFFORT | {"max_tokens": 500}),
        ("zai", USAGE | EFFORT | {"max_tokens": 500, "thinking": KEPT_THINKING}),
        ("gemini", USAGE | EFFORT | {"max_tokens": 500}),
        ("ollama", USAGE | EFFORT | {"max_tokens": 500}),
    ],
)
def test_each_vendor_gets_only_its_own_fields(vendor, fields):
    body = at(vendor, request(effort="low", max_output_tokens=999, room=500, session_id="id"))
    assert body == {"model": "m", "stream": True, "messages": body["messages"]} | fields


def test_vendors_differ_on_reasoning_in_the_history():
    thought = request(user("a"), assistant(Thinking("hm", "reasoning"), "b"), user("c"))
    assert "reasoning" not in at("groq", thought)["messages"][1]
    assert at("ollama", thought)["messages"][1]["reasoning"] == "hm"
    assert at("deepseek", request(*ROUND_TRIP))["messages"][1]["reasoning_content"] == ""
    assert "skip_thought_signature_validator" in str(at("gemini", request(*ROUND_TRIP)))


def test_mistral_gets_its_ids_and_no_user_after_a_tool():
    messages = at("mistral", request(*ROUND_TRIP, user("more")))["messages"]
    assert [message["role"] for message in messages[2:]] == ["tool", "assistant", "user"]
    assert re.fullmatch("[a-zA-Z0-9]{9}", messages[2]["tool_call_id"])


@pytest.mark.parametrize(
    ("model", "marks"),
    [("anthropic/claude", 2), ("~anthropic/claude-latest", 2), ("openai/gpt", 0)],
)
def test_openrouter_marks_the_cache_only_for_anthropic(model, marks):
    body = at("openrouter", request(*ROUND_TRIP, model=model, system="s"))
    assert str(body).count("cache_control") == marks


ADAPTIVE = {"type": "adaptive", "display": "summarized"}
BUDGET = {"type": "enabled", "budget_tokens": 16384}


@pytest.mark.parametrize(
    ("model", "cap", "thinking"),
    [
        ("claude-opus-4-6", None, ADAPTIVE),
        ("claude-sonnet-5", None, ADAPTIVE),
        ("claude-sonnet-4-5-20250929", None, BUDGET),
        ("claude-opus-4-20250514", None, BUDGET),
        ("claude-3-7-sonnet-latest", None, BUDGET),
        ("claude-haiku-4-5", 4096, BUDGET | {"budget_tokens": 3072}),
        ("claude-haiku-4-5", 1000, None),
    ],
)
def test_anthropic_thinking_suits_the_model_and_the_cap(model, cap, thinking):
    body = sent("anthropic", request(model=model, effort="high", max_output_tokens=cap))
    assert body.get("thinking") == thinking


def test_anthropic_gets_no_alternatives_at_a_schemas_root():
    tool = ToolSpec("f", "", {"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]})
    schema = sent("anthropic", request(tools=(tool,)))["tools"][0]["input_schema"]
    assert schema == {"type": "object", "properties": {"a": {}, "b": {}}}


def test_a_model_that_does_not_reason_is_not_asked_to():
    body = sent("responses", request(model="gpt-4.1", effort="low"))
    assert not body.keys() & {"reasoning", "include"}


@pytest.mark.parametrize("call", [ToolCall("c1", "f", {}, "fc_1"), ToolCall("c1|fc_1", "f")])
def test_responses_item_ids_go_only_with_their_reasoning(call):
    sealed = Thinking("", '{"type":"reasoning","id":"rs_1","encrypted_content":"x"}')
    unsealed = Thinking("", '{"type":"reasoning","id":"rs_1"}')

    def ids(*blocks):
        items = sent("responses", request(user("hi"), assistant(*blocks), result(call.id)))["input"]
        return [item["id"] for item in items if "id" in item]

    assert ids(sealed, call, sealed) == ["rs_1", "fc_1"]
    assert ids(unsealed, Text("a", '{"v":1,"id":"msg_1"}'), call) == ids(call) == []


@every_api
def test_images_reach_the_model_from_users_and_tools(api):
    calls = assistant(ToolCall("a", "f"), ToolCall("b", "f"))
    results = result("a", PICTURE), result("b", "bad", PICTURE, is_error=True)
    body = sent(api, request(user("look", PICTURE), calls, *results))
    assert str(body).count(PICTURE.data) == 3
    if api == "anthropic":
        assert body["messages"][2]["content"][1]["content"] == "bad"
    if api == "chat":
        assert all(isinstance(m["content"], str) for m in body["messages"] if m["role"] == "tool")


@every_api
def test_extra_body_adds_overrides_and_removes(api):
    body = sent(api, request(tools=(TOOL,)), extra_body={"seed": 1, "model": "x", "tools": None})
    assert (body["seed"], body["model"], "tools" in body) == (1, "x", False)


@every_api
def test_text_that_cannot_be_encoded_is_not_a_network_fault(api):
    assert ask(mocked(api, answering(api, [])), request(user("\udce9"))).error.kind == "fatal"


@every_api
def test_settled_messages_are_not_looked_at_again(api):
    class Watched(Text):
        def __getattribute__(self, name):
            looks.append(name)
            return super().__getattribute__(name)

    looks, cache = [], {}
    provider = mocked(api, answering(api, []))
    messages = (user(Watched("a")), assistant(Watched("b")), user("c"))
    ask(provider, request(*messages, cache=cache))
    assert looks
    looks.clear()
    assert ask(provider, request(*messages, assistant("d"), user("e"), cache=cache)).reply
    assert not looks


TEXTS = st.sampled_from(["", " \n", "text"])
IDS = st.sampled_from(["", "a", "a|b", "a|c", "a.b", "x" * 99 + "1", "x" * 99 + "2"])


def round_of_calls(ids, text):
    calls = [ToolCall(call_id, "no.such tool") for call_id in ids]
    return [assistant(text, *calls), *[result(call_id, text) for call_id in ids]]


GROUPS = st.one_of(
    TEXTS.map(lambda text: [user(text)]),
    TEXTS.map(lambda text: [assistant(Thinking("hm", "s"), text)]),
    st.builds(round_of_calls, st.lists(IDS, min_size=1, max_size=3), TEXTS),
)


@every_api
@settings(max_examples=40, deadline=None, derandomize=True)
@given(groups=st.lists(GROUPS, max_size=6), dropped=st.integers(0, 3))
def test_any_history_is_accepted_and_the_cache_changes_nothing(api, groups, dropped):
    seen, cache = [], {}
    provider = mocked(api, answering(api, seen))

    async def grow_then_compact():
        for kept in [*(groups[:count] for count in range(len(groups) + 1)), groups[dropped:]]:
            messages = [message for group in kept for message in group]
            await collect(provider, request(*messages, cache=cache))
            await collect(provider, request(*messages))
            assert seen[-2].content == seen[-1].content
            assert history_fault(api, json.loads(seen[-1].content)) is None

    asyncio.run(grow_then_compact())


@every_api
def test_extra_body_adds_to_the_agents_own_tools(api):
    asked, hosted = request(tools=(TOOL,)), {"type": "web_search"}
    own = sent(api, asked)["tools"]
    assert sent(api, asked, extra_body={"tools": [hosted]})["tools"] == [*own, hosted]


def test_extra_body_adds_to_what_a_response_includes():
    ours, theirs = "reasoning.encrypted_content", "web_search_call.results"
    for extra in ([theirs], [theirs, ours]):
        body = sent("responses", request(model="gpt-5"), extra_body={"include": extra})
        assert body["include"] == [ours, theirs]


@every_api
def test_the_event_loop_goes_on_while_a_long_history_is_encoded(api):
    async def turns_of_the_loop_before_it_is_sent():
        seen, turns = [], 0
        long = request(*[user("hi"), assistant("Hello.")] * 3_000, user("last"))
        asking = asyncio.create_task(collect(mocked(api, answering(api, seen), api_key="k"), long))
        while not (seen or asking.done()):
            turns += 1
            await asyncio.sleep(0)
        await asking
        assert seen[0].content.count(b"Hello.") == 3_000
        return turns

    assert asyncio.run(turns_of_the_loop_before_it_is_sent()) > 10
