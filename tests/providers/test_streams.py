"""What holds for a stream in every protocol."""

import asyncio
import gzip
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rho_fsm import limits
from rho_fsm.base.text import mend
from rho_fsm.messages import NO_USAGE, Usage
from tests.providers.rig import ask, assistant, collect, every_api, play, playing
from tests.support import wire
from tests.support.server import Call, Raw, Say, Server

pytestmark = every_api

FULL = Say(["Hel", "lo"], thinking=["Hm", "m"], calls=[Call("f", {"a": 1}), Call("g", {"b": "é"})])


def test_text_thinking_calls_and_usage_arrive(api):
    with Server(FULL) as server:
        outcome = ask(server.provider(api))
    assert [delta.text for delta in outcome.deltas if delta.kind == "text"] == ["Hel", "lo"]
    assert outcome.said("thinking") == "Hmm"
    assert outcome.calls == [("f", {"a": 1}), ("g", {"b": "é"})]
    assert '{"a": 1}' in outcome.said("other")
    assert (outcome.reply.usage, outcome.reply.truncated) == (Usage(10, 5), False)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_only_cr_and_lf_end_a_line(api, line_end):
    text = "a\u2028b\u2029c\x85d😀"
    data = b"".join(wire.events(api, Say("TEXT"))).replace(b"TEXT", text.encode())
    data = b"\xef\xbb\xbf" + data.replace(b"\n", line_end)
    for chunks in ([data], [bytes([byte]) for byte in data]):
        assert assistant(*play(api, *chunks).reply.content).text == text


def test_every_legal_framing_is_read(api):
    data = b"".join(wire.events(api, Say("ok")))
    data = data.replace(b"data: {", b": note\nid: 7\nretry: 5\nx-new: field\ndata:{\ndata: ")
    noise = b"\n\n\ndata:\n\nevent: ping\ndata: alive\n\n"
    assert play(api, noise, data.rstrip()).reply.content[0].text == "ok"


def test_pings_and_unknown_events_yield_nothing(api):
    first, *rest = wire.events(api, Say("ok"))
    unknown = {"type": "news", "delta": [1], "index": "x"}
    assert play(api, first, wire.ping(api), unknown, *rest) == play(api, first, *rest)


def test_a_compressed_stream_is_read(api):
    data = gzip.compress(b"".join(wire.events(api, Say("ok"))))
    with Server(Raw([data], {"content-encoding": "gzip"})) as server:
        assert ask(server.provider(api)).reply.content[0].text == "ok"


def test_halves_of_a_surrogate_pair_pass_through(api):
    call = Call("f", '{"a": "\\udce9"}')
    outcome = play(api, *wire.events(api, Say(["\ud83d", "\ude00"], calls=[call])))
    assert mend(outcome.said("text")) == "😀"
    assert outcome.calls == [("f", {"a": "\ufffd"})]


@pytest.mark.parametrize("text", ["", " "])
def test_a_call_without_arguments_has_an_empty_object(api, text):
    (call,) = play(api, *wire.events(api, Say(calls=[Call("now", text)]))).reply.content
    assert (call.name, call.arguments, call.malformed) == ("now", {}, None)


@pytest.mark.parametrize("text", ["[1]", '"x"', '{"path":"build/ca', '{"a":NaN}', '{"a":1e999}'])
def test_arguments_that_are_no_object_spoil_only_their_call(api, text):
    bad, good = play(api, *wire.events(api, Say(calls=[Call("f", text), Call("g")]))).reply.content
    assert (bad.arguments, bool(bad.malformed), good.malformed) == ({}, True, None)


def test_the_output_cap_marks_the_reply_truncated(api):
    assert play(
        api, *wire.events(api, Say(calls=[Call("f", '{"a')], truncated=True))
    ).reply.truncated


@pytest.mark.parametrize("fault", ["cut", "end", "garble"])
def test_a_fault_anywhere_is_transient_unless_the_reply_is_whole(api, fault):
    count = len(wire.events(api, FULL))
    after_finish = {"chat": 2, "anthropic": 1}.get(api, 0) * (fault != "garble")
    script = [Say(**vars(FULL) | {fault: at}) for at in range(count)]

    async def ask_all(provider):
        return [await collect(provider) for _ in script]

    with Server(*script) as server:
        outcomes = asyncio.run(ask_all(server.provider(api)))
    assert {outcome.error.kind for outcome in outcomes[: count - after_finish]} == {"transient"}
    for outcome in outcomes[count - after_finish :]:
        assert (outcome.said("text"), len(outcome.calls)) == ("Hello", 2)


@pytest.mark.parametrize("damage", [(b"data:", b"dat@:"), (b"data: ", b""), (b"Hel", b"H\xffl")])
def test_damaged_text_is_never_skipped(api, damage):
    events = [e.replace(*damage) if b'"Hel"' in e else e for e in wire.events(api, FULL)]
    outcome = play(api, *events)
    assert outcome.error.kind == "transient" if outcome.error else outcome.said("text") == "Hello"


def test_an_error_sent_as_a_plain_200_is_sorted_like_any_other(api):
    body = json.dumps({"error": {"code": "insufficient_quota", "message": "spent"}}, indent=2)
    assert play(api, body.encode()).error.kind == "quota"


def test_text_before_an_error_in_the_same_chunk_is_yielded(api):
    start = b"".join(wire.events(api, Say("Hel"))[:3])
    outcome = play(api, start + b'event: error\ndata: {"error":{"type":"overloaded_error"}}\n\n')
    assert (outcome.said("text"), outcome.error.kind) == ("Hel", "transient")


def test_an_endless_event_is_refused(api):
    error = ask(playing(api, itertools.chain([b"data: "], itertools.repeat(b"x" * 2**16)))).error
    assert (error.kind, str(limits.SSE_EVENT_BYTES) in str(error)) == ("fatal", True)


def test_calls_are_limited(api):
    def outcome(count):
        return play(api, *wire.events(api, Say(calls=[Call("f", "")] * count)))

    assert len(outcome(limits.TOOL_CALLS).calls) == limits.TOOL_CALLS
    error = outcome(limits.TOOL_CALLS + 1).error
    assert (error.kind, "tool calls" in str(error)) == ("fatal", True)


def test_nesting_is_limited(api):
    def nested(depth):
        return play(
            api, *wire.events(api, Say(calls=[Call("f", '{"a":' * depth + "1" + "}" * depth)]))
        )

    assert nested(limits.JSON_DEPTH).calls
    deep_event = play(api, '{"x":' + "[" * 100_000)
    for outcome in (nested(limits.JSON_DEPTH + 1), nested(100_000), deep_event):
        assert (outcome.error.kind, "levels" in str(outcome.error)) == ("fatal", True)


SETTINGS = settings(max_examples=60, deadline=None, derandomize=True)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


@SETTINGS
@given(junk=st.binary(), start=st.integers(0, 3000), length=st.integers(0, 3000))
def test_any_bytes_give_a_reply_or_our_error(api, junk, start, length):
    data = b"".join(wire.events(api, FULL))
    outcome = play(api, data[:start], junk, data[start + length :])
    assert outcome.reply or outcome.error


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@SETTINGS
@given(st.data())
def test_any_values_in_any_order_give_a_reply_or_our_error(api, data):
    framed = [event for event in wire.events(api, FULL) if b"[DONE]" not in event]
    *events, last = [json.loads(event.partition(b"data: ")[2]) for event in framed]
    events = [*data.draw(st.just(events) | st.permutations(events)), last]
    for holder, key in data.draw(st.lists(st.sampled_from(list(places(events))), max_size=3)):
        holder[key] = data.draw(JSON)
    outcome = play(api, *map(json.dumps, events))
    assert outcome.reply or outcome.error


@pytest.mark.parametrize("usage", [None, (0, 0)])
def test_a_server_that_counts_nothing_gives_no_usage_and_no_cost(api, usage):
    data = b"".join(wire.events(api, Say("ok", usage=usage)))
    for stream in (data, data.replace(b'"usage": {', b'"usage": {"cost": 0, ')):
        assert play(api, stream).reply.usage is NO_USAGE
