"""Conversations that another program held, as sessions."""

import asyncio
import base64
import json

import pytest

from rho_fsm import Agent, rules
from rho_fsm.errors import ConfigError, FormatError, SessionError
from rho_fsm.messages import File, Image, Text, Thinking
from rho_fsm.sessions import FileStore, MemoryStore, from_messages
from rho_fsm.testing import ScriptedProvider
from tests.field.rig import counted, scene
from tests.sessions.samples import ROOT
from tests.support.server import APIS
from tests.support.strict import history_fault

RECORDED = ROOT.parent / "shared" / "conversations" / "retail.jsonl"
PNG = base64.b64encode(b"\x89PNG....").decode()
HELLO = {"role": "user", "content": "Hello"}


def asks(*ids, arguments="{}"):
    calls = [{"id": each, "function": {"name": "act", "arguments": arguments}} for each in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def answers(call_id, content="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def uses(*ids):
    blocks = [{"type": "tool_use", "id": each, "name": "act", "input": {}} for each in ids]
    return {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, *blocks]}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(call_id, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, **fields}


def messages_of(store):
    return [entry.message for entry in store.load() if entry.type == "message"]


def assert_each_goes_on(conversations, api):
    with scene(*["Yes."] * len(conversations), api=api) as s:
        for messages in conversations:
            agent = Agent("m", provider=s.server.provider(api), session=from_messages(messages))
            assert agent.run_sync("Still there?").text == "Yes."
            assert history_fault(api, s.server.requests[-1].body) is None


UNTIDY = [
    [HELLO, asks("a"), answers("a"), asks("a", "a"), answers("a", ""), answers("a", None)],
    [HELLO, asks("a"), asks("b"), answers("b"), answers("a")],
    [HELLO, asks("a", "b"), HELLO, answers("b")],
    [HELLO, asks(None, None), answers(None), answers(None)],
    [HELLO, asks("a|b c", arguments='{"cut'), answers("a|b c", {"rows": [1]})],
    [{"role": "assistant", "content": "Welcome"}, user(), {"role": "assistant", "content": ""}],
    [HELLO, uses("a", "a"), user({"type": "text", "text": "Hi"}, result("a"), result("a"))],
    [HELLO, uses("a"), user(result("a", content=[])), uses("a")],
    [{"role": "system", "content": "Be brief."}],
]


@pytest.mark.parametrize("api", APIS)
def test_untidy_lists_lead_to_requests_that_servers_accept(api):
    assert_each_goes_on(UNTIDY, api)


@pytest.mark.slow
@pytest.mark.skipif(not RECORDED.exists(), reason="the recordings are not beside this clone")
@pytest.mark.parametrize("api", APIS)
def test_recorded_conversations_import_whole_and_go_on(api):
    conversations = [json.loads(line)["messages"] for line in RECORDED.read_bytes().splitlines()]
    imported = [message for each in conversations for message in messages_of(from_messages(each))]
    assert len(conversations) == 114
    assert sum(message.role == "toolResult" for message in imported) == 873
    assert_each_goes_on(conversations, api)


def test_repeated_ids_become_unique_and_keep_their_results():
    listed = [HELLO, asks("a", "a"), answers("a", "1"), answers("a", "2")]
    listed += [asks("a_2", "a"), answers("a", "4"), answers("a_2", "3")]
    results = [each for each in messages_of(from_messages(listed)) if each.role == "toolResult"]
    assert [(each.call_id, each.name, each.text) for each in results] == [
        ("a", "act", "1"),
        ("a_3", "act", "2"),
        ("a_2", "act", "3"),
        ("a_4", "act", "4"),
    ]


def test_a_call_with_no_result_is_never_run():
    act, runs = counted()
    store = from_messages([HELLO, asks("a")])
    with scene("I will check.", tools=[act]) as s:
        agent = Agent("m", provider=s.server.provider(), tools=[act], session=store)
        assert asyncio.run(agent.resume()).text == "I will check."
    assert not runs
    assert "outcome is unknown" in messages_of(store)[2].text


def test_failures_thinking_and_attachments_are_kept(path):
    listed = [
        user(
            {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{PNG}"}},
            {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
            {"type": "document", "title": "n", "source": {"type": "text", "data": "é"}},
            {"type": "file", "file": {"filename": "a.pdf", "file_data": "JVBERg=="}},
        ),
        uses("a"),
        user(result("a", content="No such order", is_error=True)),
    ]
    from_messages(listed, path)
    asked, reply, failure = messages_of(FileStore(path))
    assert asked.content == (
        Image(PNG, "image/png"),
        Text("[image: https://example.com/a.png]"),
        File("w6k=", "text/plain", "n"),
        File("JVBERg==", "application/pdf", "a.pdf"),
    )
    assert reply.content[0] == Thinking("Hm.")
    assert (failure.text, failure.is_error) == ("No such order", True)
    with pytest.raises(SessionError, match="already has entries"):
        from_messages([HELLO], path)


def test_an_sdks_objects_and_the_old_function_form_are_read():
    class Reply:
        def model_dump(self, mode):
            return {"role": "assistant", "function_call": {"name": "act", "arguments": '{"n": 1}'}}

    listed = [HELLO, Reply(), {"role": "function", "content": "ok"}]
    _, reply, answer = messages_of(from_messages(listed))
    assert (reply.calls[0].arguments, answer.name, answer.text) == ({"n": 1}, "act", "ok")


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ({"messages": []}, "a list of messages, not a dict"),
        ([HELLO, "Hi"], r"messages\[1\]: it is not an object with a 'role'"),
        ([{"role": "model"}], "the role 'model'"),
        ([HELLO, answers("a")], r"messages\[1\]: the result for 'a' answers no open call"),
        ([asks("a"), answers("a"), answers("a")], r"messages\[2\]: the result for 'a'"),
        ([{"role": "user", "content": 7}], "neither text nor a list"),
        ([user({"type": "input_audio"})], "'input_audio' block"),
        ([user({"type": "tool_use", "name": "act"})], "cannot be in a message of the user"),
        ([user({"type": "image_url", "image_url": "data:image/png;base64,AAAA"})], "not a PNG"),
        ([{"role": "assistant", "tool_calls": [{"id": "a"}]}], "no 'function'"),
    ],
)
def test_a_bad_list_is_refused_with_the_place_and_the_cause(listed, cause, path):
    with pytest.raises(FormatError, match=cause):
        from_messages(listed, path)
    assert not path.exists()


def test_a_memory_store_given_plain_messages_says_what_to_call():
    with pytest.raises(ConfigError, match="from_messages"):
        MemoryStore([HELLO])


def test_a_call_without_a_result_may_have_taken_effect_as_far_as_rules_know():
    def act() -> str:
        """Act."""
        return "ok"

    session, once = from_messages([HELLO, asks("a")]), [rules.at_most(1, "act")]
    agent = Agent("m", provider=ScriptedProvider(), tools=[act], rules=once, session=session)
    assert [call.id for call in agent.unresolved] == ["a"]
