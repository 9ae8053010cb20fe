"""A reload or a second tab has the whole conversation, and follows a run to its end."""

import threading

import pytest

pytestmark = pytest.mark.slow

DONE = ("success", "stop")


def until_asked(shop, tab, count=1):
    tab.until(lambda shown: len(shop.model.requests) >= count)


def is_following(shop, shown):
    return shown.statuses == ([200, 200] if shop.version else [200])


def test_a_second_tab_sees_the_reply_stream_and_follows_it_to_the_end(shop):
    first, second = shop.open(), shop.open()
    first.say("hello")
    shop.model.goes_on.clear()
    first.say("ship 1", waits=False)
    until_asked(shop, first, 2)
    second.do("reload", waits=False)
    last = ["user", "ship 1"] if shop.version == 6 else ["assistant", "Well, "]
    second.until(lambda shown: shown.lines[-1:] == [last] and is_following(shop, shown))
    shop.model.goes_on.set()
    shown = second.do("look")
    assert (shown.errors, shown.warnings, shown.ending in DONE) == ([], [], True)
    assert shown.lines == first.do("look").lines == shop.lines
    assert shop.ran == [1]


def test_a_run_outlasts_a_reload_if_leaving_does_not_stop_it(shop):
    shop.options["stop_on_disconnect"] = False
    shop.model.goes_on.clear()
    tab = shop.open()
    assert tab.say("ship 1", leaveAfter=0).errors
    tab.do("reload", waits=False)
    tab.until(lambda shown: is_following(shop, shown))
    shop.model.goes_on.set()
    shown = tab.do("look")
    assert (shown.lines, shown.lines[-1][1], shop.ran) == (shop.lines, "Well, Shipped 1", [1])


@pytest.mark.parametrize("prompt", ["pay 1", "ask 1"])
def test_a_tab_follows_a_run_outside_the_server_and_can_answer_what_it_waits_for(shop, prompt):
    """Only the session's file joins the two, as with another process."""
    shop.model.goes_on.clear()
    office = threading.Thread(target=shop.make_agent().run_sync, args=[prompt])
    office.start()
    tab = shop.open()
    until_asked(shop, tab)
    tab.do("reload", waits=False)
    tab.until(lambda shown: is_following(shop, shown))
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
