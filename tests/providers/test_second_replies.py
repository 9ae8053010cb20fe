"""A gateway that retries in mid-stream must not make one reply, and two payments, out of two."""

import json

import pytest

from tests.providers.rig import every_api, play
from tests.support import wire
from tests.support.server import Call, Say

PAY = Say("Paying.", calls=[Call("pay", {"cents": 5})])


def reply(api, say, serial, reply_id=None):
    """The events of a reply as data, with `reply_id` where its protocol puts one."""
    frames = [frame.partition(b"data: ")[2] for frame in wire.events(api, say, serial)]
    events = [json.loads(frame) for frame in frames if frame.startswith(b"{")]
    for event in events if reply_id else ():
        (event if api == "chat" else event.get("message") or event.get("response") or {}).update(
            id=reply_id
        )
    return events


def unfinished(api, events):
    return events[: -1 if api == "responses" else -2]


def is_transient(outcome):
    return outcome.reply is None and outcome.error.kind == "transient"


@every_api
@pytest.mark.parametrize("ids", [("a", "b"), ("a", "a"), (None, None)])
@pytest.mark.parametrize("serial", [0, 1], ids=["same call id", "new call id"])
def test_a_reply_that_starts_over_after_a_call_is_a_transient_failure(api, ids, serial):
    first = unfinished(api, reply(api, PAY, 0, ids[0]))
    assert is_transient(play(api, *first, *reply(api, PAY, serial, ids[1])))


@every_api
def test_a_new_reply_at_any_point_is_never_merged(api):
    first, second = unfinished(api, reply(api, PAY, 0, "a")), reply(api, PAY, 1, "b")
    alone = play(api, *second).reply.content
    for count in range(1, len(first)):
        outcome = play(api, *first[:count], *second)
        assert is_transient(outcome) or outcome.reply.content == alone, count


@every_api
def test_a_call_that_is_sent_twice_is_a_transient_failure(api):
    call = Call("pay", {"cents": 5}, "call_1")
    assert is_transient(play(api, *wire.events(api, Say(calls=[call, call]))))


@every_api
def test_two_equal_calls_with_their_own_ids_are_two_calls(api):
    assert len(play(api, *reply(api, Say(calls=[*PAY.calls] * 2), 0, "a")).calls) == 2


@every_api
def test_a_repeated_first_event_is_harmless(api):
    events = reply(api, PAY, 0, "a")
    assert play(api, events[0], *events) == play(api, *events)


@pytest.mark.parametrize("role", [{}, {"role": "assistant"}])
def test_a_chat_server_may_give_each_chunk_a_new_id_and_the_role(role):
    events = reply("chat", Say(["a", "b"], calls=[Call("f"), Call("g")]), 0)
    for number, event in enumerate(events[:-1]):
        event["id"] = f"chunk{number // 2}"
        event["choices"][0]["delta"] |= role
    assert play("chat", *events).calls == [("f", {}), ("g", {})]


def test_streamed_calls_that_the_final_response_lacks_are_a_transient_failure():
    first, (_, *second) = reply("responses", PAY, 0)[:-1], reply("responses", PAY, 1)
    second[-1]["response"]["output"] = [second[-2]["item"]]
    assert is_transient(play("responses", *first, *second))
