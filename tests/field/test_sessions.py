"""Sessions that outlive a process, a provider or a prompt."""

import asyncio
import hashlib
import itertools
import json

import pytest

from rho_fsm import Agent
from rho_fsm.messages import Text, UserMessage
from rho_fsm.sessions import FileStore
from tests.field.rig import counted, is_summary, mostly_slow, quick, scene
from tests.runtime.rig import said
from tests.support.server import APIS, Call, Fail, Raw, Say
from tests.support.wire import chunk, sse


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.jsonl"


@pytest.mark.parametrize(("missing", "kept"), [(1, ["One"]), (30, [])])
def test_a_torn_last_line_costs_at_most_itself(missing, kept, path, caplog):
    with scene("One", session=path) as s:
        s.run()
    path.write_bytes(torn := path.read_bytes()[:-missing])
    with scene("Two", session=path) as s:
        assert path.read_bytes() == torn
        s.run()
    assert said(FileStore(path).load(), "assistant") == [*kept, "Two"]
    assert ("incomplete record" in caplog.text) == (not kept)


@pytest.mark.parametrize(
    "fields", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]]
)
def test_reasoning_and_opaque_fields_come_back_after_a_reload(fields, path):
    act, _ = counted()
    extra = {"google": {"thought_signature": "opaque"}}
    asked = {"index": 0, "id": "a", "function": {"name": "act"}, "extra_content": extra}
    chunks = chunk(**dict.fromkeys(fields, "Hm.")), chunk("tool_calls", tool_calls=[asked])
    settings = {"tools": [act], "session": path}
    with scene(Raw([sse(*chunks)]), "Done", policy=quick(max_iterations=1), **settings) as s:
        s.run()
        asyncio.run(Agent("m", provider=s.server.provider(), **settings).resume())
    echoed = s.server.requests[1].body["messages"][1]
    assert [event.delta for event in s.only("message_update")] == ["Hm."]
    assert "Hm." in [echoed.get(field) for field in fields]
    assert echoed["tool_calls"][0]["extra_content"] == extra


@pytest.mark.parametrize("first", mostly_slow("responses", "chat", "anthropic"))
@pytest.mark.parametrize("second", APIS)
def test_a_session_moves_to_another_provider_without_its_signatures(first, second, path):
    act, _ = counted()
    odd = Call("act", id="call_1|fc_" + "x" * 80)
    script = Say(thinking="Private", signature="SEAL", calls=[odd]), "Done"
    with scene(*script, api=first, tools=[act], session=path) as s:
        assert s.run().text == "Done"
    assert "Private" in s.sent()
    before = path.read_bytes()
    with scene(Say(calls=[odd]), "Fine", api=second, tools=[act], session=path) as s:
        assert s.run().text == "Fine"
    assert "SEAL" not in s.sent() and "Private" not in s.sent()
    assert path.read_bytes().startswith(before)


@pytest.mark.parametrize("api", ["responses", "anthropic"])
def test_signatures_return_only_to_the_model_that_made_them(api):
    with scene(Say("One", thinking="Hm", signature="SEAL"), default="Fine", api=api) as s:
        for model in "m", "other", "m":
            s.agent.set_model(model)
            s.run()
    assert ["SEAL" in s.sent(index) for index in range(3)] == [False, False, True]


class Signer:
    """Signs thinking with all that came before it, and rejects what no longer matches."""

    def __init__(self):
        self.checked, self.turns = 0, itertools.count(1)

    def __call__(self, request):
        if is_summary(request):
            return "Gist"
        body = _without_cache_marks(request.body)
        for at, message in enumerate(body["messages"]):
            for block in message["content"]:
                if block["type"] == "thinking":
                    if block["signature"] != self.seal(body, at):
                        return Fail(400, "Invalid `signature` in `thinking` block")
                    self.checked += 1
        calls = [Call("act")] if next(self.turns) % 2 else []
        seal = self.seal(body, len(body["messages"]))
        return Say("word " * 40, thinking="Hm", signature=seal, calls=calls)

    def seal(self, body, count):
        before = [body.get("system"), body.get("tools"), body["messages"][:count]]
        return hashlib.sha256(json.dumps(before).encode()).hexdigest()


def _without_cache_marks(value):
    if isinstance(value, dict):
        return {k: _without_cache_marks(v) for k, v in value.items() if k != "cache_control"}
    return list(map(_without_cache_marks, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(
    "change", mostly_slow("compaction", "system", "tools", "transform", "side_ask")
)
def test_signed_thinking_is_sent_only_while_it_is_valid(change, path):
    act, signer = counted()[0], Signer()
    settings = {"tools": [act], "session": path, "policy": quick(keep_recent_tokens=150)}
    with scene(default=signer, api="anthropic", system="Old", **settings) as s:
        assert [s.run().reason for _ in range(3)] == ["done"] * 3
        assert signer.checked
        if change == "compaction":
            assert asyncio.run(s.agent.compact()).kept > 2
        if change == "side_ask":
            assert asyncio.run(s.agent.side_ask("Well?"))
        settings |= {"system": "Old"} | {
            "system": {"system": "New"},
            "tools": {"tools": []},
            "transform": {"transform_context": lambda m: [UserMessage((Text("New"),)), *m[1:]]},
        }.get(change, {})
        later, signer.checked = Agent("m", provider=s.server.provider("anthropic"), **settings), 0
        assert [later.run_sync("Go").reason for _ in range(2)] == ["done"] * 2
    assert signer.checked or change == "transform"
