"""What the page is given. test_viewer.py opens it in a browser."""

import pytest

from tests.draw.rig import Trace, data_of, step
from tests.verify.traces import PI, SCENARIOS, our_trace


def cards(trace, *kinds):
    """The kind, label, status and duration of each card of those kinds."""
    return [
        (kind, label, status, took)
        for session in data_of(trace, partial=True)["sessions"]
        for kind, label, _, _, status, took, *_ in session["cards"]
        if kind in kinds
    ]


def statuses(trace, *kinds):
    return [f"{kind} {status}" for kind, _, status, _ in cards(trace, *kinds)]


def test_cards_cover_each_attempt_wait_approval_and_call():
    kinds = ("run", "turn", "model", "wait", "tool", "approval", "compaction")
    assert [each.removesuffix(" done") for each in statuses(our_trace("tour"), *kinds)] == [
        *("run", "turn", "model failed", "wait", "model", "tool", "tool"),
        *("turn", "model", "approval approved", "tool"),
        *("turn", "model failed", "compaction", "model", "turn", "model"),
    ]


def test_a_call_that_a_later_run_tells_of_again_has_one_card():
    found = statuses(our_trace("pause_and_recovery"), "tool", "approval")
    assert sorted(found) == ["approval approved", "tool done", "tool done"]


def test_calls_that_were_denied_interrupted_or_never_run_are_told_apart():
    assert set(statuses(our_trace("denial_and_notices"), "tool")) == {"tool denied", "tool not run"}
    assert set(statuses(our_trace("stops"), "tool")) == {"tool interrupted", "tool not run"}


def test_what_a_crash_left_open_gets_no_duration_from_the_next_run():
    crashed = Trace().run("Go", [step("slow")]).until("tool_execution_start")
    left = cards(crashed + Trace().run("Again"), "run", "turn", "tool")[:3]
    assert [(status, took) for *_, status, took in left] == [("unfinished", "")] * 3


def test_a_call_that_never_started_has_a_card():
    trace = Trace().run("Go", [step("slow")]).until("tool_execution_start")[:-1]
    assert cards(trace, "tool") == [("tool", "slow()", "not started", "")]


@pytest.mark.parametrize("took", [-1, 10**400], ids=["negative", "huge"])
def test_an_impossible_duration_is_left_out(took):
    assert cards(Trace().run("Go", [step("f", took=took)]), "tool") == [("tool", "f()", "done", "")]


def test_pis_usage_is_shown():
    facts = [dict(card[6]) for card in data_of(PI["pi-two-tools"])["sessions"][0]["cards"]]
    assert any("tokens in" in each.get("Usage", "") for each in facts)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_trace_that_lacks_or_repeats_any_one_event_is_still_shown(name):
    trace = our_trace(name)
    for index in range(0, len(trace), 1 + len(trace) // 40):
        for copies in (0, 2):
            broken = trace[:index] + [trace[index]] * copies + trace[index + 1 :]
            sessions = data_of(broken)["sessions"]
            assert sum(len(session["rows"]) for session in sessions) == len(broken)
            for session in sessions:
                assert all(0 <= c[2] <= c[3] < len(session["rows"]) for c in session["cards"])
