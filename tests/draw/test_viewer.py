"""The page in Chromium."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rho_fsm import Agent, rules, to_json, tool
from rho_fsm.answers import Approve
from rho_fsm.messages import ToolCall
from rho_fsm.testing import ScriptedProvider
from tests.draw.rig import Trace, haystack, nested, refused, step
from tests.verify.traces import MARKUP, SESSION, encoded, markup, our_trace, pi_trace, record

pytestmark = pytest.mark.slow

MANY_LINES = "\n".join(f"line {number}" for number in range(200))


def press(tab, *keys):
    """The chosen line, and the phase that is lit."""
    for key in keys:
        tab.keyboard.press(key)
    line = tab.locator('.row[aria-selected="true"] .line').text_content()
    return int(line), tab.locator(".lit").text_content()


def pane(tab):
    """Each fact and section of the detail pane, by its title."""
    titles = tab.locator("#detail dt, #detail h3:has(+ pre)").all_text_contents()
    return dict(zip(titles, tab.locator("#detail dd, #detail pre").all_inner_texts(), strict=True))


def picked(tab):
    return tab.locator("#session option:checked").text_content()


def scrolled(tab):
    return tab.locator("#detail").evaluate("pane => pane.scrollTop")


def is_on_top(locator):
    """Whether a click in its middle, once it is scrolled to, would reach it."""
    return locator.evaluate(
        """it => {
            const { x, y, width, height } = it.getBoundingClientRect();
            scrollBy(0, y + height / 2 - innerHeight / 2);
            const middle = it.getBoundingClientRect().y + height / 2;
            return document.elementFromPoint(x + width / 2, middle) === it;
        }"""
    )


def test_the_keyboard_steps_through_events_and_lights_their_phases(show):
    trace = our_trace("tour")
    tab = show(trace)
    assert press(tab, "ArrowUp") == (1, "idle")
    assert press(tab, "ArrowDown") == (2, "turn_start")
    assert press(tab, *["ArrowDown"] * 5) == (7, "streaming")
    assert pane(tab)["Reply so far"] == "Let me"
    assert press(tab, "ArrowLeft", "ArrowRight") == (8, "retrying")
    assert tab.get_attribute(".taken", "data-edge") == "streaming retrying"
    assert press(tab, "]")[1] == "turn_start"
    assert press(tab, "End", "ArrowDown") == (len(trace), "ended")
    assert tab.text_content("#verdict") == "No violations"


def test_parallel_tools_overlap_on_lanes_of_their_own_and_a_click_goes_there(show):
    tab = show(pi_trace("pi-two-tools"))
    first, second = [span.bounding_box() for span in tab.locator(".span.tool").all()]
    assert first["y"] < second["y"] and first["x"] < second["x"] < first["x"] + first["width"]
    tab.locator(".span.tool").first.click()
    assert press(tab) == (23, "tools_running")


def test_a_violation_is_marked_and_found_in_whichever_session(show):
    first, wrong = our_trace("fallback"), our_trace("tour")
    tab = show(first + wrong[:7] + wrong[8:])
    assert tab.text_content("#verdict") == "1 violation"
    assert press(tab, "v")[0] == len(first) + 8
    assert "message-brackets: expected" in tab.inner_text("#violation")
    assert tab.locator(".row.wrong").count() == tab.locator(".mark").count() == 1
    assert press(tab, "s")[0] == 1


def test_markup_stays_text(show):
    trace = [event | {"session_id": MARKUP[0]} for event in record(markup)]
    tab = show(trace, title=MARKUP[0])
    assert tab.text_content("#title") == MARKUP[0]
    assert MARKUP[0] in tab.text_content("#rows")
    for _ in trace:
        press(tab, "j")
        assert tab.locator("img, b:not(.chip b)").count() == 0
    tab.fill("#search", MARKUP[2])
    tab.reload()
    assert tab.input_value("#search") == MARKUP[2]


def test_one_failed_call_is_found_among_fifty_thousand_events(show):
    trace = haystack()
    (line,) = [line for line, event in enumerate(trace, 1) if event.get("is_error")]
    assert len(trace) >= 50_000
    tab = show(trace)
    assert tab.text_content("#failures") == "1 failed call"
    options = tab.locator("#session option").all_text_contents()
    assert ["failed call" in option for option in options] == [False, True, False]

    assert press(tab, "f")[0] == line
    assert picked(tab).startswith("2. Refund order 0")
    assert pane(tab)["Result"] == "Card declined"
    press(tab, "Home", "a")  # A whole session, in which the call is far narrower than a pixel.
    bar = tab.locator(".span.tool.bad")
    assert is_on_top(bar)
    bar.click()
    assert pane(tab)["Result"] == "Card declined"
    assert tab.locator("*").count() < 4_000

    press(tab, "s", "/")
    tab.keyboard.type('"CARD declined" -message_ -turn_end')
    assert tab.text_content("#size") == f"1 of {len(trace):,} events"
    assert press(tab)[0] == line
    press(tab, "Escape", "s")
    tab.click("text=Failed calls 1")
    assert press(tab)[0] == line and tab.locator(".row").count() == 1


def test_search_finds_other_scripts_quotes_and_text_that_came_in_pieces(show):
    tab = show(Trace().run("Grüße", [step("say", 'a "b" (c\\d')], answer="Good bye now"))
    for text, kind in [("GRÜ", "message_start"), ('"good bye"', "message_end")]:
        tab.fill("#search", text)
        assert tab.locator(".row .type").first.text_content() == kind
    tab.fill("#search", "(c\\d tool_exec")
    assert tab.locator(".row .type").all_text_contents() == ["tool_execution_end"]
    tab.fill("#search", "nowhere")
    assert tab.is_visible("text=No event matches.")
    assert press(tab, "Enter", "j", "End", "t", "Escape")[1] == "tools_running"


@pytest.mark.parametrize("by_keyboard", [False, True])
def test_a_call_shows_its_arguments_result_duration_and_usage_together(show, by_keyboard):
    tab = show(Trace().run("Go", [step("lookup", "Shipped", took=1234, order_id="7")]))
    usage = "1,200 tokens in, 34 out, $0.0125"
    press(tab, "m") if by_keyboard else tab.locator(".span.model").first.click()
    assert pane(tab).items() >= {
        ("Duration", "40 ms"),
        ("Usage", usage),
        ("Reply", "Let me look."),
        ("Call 1: lookup", '{\n  "order_id": "7"\n}'),
    }
    press(tab, "t") if by_keyboard else tab.click(".span.tool")
    assert pane(tab).items() >= {
        ("Arguments", '{\n  "order_id": "7"\n}'),
        ("Result", "Shipped"),
        ("Duration", "1.23 s"),
        ("Usage of its turn", usage),
    }


@pytest.mark.parametrize("depth", [0, 1])
def test_numbers_and_the_order_of_keys_are_as_in_the_trace(show, depth):
    written = '{"id": 9007199254740993, "10": 1.0, "2": 2.5, "price": 1.10, "e": 1E3, "s": "{,:"}'
    trace = Trace("child").run("Go", [step("pay", details={"a": 1}, a=1)])
    if depth:
        trace = Trace().run("Go", [step("clerk", progress=trace)])
    tab = show(encoded(trace).replace(b'{"a": 1}', written.encode()))
    press(tab, *["s"] * depth, "t")
    for title in ("Arguments", "Details", "Event"):
        assert written.replace(" ", "") in "".join(pane(tab)[title].split())


def test_a_call_that_never_ended_is_marked_and_has_no_duration(show):
    trace = Trace().run("Go", [step("first"), step("second")])
    cut = trace.until("tool_execution_end")[:-1]  # The second call's start is the last event.
    for events in (cut, cut + Trace().run("After the crash")):
        tab = show(events, partial=True)
        bars = tab.locator(".span.tool.open").all()
        assert [bar.get_attribute("title") for bar in bars] == [
            "first(), unfinished",
            "second(), unfinished",
        ]
        bars[1].click()
        assert pane(tab)["Status"] == "unfinished" and "Duration" not in pane(tab)


def test_thinking_is_set_apart_and_a_result_keeps_its_lines(show):
    trace = Trace().run("Go", [step("read", "one\n  two\nthree")], thinking="Hm, well.")
    tab = show(trace)
    press(tab, "m")
    assert (pane(tab)["Thinking"], pane(tab)["Reply"]) == ("Hm, well.", "Let me look.")
    press(tab, "k", "k")
    assert (pane(tab)["Thinking so far"], pane(tab)["Reply so far"]) == ("Hm, well.", "Let me ")
    press(tab, "t")
    assert pane(tab)["Result"] == "one\n  two\nthree"


def test_arrow_keys_scroll_the_focused_pane_and_a_new_selection_starts_at_its_top(show):
    tab = show(Trace().run("Go", [step("read", MANY_LINES)]))
    here = press(tab, "t")
    assert press(tab, "Enter", "ArrowDown", "PageDown") == here
    tab.wait_for_timeout(400)  # Scrolling is animated.
    assert scrolled(tab) > 0
    assert press(tab, "Escape", "ArrowDown")[0] == here[0] + 1
    assert pane(tab)["Result"] == MANY_LINES and scrolled(tab) == 0


def test_back_forward_and_a_reload_keep_the_place(show):
    first, second = Trace("a").run("First"), Trace("b").run("Second", [step("read")])
    tab = show(first + second)
    start = press(tab, "j", "j")
    tab.select_option("#session", index=1)
    tab.locator("#events").focus()
    there = press(tab, "t")
    tab.reload()
    assert press(tab) == there and picked(tab).startswith("2. Second")
    tab.go_back()
    assert press(tab) == start and picked(tab).startswith("1. First")
    tab.go_forward()
    tab.fill("#search", "read")
    tab.goto("about:blank")
    tab.go_back()
    assert press(tab) == there and picked(tab).startswith("2. Second")
    assert tab.input_value("#search") == "read"


def test_a_held_key_still_leaves_its_place_in_the_address(show):
    tab = show(haystack(1_000))
    press(tab, *["j"] * 250)
    tab.wait_for_url("**#session=1&event=251")


@pytest.mark.parametrize(("width", "height"), [(640, 400), (375, 667), (1280, 720)])
def test_small_windows_and_sixteen_parallel_calls_are_usable(show, width, height):
    tab = show(Trace().run("Go", [step("fetch", page=number) for number in range(16)]))
    tab.set_viewport_size({"width": width, "height": height})
    tab.reload()
    bars = tab.locator(".span.tool").all()
    assert len({bar.bounding_box()["y"] for bar in bars}) == 16
    assert all(is_on_top(bar) and bar.bounding_box()["height"] >= 14 for bar in bars)
    for part in ("#events", "#detail"):
        box = tab.locator(part).bounding_box()
        assert box["height"] >= 200 and box["width"] >= 280
    assert tab.evaluate("document.documentElement.scrollWidth") == width


def test_a_torn_last_line_is_shown(show):
    trace = Trace().run("Go", [step("read")]).until("tool_execution_end")
    tab = show(encoded(trace)[:-90], partial=True)
    assert tab.text_content("#notes") == f"Line {len(trace)}, the last, is incomplete."
    assert press(tab, "End")[0] == len(trace)
    assert '"type": "tool_execution_end"' in pane(tab)["Event"]


def test_a_fault_in_a_retried_run_of_pi_is_one_violation(show):
    run = pi_trace("pi-two-tools")
    retry = {"type": "auto_retry_start", "attempt": 1, "maxAttempts": 2, "delayMs": 5}
    ending = {"type": "auto_retry_end", "success": True, "attempt": 1}
    tab = show([*run, retry, *run[:1], *run[2:], ending])
    assert tab.text_content("#verdict") == "1 violation"


def test_a_refused_call_names_its_rule_and_is_not_a_failure(show):
    tab = show(Trace().run("Go", [refused("refund", "look up first", order_id="7")]))
    tab.click("text=Refused 1")
    assert pane(tab).items() >= {("Status", "refused"), ("Refused by the rule", "look up first")}
    assert tab.text_content("#failures") == "No failed calls"


def test_sub_agents_are_reached_from_their_calls_and_lead_back(show):
    tab = show(nested())
    press(tab, "t")
    tab.click("#detail >> text=sub-agent: Find the invoice")
    assert picked(tab).startswith("2. sub-agent: Find the invoice")
    press(tab, "f")
    assert pane(tab)["Result"] == "No file"
    tab.click("#detail >> text=clerk()")
    assert picked(tab).startswith("2.") and pane(tab)["Sub-agent"].endswith("Open the file")


def test_a_session_is_shown_with_its_decisions_and_without_durations(show):
    lines = [json.loads(line) for line in SESSION.read_text().splitlines()]
    call = {"toolCallId": "call_00000010_1"}
    for kind, data in [
        ("rho.approval_request", call | {"needs": "approval", "rule": "ask first"}),
        ("rho.approval", call | {"approved": True, "by": "lead", "arguments": {"path": "y"}}),
        ("rho.tool_start", call),
    ]:
        place = {"id": kind, "parentId": lines[-1]["id"]}
        lines.append(lines[-1] | place | {"customType": kind, "data": data})
    tab = show(lines)
    assert "A session keeps no durations" in tab.text_content("#notes")
    press(tab, "End")
    assert pane(tab).items() >= {
        ("Status", "unfinished"),
        ("Decision", "approved by lead, with edited arguments"),
        ("Asked by the rule", "ask first"),
        ("Arguments", '{\n  "path": "y"\n}'),
        ("The model's arguments", '{\n  "path": "x"\n}'),
    }
    press(tab, "T")
    assert pane(tab)["Result"] == "5" and "Duration" not in pane(tab)


def test_a_failed_run_is_in_the_header_and_nothing_there_is_green(show):
    trace = Trace().run("Go")
    trace[-2]["error"], trace[-1]["reason"] = "The budget is spent.", "error"
    tab = show(trace)
    colors = tab.locator("#troubles button").evaluate_all(
        "all => all.map(each => getComputedStyle(each).color)"
    )
    assert "rgb(4, 120, 87)" not in colors
    assert tab.text_content("#failed-runs") == "1 failed run"
    tab.click("#failed-runs")
    assert pane(tab)["Error"] == "The budget is spent."
    assert show(Trace().run("Go")).locator("#failed-runs").is_hidden()


def test_a_refusal_shows_the_rules_state_before_long_arguments(show):
    trace = Trace().run("Go", [refused("refund", "never", note=MANY_LINES)])
    tab = show(trace, rules=[rules.never("refund", name="never")])
    tab.click("text=Refused 1")
    box = tab.locator("#rules").bounding_box()
    assert box["y"] + box["height"] < tab.viewport_size["height"]


def test_the_selected_row_stays_in_sight_in_a_small_window(show):
    tab = show(Trace().run("Go", [step("look")] * 20))
    tab.set_viewport_size({"width": 800, "height": 600})
    for key in ("End", "Home", "t"):
        press(tab, key)
        box = tab.locator('.row[aria-selected="true"]').bounding_box()
        assert 0 <= box["y"] <= 601 - box["height"]


def test_an_edit_and_a_slow_hook_are_plain_to_see(show):
    @tool(needs_approval=True)
    async def refund(cents: int) -> str:
        """Refund."""
        return "Paid."

    async def slow(call, result):
        await asyncio.sleep(0.5)

    script = ScriptedProvider([[ToolCall("a", "refund", {"cents": 900})], "Done."])
    agent, trace = Agent("m", provider=script, tools=[refund], after_tool_call=slow), []
    agent.subscribe(lambda _, event: trace.append(to_json(event) | {"time": time.time()}))
    # Playwright holds this thread's event loop.
    with ThreadPoolExecutor() as pool:
        pool.submit(agent.run_sync, "Go").result()
        pool.submit(agent.resume_sync, {"a": Approve({"cents": 400})}).result()
    tab = show(trace)
    tab.click("text=Approvals 1")
    facts = pane(tab)
    assert (facts["Edit"], "Arguments" in facts) == ("cents: 900 → 400", False)
    assert "400" in facts["Approved arguments"] and "900" in facts["The model's arguments"]
    tab.click("text=Tool calls 1")
    assert "hook" in pane(tab)["Outside the tool"]
