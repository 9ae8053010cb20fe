"""What the stream of events looks like."""

import asyncio
import heapq
import itertools
from types import SimpleNamespace

import pytest

from rho_fsm import ToolContext, ToolOutput, events
from rho_fsm.messages import Thinking, Usage
from rho_fsm.model import ProviderError
from rho_fsm.peer import _frames, _updates, wire
from rho_fsm.testing import assert_valid, call
from tests.peer.rig import FOREVER, on_loop, served, until

DISCARDED = wire.MessageEnd(wire.Assistant([], "aborted"))


def before(client, kind):
    stream = [event for _, event in client.seen]
    return stream[stream.index(client.of(kind)[0]) - 1]


@on_loop
async def test_a_discarded_message_is_closed_before_retrying_and_compaction():
    script = [["half", ProviderError("cut", "transient")], "whole " * 50]
    async with served(*script, ProviderError("long", "overflow")) as client:
        await client.submit("one")
        await client.submit("two")
        assert client.of(wire.Retrying) == [wire.Retrying(1, 4, "cut")]
        assert before(client, wire.Retrying) == before(client, wire.Compaction) == DISCARDED
        assert len(client.of(wire.MessageStart)) == len(client.of(wire.MessageEnd))


@on_loop
async def test_a_turn_without_a_reply_ends_with_an_empty_message():
    async with served(ProviderError("busy", "transient", retry_after=50)) as client:
        run = client.submit("go")
        await client.next(wire.Retrying)
        client.cancel()
        await run
        assert client.of(wire.TurnEnd) == [wire.TurnEnd(DISCARDED.message)]


@on_loop
async def test_messages_and_tool_details_take_the_protocols_form():
    async def patch(ctx: ToolContext) -> ToolOutput:
        ctx.update({"done": 1})
        return ToolOutput("patched", details={"diff": "+x", "path": 7})

    reply = [Thinking("hm"), "so", call("patch"), Usage(3, 4, cache_read=5)]
    async with served(reply, tools=[patch]) as client:
        await client.submit("go")
        _, asked, result, _ = (await client.get_history()).messages
        blocks = [
            wire.Thinking("hm"),
            wire.Text("so"),
            wire.ToolCall(result.tool_call_id, "patch", {}),
        ]
        assert asked == wire.Assistant(blocks, "tool_use", wire.Usage(3, 4, 5), "m")
        assert client.of(wire.ToolExecutionUpdate)[0].partial == '{"done":1}'
        [end] = client.of(wire.ToolExecutionEnd)
        assert (end.output, end.diff, end.path) == ("patched", "+x", None)


@on_loop
async def test_native_events_come_in_place_of_the_translated():
    async with served("a b c", events="native") as client:
        assert await client.submit("go") == wire.Stopped("stop")
        native = [event.event for _, event in client.seen]
        assert_valid(native)
        assert [each["delta"] for each in native if "delta" in each] == ["a", " b", " c"]


@on_loop
async def test_words_before_a_silence_are_shown():
    async with served(["one two three", FOREVER]) as client:
        await client.wake("go")
        await until(lambda: len(client.of(wire.MessageUpdate)) > 1)
        shown = [update.message.content[0].text for update in client.of(wire.MessageUpdate)]
        assert shown[0] == "one"
        whole = [wire.Text("one two three")]
        await until(lambda: client.of(wire.MessageUpdate)[-1].message.content == whole)


class Clock:
    def __init__(self):
        self.now, self._timers, self._serial = 0.0, [], itertools.count()

    def time(self):
        return self.now

    def call_later(self, delay, callback):
        heapq.heappush(self._timers, (self.now + delay, next(self._serial), callback))
        return SimpleNamespace()

    def pass_by(self, seconds):
        end = self.now + seconds
        while self._timers and self._timers[0][0] <= end:
            self.now, _, callback = heapq.heappop(self._timers)
            callback()
        self.now = end


def updates_for(monkeypatch, delta, count, gap):
    clock, sent = Clock(), []
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: clock)
    updates = _updates.UpdateThrottle("model", sent.append)
    for _ in range(count):
        updates.add(events.MessageUpdate("text", delta))
        clock.pass_by(gap)
    return sent


@pytest.mark.parametrize("gap", [0.0001, 0.02, 5])
@pytest.mark.parametrize("delta", ["x", "語 "])
def test_updates_are_linear_in_the_reply_at_any_pace(monkeypatch, delta, gap):
    sent = updates_for(monkeypatch, delta, 20_000, gap)
    frames = [_frames.frame(_frames.body_of(update), id=99_999, session="root") for update in sent]
    size = 20_000 * len(delta.encode())
    assert sum(map(len, frames)) < 17 * size  # message_end and turn_end add one copy each.
    assert len(sent[-1].message.content[0].text.encode()) > 0.85 * size


def test_a_short_reply_is_shown_word_by_word(monkeypatch):
    assert len(updates_for(monkeypatch, "word ", 80, 0.1)) == 80


def test_a_frame_holds_nothing_that_a_terminal_or_a_line_reader_obeys():
    text = "\x1b[2J\x9b\x7f\u2028\u202e é"
    body = _frames.body_of(wire.Error(text))
    assert body.decode().isprintable()
    assert _frames.Line(body).parse()["message"] == text
    assert _frames.Line(_frames.body_of(wire.Error("\ud800"))).parse()["message"] == "\ufffd"
