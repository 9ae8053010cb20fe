"""Thinking inside content, pieces of arguments, and a reply's identity."""

import json

import pytest

from rho_fsm.messages import AssistantMessage
from tests.providers.rig import every_api, play, request, sent, user
from tests.support import wire
from tests.support.server import Call, Say
from tests.support.wire import chunk


def says(*pieces):
    return play("chat", *[chunk(content=piece) for piece in pieces], chunk("stop"))


def sent_back(outcome, **options):
    asked = request(user("a"), AssistantMessage(outcome.reply.content), user("b"))
    return sent("chat", asked, **options)["messages"][1]["content"]


@pytest.mark.parametrize(
    ("content", "thinking", "text"),
    [
        ("<think>It is soft.</think>Yes.", "It is soft.", "Yes."),
        ("\n<think>a < b </t</think>\n\nYes. </think>", "a < b </t", "Yes. </think>"),
        ("<think></think>Yes.", "", "Yes."),
        ("<think>Cut off </thi", "Cut off </thi", ""),
        ("Write <think>a</think>.", "", "Write <think>a</think>."),
        (" <thing>", "", " <thing>"),
        ("<thi", "", "<thi"),
    ],
)
def test_think_tags_become_thinking_wherever_the_stream_is_split(content, thinking, text):
    splits = [(content[:at], content[at:]) for at in range(len(content))]
    for pieces in (*splits, content):
        outcome = says(*pieces)
        assert (outcome.said("thinking"), outcome.said("text")) == (thinking, text)


def test_tagged_thinking_goes_back_in_its_tags():
    outcome = says("<think>hm</think>Yes.")
    assert sent_back(outcome) == "<think>hm</think>\n\nYes."
    assert sent_back(outcome, echo_reasoning=False) == "Yes."


def test_mistrals_thinking_goes_back_as_a_chunk_when_asked():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}], "signature": "s"}
    outcome, mistral = says([thought], "Yes."), {"base_url": "https://api.mistral.ai/v1"}
    echoed = sent_back(outcome, echo_reasoning=True, **mistral)
    assert echoed == [thought, {"type": "text", "text": "Yes."}]
    assert sent_back(outcome, **mistral) == "Yes."


def streamed_calls(outcome):
    calls = {}
    for delta in outcome.deltas:
        if delta.call is None:
            assert not delta.name
        else:
            assert delta.kind == "other"
            calls[delta.call, delta.name] = calls.get((delta.call, delta.name), "") + delta.text
    return calls


@every_api
def test_only_pieces_of_arguments_name_their_call(api):
    say = Say("a", thinking="b", calls=[Call("f", {"x": 1}), Call("g", ""), Call("f", {})])
    outcome = play(api, *wire.events(api, say))
    assert streamed_calls(outcome) == {(0, "f"): '{"x": 1}', (2, "f"): "{}"}


def fragments(*pieces, **repeated):
    calls = [{"index": 0, "id": "c", "function": {"name": "f", "arguments": pieces[0]}}]
    calls += [{"index": 0, "id": "c", "function": {"arguments": p} | repeated} for p in pieces[1:]]
    return play("chat", *[chunk(tool_calls=[call]) for call in calls], chunk("tool_calls"))


@pytest.mark.parametrize("repeated", [{}, {"name": "f"}])
def test_an_empty_object_ahead_of_the_arguments_is_dropped(repeated):
    outcome = fragments("{}", '{"a":', "1}", **repeated)
    assert (outcome.calls, streamed_calls(outcome)) == ([("f", {"a": 1})], {(0, "f"): '{"a":1}'})
    assert streamed_calls(fragments("{}")) == {(0, "f"): "{}"}


def test_calls_that_share_an_id_stay_two_unless_they_are_the_same_call():
    assert fragments('{"a":1}', '{"a":2}', name="f").calls == [("f", {"a": 1}), ("f", {"a": 2})]
    assert fragments("{}", "{}", name="f").error.kind == "transient"


@every_api
@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{}{"a": 1}', {"a": 1}),
        ('{"a": "b\n\tc"}', {"a": "b\n\tc"}),
        ('{}{"a": 1', None),
        ('{"a": 1}{"a": 2}', None),
    ],
)
def test_arguments_with_one_reading_are_accepted(api, text, arguments):
    (call,) = play(api, *wire.events(api, Say(calls=[Call("f", text)]))).reply.content
    assert (None if call.malformed else call.arguments) == arguments


def test_arguments_that_come_whole_or_late_are_told_once():
    item = {"type": "function_call", "call_id": "c", "name": "f"}
    outcome = play(
        "responses",
        {"type": "response.output_item.added", "item": item},
        {"type": "response.function_call_arguments.delta", "delta": '{"a"'},
        {"type": "response.output_item.done", "item": item | {"arguments": '{"a":1}'}},
        {"type": "response.completed"},
    )
    assert streamed_calls(outcome) == {(0, "f"): '{"a":1}'}
    whole = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
    assert streamed_calls(play("anthropic", *message("tool_use", (whole,)))) == {
        (0, "f"): '{"a":1}'
    }


def message(stop_reason, *blocks):
    yield {"type": "message_start", "message": {"usage": {"input_tokens": 10}}}
    for index, (block, *deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
    delta = {"stop_reason": stop_reason}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 2}}
    yield {"type": "message_stop"}


@every_api
def test_a_reply_has_the_model_and_id_that_the_response_reported(api):
    named = {"id": "r1", "model": "m-2026"}
    events = {
        "chat": [{"id": "", "model": "", "choices": []}, chunk("stop", content="a") | named],
        "responses": [{"type": "response.completed", "response": named}],
        "anthropic": [{"type": "message_start", "message": named}, *message("end_turn")],
    }
    reply = play(api, *events[api]).reply
    assert (reply.response_id, reply.model) == ("r1", "m-2026")
    odd = json.loads(json.dumps(events[api]).replace('"r1"', "7"))
    assert play(api, *odd).reply.response_id == ""
