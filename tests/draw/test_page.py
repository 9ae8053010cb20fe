import itertools
import json
import re
import shutil

import pytest

from rho_fsm import draw
from rho_fsm.draw._lifecycle import ANY_PHASE, EVENTS
from tests.verify.traces import MARKUP, SCENARIOS, as_file, markup, our_trace, pi_trace, record


def data_of(trace):
    page = draw.page(as_file(trace))
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


@pytest.mark.parametrize("name", SCENARIOS)
def test_each_event_is_shown_in_a_phase_that_emits_it(name):
    for session in data_of(our_trace(name))["sessions"]:
        for _, kind, phase, _, summary, _ in session["rows"]:
            assert kind in (*EVENTS[phase], *ANY_PHASE) or summary.startswith("notice")


def test_spans_cover_each_attempt_wait_approval_and_call():
    spans = data_of(our_trace("tour"))["sessions"][0]["spans"]
    assert [kind + "!" * failed for kind, _, _, _, failed in spans] == [
        *("run", "turn", "model!", "wait", "model", "tool", "tool"),
        *("turn", "model", "approval", "tool"),
        *("turn", "model!", "compaction", "model", "turn", "model"),
    ]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    tab, file = browser.new_page(offline=True), tmp_path / "page.html"
    trouble, requests = [], []
    tab.on("pageerror", lambda error: trouble.append(error))
    tab.on("console", lambda message: trouble.append(message.text))
    tab.on("request", lambda request: requests.append(request.url))

    def load(trace, **options):
        file.write_text(draw.page(as_file(trace), **options), encoding="utf-8")
        tab.goto(file.as_uri())
        return tab

    yield load
    tab.close()
    assert not trouble
    assert set(requests) == {file.as_uri()}


def press(tab, *keys):
    """The chosen line, and the phase that is lit."""
    for key in keys:
        tab.keyboard.press(key)
    line = tab.locator('.row[aria-selected="true"] span').first.text_content()
    return int(line), tab.locator(".lit").text_content()


@pytest.mark.slow
def test_the_keyboard_steps_through_events_and_lights_their_phases(show):
    trace = our_trace("tour")
    tab = show(trace)
    assert press(tab, "ArrowUp") == (1, "idle")
    assert press(tab, "ArrowDown") == (2, "turn_start")
    assert press(tab, *["ArrowDown"] * 5) == (7, "streaming")
    assert tab.text_content("#detail") == "Let me"
    assert press(tab, "ArrowLeft", "ArrowRight") == (8, "retrying")
    assert tab.get_attribute(".taken", "data-edge") == "streaming retrying"
    assert press(tab, "]")[1] == "turn_start"
    assert press(tab, "End", "ArrowDown") == (len(trace), "ended")
    assert tab.text_content("#verdict") == "No violations"


@pytest.mark.slow
def test_parallel_tools_overlap_on_lanes_of_their_own_and_a_click_goes_there(show):
    tab = show(pi_trace("pi-two-tools"))
    first, second = [span.bounding_box() for span in tab.locator(".span.tool").all()]
    assert first["y"] < second["y"] and first["x"] < second["x"] < first["x"] + first["width"]
    tab.locator(".span.tool").first.click()
    assert press(tab) == (23, "tools_running")


@pytest.mark.slow
def test_a_violation_is_marked_and_found_in_whichever_session(show):
    first, wrong = our_trace("fallback"), our_trace("tour")
    tab = show(first + wrong[:7] + wrong[8:])
    assert tab.text_content("#verdict") == "1 violation"
    assert press(tab, "v")[0] == len(first) + 8
    assert "message-brackets: expected" in tab.inner_text("#violation")
    assert tab.locator(".row.bad").count() == tab.locator(".mark").count() == 1
    assert press(tab, "s")[0] == 1


@pytest.mark.slow
def test_markup_stays_text(show):
    trace = [event | {"session_id": MARKUP[0]} for event in record(markup)]
    tab = show(trace, title=MARKUP[0])
    assert tab.text_content("#title") == MARKUP[0]
    assert MARKUP[0] in tab.text_content("#rows")
    for _ in trace:
        press(tab, "j")
        assert tab.locator("img, b").count() == 0


@pytest.mark.slow
def test_fifty_thousand_events_need_few_elements(show):
    events = itertools.islice(itertools.cycle(our_trace("tour")), 50_000)
    tab = show([event | {"time": number / 100} for number, event in enumerate(events)])
    assert press(tab, "v")[0] == 50_000
    assert press(tab, "a", "+", "x", "a", "PageUp", "PageDown", "k")[0] == 49_999
    assert tab.locator("*").count() < 3_000
