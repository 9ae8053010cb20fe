import asyncio
import itertools

import pytest

from tests.field.rig import every_api, is_summary, mostly_slow, quick, scene, tokens
from tests.support.server import Call, Say, overflow


async def read(size: int) -> str:
    return "word" * size


def worker(turns, calls=1, size=1000, usage=lambda request: None, window=8000):
    """A model that reads for that many turns, and rejects what does not fit its window."""
    turn = itertools.count()

    def reply(request):
        if tokens(request) > window:
            return overflow()
        if is_summary(request):
            return "Gist"
        if next(turn) >= turns:
            return Say("Done", usage=usage(request))
        return Say(calls=[Call("read", {"size": size})] * calls, usage=usage(request))

    return reply


@pytest.mark.parametrize(
    "usage",
    [lambda request: (tokens(request), 20), lambda request: None, lambda request: (0, 0)],
    ids=["true", "missing", "zero"],
)
def test_a_long_run_is_compacted_in_time_and_goes_on(usage):
    policy = quick(context_window=8000)
    with scene(default=worker(20, usage=usage), tools=[read], policy=policy) as s:
        assert s.run().text == "Done"
    assert {event.reason for event in s.only("compaction_start")} == {"threshold"}
    assert len(s.said("toolResult")) == 20


@pytest.mark.parametrize("keep", mostly_slow(950, 0, 350, 1900, 10**6))
@every_api
def test_a_cut_falls_between_whole_groups_with_no_later_user_message(api, keep):
    policy = quick(context_window=8000, keep_recent_tokens=keep)
    with scene(default=worker(8, 3, 300), api=api, tools=[read], policy=policy) as s:
        assert s.run().text == "Done"
    assert s.only("compaction")


def test_a_prompt_that_alone_passes_the_threshold_is_not_compacted_each_turn():
    settings = {"system": "rule" * 6200, "policy": quick(context_window=8000, keep_recent_tokens=1)}
    with scene(default=worker(10, size=10), tools=[read], **settings) as s:
        assert s.run().text == "Done"
    assert len(s.only("compaction")) == 1


def test_a_lasting_overflow_ends_in_an_error():
    with scene("Hi", default=lambda request: "Gist" if is_summary(request) else overflow()) as s:
        s.run()
        assert "context overflow" in s.run().error
    assert len(s.server.requests) == 4


def test_usage_from_before_a_compaction_is_ignored_also_after_a_reload(tmp_path):
    settings = {"policy": quick(context_window=8000), "session": tmp_path / "chat.jsonl"}
    script = Say("Large", usage=(7900, 5)), "Gist"
    with scene(*script, default=Say("Small", usage=None), **settings) as s:
        for text in "word" * 3000, "Two", "Three":
            assert s.run(text).reason == "done"
    assert [event.kept for event in s.only("compaction")] == [2]
    with scene("Small", **settings) as s:
        assert s.run().text == "Small"
    assert s.only("compaction_start") == []


@pytest.mark.parametrize("window", [8000, None])
@pytest.mark.parametrize("bulk", ["result", "thinking", "prompt"])
def test_the_summary_request_has_a_budget_of_its_own(bulk, window, tmp_path):
    path = tmp_path / "chat.jsonl"
    script = {
        "result": [Say(calls=[Call("read", {"size": 12_000})]), "Read"],
        "thinking": [Say("Hm", thinking="word" * 12_000)],
        "prompt": ["Read"],
    }[bulk]
    with scene(*script, tools=[read], session=path) as s:
        s.run("word" * 30_000 if bulk == "prompt" else "Go")
    with scene("Fine", session=path) as s:
        s.run("And this")
    policy = quick(context_window=window)
    model = worker(0, usage=lambda request: (tokens(request), 1))
    with scene(default=model, tools=[read], session=path, policy=policy) as s:
        asyncio.run(s.agent.compact()) if window else s.run()
        assert s.run().text == "Done"
    assert bulk == "thinking" or s.only("compaction")
    assert sum(map(is_summary, s.server.requests)) <= 4
