"""Failed requests, and streams that are cut, stalled or odd."""

import asyncio
import json

import pytest

from rho_fsm import to_json
from rho_fsm.sessions import FileStore
from tests.field.rig import counted, every_api, quick, scene
from tests.runtime.rig import on_loop, said, until, when
from tests.support import wire
from tests.support.server import Call, Drop, Fail, Raw, Say
from tests.support.wire import chunk, sse

CUT_OFF = '{"path":"build/ca'


@pytest.mark.parametrize(
    ("failure", "requests", "cause"),
    [
        (Fail(429, {"error": {"code": "insufficient_quota", "message": "spent"}}), 1, "spent"),
        (Fail(429, headers={"retry-after": 864000}), 1, "864000 s"),
        (Fail(503, "down"), 5, "down"),
    ],
)
def test_a_hopeless_request_is_given_up(failure, requests, cause):
    with scene(default=failure) as s:
        assert cause in s.run().error
    assert len(s.server.requests) == requests


@on_loop
async def test_a_short_wait_is_announced_and_kept():
    clock, times = asyncio.get_running_loop().time, []
    with scene(Fail(429, headers={"retry-after": 0.1}), "Fine") as s:
        for type in "retry", "message_update":
            when(s.agent, type, lambda event: times.append(clock()))
        await s.agent.run("Go")
    assert [event.delay_ms for event in s.only("retry")] == [100]
    assert times[1] - times[0] >= 0.1


def test_a_spent_quota_goes_to_the_fallback_for_that_run_only():
    spent = Fail(429, {"error": {"code": "insufficient_quota"}})
    with scene(spent, default="Fine", policy=quick(fallback_model="spare")) as s:
        assert s.run().text == s.run().text == "Fine"
    assert [request.body["model"] for request in s.server.requests] == ["m", "spare", "m"]


@every_api
@pytest.mark.parametrize("fault", ["cut", "end", "garble"])
def test_a_retried_reply_appears_once_and_its_tool_runs_once(api, fault):
    act, calls = counted()
    whole = [Call("act", {"path": "a"})]
    script = Say("Hel", calls=whole, **{fault: -4}), Say("Hello", calls=whole), "Done"
    with scene(*script, api=api, tools=[act]) as s:
        s.run()
    assert (s.said("assistant"), calls, len(s.only("retry"))) == (["Hello", "Done"], ["a"], 1)
    assert s.sent().count("Hel") == 1


@pytest.mark.parametrize("index", [{"index": 0}, {}])
def test_calls_that_share_an_index_both_run(index):
    act, calls = counted()
    functions = {id: {"name": "act", "arguments": json.dumps({"path": id})} for id in "ab"}
    chunks = [chunk(tool_calls=[{"id": id, "function": f} | index]) for id, f in functions.items()]
    with scene(Raw([sse(*chunks, chunk("tool_calls"), "[DONE]")]), "Done", tools=[act]) as s:
        s.run()
    assert calls == ["a", "b"]


def test_a_call_that_a_completed_response_never_finished_is_retried():
    act, calls = counted()
    events = wire.events("responses", Say(calls=[Call("act", CUT_OFF)]))
    with scene(Raw([*events[:-2], events[-1]]), "Fine", api="responses", tools=[act]) as s:
        assert s.run().text == "Fine"
    assert (calls, len(s.only("retry"))) == ([], 1)


@every_api
@pytest.mark.parametrize("truncated", [False, True])
def test_cut_off_arguments_never_run_and_are_replayed_as_valid_json(api, truncated):
    act, calls = counted()
    reply = Say(calls=[Call("act", CUT_OFF)], truncated=truncated)
    with scene(reply, "Done", api=api, tools=[act]) as s:
        assert s.run().text == "Done"
    assert calls == [] and s.only("tool_execution_end")[0].is_error


@every_api
def test_no_arguments_run_and_arguments_that_are_no_object_spoil_only_their_call(api):
    act, calls = counted()
    reply = Say(calls=[Call("act", text) for text in ("[1]", "", '"x"')], usage=None)
    with scene(reply, "Done", api=api, tools=[act]) as s:
        assert s.run().text == "Done"
    results = s.only("turn_end")[0].tool_results
    assert (calls, [entry.message.is_error for entry in results]) == ([""], [True, False, True])


@every_api
def test_calls_with_one_id_are_told_apart(api):
    act, calls = counted()
    replies = [Say(calls=[Call("act", {"path": path}, id="same")]) for path in "ab"]
    with scene(*replies, "Done", api=api, tools=[act]) as s:
        assert (s.run().text, calls) == ("Done", ["a", "b"])


def test_responses_calls_run_without_indexes():
    act, calls = counted()
    events = wire.events("responses", Say(calls=[Call("act", {"path": path}) for path in "ab"]))
    bare = [json.loads(event.partition(b"data: ")[2]) for event in events]
    bare = [{key: event[key] for key in event.keys() - {"output_index"}} for event in bare]
    with scene(Raw([sse(*bare)]), "Done", api="responses", tools=[act]) as s:
        assert (s.run().text, calls) == ("Done", ["a", "b"])


@every_api
@on_loop
async def test_keep_alives_do_not_hide_a_stalled_stream(api):
    policy = quick(stream_idle_timeout=0.1, max_retries=99)
    with scene(
        Say(["Hel", "lo"], stall=-4, pings=True), default="Fine", api=api, policy=policy
    ) as s:
        assert (await s.agent.run("Go")).text == "Fine"
        await until(lambda: s.server.open_connections == 1)  # The one kept for the next request.
    assert "stalled" in s.only("retry")[0].error


def test_a_kept_connection_that_the_server_closes_costs_no_retry():
    act, _ = counted()
    with scene(Say(calls=[Call("act")]), Drop(), "Done", tools=[act]) as s:
        assert s.run().text == "Done"
    assert s.only("retry") == []


def test_unicode_separators_survive_the_stream_and_the_session(tmp_path):
    text, path = "a\u2028b\u2029c\x85d", tmp_path / "chat.jsonl"
    body = f"data: {json.dumps(chunk('stop', content=text), ensure_ascii=False)}\n\n".encode()
    with scene(Raw([bytes([byte]) for byte in body]), session=path) as s:
        s.run()
    with scene("Fine", session=path) as s:
        s.run()
    assert s.said("assistant")[0] == text and text in s.sent()


@every_api
def test_split_surrogates_are_joined_and_lone_ones_replaced(api, tmp_path):
    def listing() -> str:
        return "caf\udce9"

    path = tmp_path / "chat.jsonl"
    reply = Say(["a\ud83d", "\ude00b\ud83d"], calls=[Call("listing")])
    with scene(reply, "Done", api=api, tools=[listing], session=path, system="\udc80") as s:
        assert s.run("Go \udce9").text == "Done"
    stored = FileStore(path).load()
    assert said(stored, "toolResult") == ["caf\ufffd"] and "a😀b\ufffd" in s.sent()
    assert json.dumps([to_json(event) for event in s.events], ensure_ascii=False).encode()
    assert s.only("retry") == []


def test_updates_carry_only_their_delta():
    with scene(Say(["abcd"] * 2000)) as s:
        assert len(s.run().text) == 8000
    [update] = {json.dumps(to_json(event)) for event in s.only("message_update")}
    assert json.loads(update) == {"type": "message_update", "kind": "text", "delta": "abcd"}
