"""A reload or a second tab has the whole conversation, and follows a run to its end."""

import asyncio
import threading
import time

import pytest

from rho_fsm.verify import check_trace
from tests.web.tabs import eventually, with_the_lowest_ai

pytestmark = pytest.mark.slow

DONE, PAUSED = ("success", "stop"), ("interrupt", "tool-calls")
each_protocol = pytest.mark.parametrize("shop", [None, 7], indirect=True)


def test_a_second_tab_sees_the_reply_stream_and_follows_it_to_the_end(shop):
    first, second = shop.open(), shop.open()
    first.say("hello")
    shop.begin(first, text="ship 1")
    second.do("reload", waits=False)
    last = ["user", "ship 1"] if shop.version == 6 else ["assistant", "Well, "]
    second.until(lambda shown: shown.lines[-1:] == [last] and shop.is_following(shown))
    shop.model.goes_on.set()
    shown = second.do("look")
    assert (shown.errors, shown.warnings, shown.ending in DONE) == ([], [], True)
    assert shown.lines == first.do("look").lines == shop.lines
    assert shop.ran == [1]


def follows_to(shop, tab, last_line, **reload):
    tab.do("reload", waits=False, **reload)
    tab.until(shop.is_following)
    shop.model.goes_on.set()
    shown = tab.do("look")
    assert (shown.errors, shown.warnings, shown.ending in (*DONE, *PAUSED)) == ([], [], True)
    assert (shown.lines, shown.lines[-1][1]) == (shop.lines, last_line)
    assert check_trace(shop.store).ok
    return shown


@with_the_lowest_ai
@pytest.mark.parametrize("command", ["say", "regenerate"])
def test_a_reload_while_the_model_streams_follows_the_run_to_its_end(shop, command):
    tab = shop.open()
    tab.say("hello" if command == "say" else "ship 1")
    shop.begin(tab, command, text="ship 1")
    follows_to(shop, tab, "Well, Shipped 1")
    assert (shop.ran, len(shop.model.requests)) == ([1], 3)


@pytest.mark.parametrize(
    ("prompt", "last_line", "waits"),
    [("ship 1", "Well, Shipped 1", []), ("locate 1", "Well, yes.", ["result"])],
)
def test_a_page_that_is_back_only_after_the_reply_takes_the_run_up(shop, prompt, last_line, waits):
    tab = shop.open()
    shop.begin(tab, text=prompt)
    shop.stop(tab)
    shop.model.goes_on.set()
    shop.until_idle()
    assert shop.ran == []
    assert follows_to(shop, tab, last_line).waits == waits
    assert [request.messages[-1].text for request in shop.model.requests].count(prompt) == 1


def test_a_reload_while_a_tool_runs_follows_the_run_to_its_end(shop):
    async def ship(order: int) -> str:
        shop.model.goes_on.clear()
        shop.ran.append(order)
        await asyncio.to_thread(shop.model.goes_on.wait)
        return "Sent"

    shop.settings["tools"] = [ship]
    tab = shop.open()
    tab.say("ship 1", waits=False)
    eventually(lambda: shop.ran)
    follows_to(shop, tab, "Well, Sent")
    assert shop.ran == [1]


@each_protocol
def test_a_reload_that_reaches_another_process_takes_the_run_along(shop):
    tab, other = shop.open(), shop.other_process()
    shop.begin(tab, text="ship 1")
    follows_to(shop, tab, "Well, Shipped 1", url=other)
    assert (shop.ran, len(shop.model.requests), len(shop.lines)) == ([], 1, 4)


@each_protocol
def test_a_reply_that_outlasts_the_grace_period_is_asked_for_again_elsewhere(shop, monkeypatch):
    monkeypatch.setattr("rho_fsm.web._leaving.GRACE_SECONDS", 2)
    tab, other = shop.open(), shop.other_process()
    shop.begin(tab, text="ship 1")
    shown = tab.do("reload", url=other)
    assert (shown.errors, shown.lines, shown.lines[-1][1]) == ([], shop.lines, "Well, Shipped 1")
    assert len(shop.lines) == 4 and check_trace(shop.store).ok


@pytest.mark.parametrize("then", ["waits", "writes", "repeats"])
def test_nothing_runs_after_the_stop_button(shop, monkeypatch, then):
    if then == "waits":
        monkeypatch.setattr("rho_fsm.web._leaving.GRACE_SECONDS", 0.2)
    tab = shop.open()
    shop.begin(tab, text="ship 1")
    shop.stop(tab)
    if then == "writes":
        tab.say("hello", waits=False)
        eventually(lambda: len(shop.model.requests) == 2)
    shop.model.goes_on.set()
    shop.until_idle()
    time.sleep(0.2)
    tab.do("look")
    assert tab.do("postAgain" if then == "repeats" else "reload").errors == []
    assert (shop.ran, len(shop.model.requests)) == ([], 2 if then == "writes" else 1)


def test_the_stop_button_works_after_a_reload(shop):
    tab = shop.open()
    shop.begin(tab, text="ship 1")
    tab.do("reload", waits=False)
    tab.until(shop.is_following)
    shop.stop(tab)
    shop.model.goes_on.set()
    shop.until_idle()
    assert (shop.ran, len(shop.model.requests)) == ([], 1)


@pytest.mark.parametrize("prompt", ["pay 1", "ask 1"])
def test_a_tab_follows_a_run_outside_the_server_and_can_answer_what_it_waits_for(shop, prompt):
    """Only the session's file joins the two, as with another process."""
    shop.model.goes_on.clear()
    office = threading.Thread(target=shop.make_agent().run_sync, args=[prompt])
    office.start()
    tab = shop.open()
    eventually(lambda: shop.model.requests)
    tab.do("reload", waits=False)
    tab.until(shop.is_following)
    shop.model.goes_on.set()
    shown = tab.do("look")
    office.join()
    assert (shown.errors, shown.warnings, shown.waits) == ([], [], ["approval"])
    shown = tab.do("approve")
    assert ([line for line in shown.lines if line[0] != "nested"], shop.ran) == (shop.lines, [1])


@pytest.mark.parametrize("shop", [6, 7], indirect=True)
def test_there_is_nothing_to_resume_when_no_run_is_under_way(shop):
    tab = shop.open()
    for prompt in ("hello", "pay 1", "fail", None):
        shown = tab.do("resume")
        assert (shown.statuses, shown.errors) == ([204], [])
        if prompt:
            tab.say(prompt)


@pytest.mark.parametrize(("prompt", "answer"), [("pay 1", "approve"), ("locate 1", "give")])
def test_a_reload_has_what_waits_and_can_answer_it(shop, prompt, answer):
    tab = shop.open()
    tab.say("ship 2")
    before, after = tab.say(prompt), tab.do("reload")
    assert (after.lines, after.waits) == (before.lines, before.waits) and len(after.waits) == 1
    assert tab.do(answer, **({"text": "Lima"} if answer == "give" else {})).lines == shop.lines
    assert shop.lines[-1][1] in ("Well, Paid 1", "Well, Lima")


def test_a_finished_nested_agents_lines_outlast_a_reload_and_a_regeneration(shop):
    tab = shop.open()
    tab.say("tell 1")
    tab.say("ask 2")
    tab.do("reload")
    before = tab.do("approve").lines
    nested = [text for role, text in before if role == "nested"]
    assert nested == [
        *("Well, yes.", "Shipped 1", "Well, Shipped 1"),
        *("Well, yes.", "Paid 2", "Well, Paid 2"),
    ]
    assert tab.do("reload").lines == before
    tab.do("regenerate")
    assert tab.do("reload").lines == before


def test_a_nested_agent_that_a_back_office_finished_has_all_its_lines(shop):
    tab = shop.open()
    tab.say("ask 1")
    office = shop.make_agent()
    office.resume_sync({office.pending[0].id: True})
    lines = tab.do("reload").lines
    assert [text for role, text in lines if role == "nested"] == [
        "Well, yes.",
        "Paid 1",
        "Well, Paid 1",
    ]
