"""The support desk's page, in Chromium."""

import asyncio
import runpy
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from rho_fsm.messages import Text
from rho_fsm.model import Delta, Reply
from rho_fsm.sessions import FileStore
from tests.draw.conftest import browser  # noqa: F401
from tests.web.support import clients_folder, run_input, serving, user

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "support_desk_web.py"


@pytest.fixture
def page(browser):  # noqa: F811
    expect.set_options(timeout=30_000)
    with closing(browser.new_context()) as context:
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
        assert errors == []


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The address of the desk, started as its docstring says."""
    clients_folder()
    monkeypatch.setenv("DESK_STAFF_KEY", "open")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen([sys.executable, SCRIPT, "--port", str(port)], cwd=tmp_path)
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def staff_page(page, desk):
    staff = page.context.new_page()
    staff.goto(f"{desk}/staff")
    expect(staff.get_by_role("status")).to_have_text("Enter the staff key.")
    staff.get_by_label("Staff key").fill("open")
    return staff


def answer_all(staff, tool, button, count):
    forms = staff.get_by_role("form", name=tool)
    expect(forms).to_have_count(count)
    for left in reversed(range(count)):
        forms.first.get_by_role("button", name=button).click()
        expect(forms).to_have_count(left)


def actions(folder):
    with closing(sqlite3.connect(folder / "desk" / "shop.db")) as shop:
        return shop.execute("SELECT action, cents FROM actions WHERE cents").fetchall()


def test_two_chats_ask_for_one_refund_the_lead_approves_both_and_one_is_paid(page, desk, tmp_path):
    chats = [page, page.context.new_page()]
    for chat in chats:
        chat.goto(desk)
        say(chat, "My order 1042 arrived broken.")
        expect(chat.locator("#waiting")).to_contain_text("Waiting for a lead")
    staff = staff_page(page, desk)
    answer_all(staff, "claim_from_carrier", "Approve", 2)
    answer_all(staff, "inspect_return", "Report", 2)
    for chat in chats:
        expect(chat.locator("#waiting")).to_contain_text("Waiting for a lead to approve refund")
    say(page, "Any news?")
    expect(page.get_by_label("Message")).to_be_empty()
    page.reload()
    expect(page.locator(".user").last).to_have_text("Any news?")
    expect(staff.get_by_role("form").first).to_contain_text("Refund up to $50.")
    page.screenshot(path=tmp_path / "customer.png", full_page=True)
    staff.screenshot(path=tmp_path / "staff.png")
    answer_all(staff, "refund", "Approve", 2)
    expect(staff.get_by_role("status")).to_contain_text("was not run")
    expect(chats[0].get_by_role("status")).to_have_text("Order 1042: refunded, $120.00.")
    expect(chats[1].get_by_role("status")).to_have_text("Order 1042: declined, $0.00.")
    chats[1].screenshot(path=tmp_path / "declined.png", full_page=True)
    assert actions(tmp_path) == [("claim", 12000), ("refund", 12000)]


def test_nothing_typed_is_lost_when_requests_fail(page, desk, tmp_path):
    message, complaint = page.get_by_label("Message"), "My order 1042 arrived broken."
    page.route("**/agent/", lambda route: route.abort())
    page.goto(desk)
    expect(page.get_by_role("status")).not_to_be_empty()
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    page.unroute("**/agent/")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.route("**/agent/", lambda route: route.abort(), times=1)
    say(page, complaint)
    expect(page.get_by_role("status")).to_contain_text("was not sent")
    expect(message).to_have_value(complaint)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#waiting")).to_contain_text("Waiting for a lead")
    expect(page.locator(".user")).to_have_count(1)

    address = page.url
    message.fill("A draft")
    page.goto(f"{desk}/#c8/another")
    expect(page.locator("#messages p, #waiting p")).to_have_count(0)
    page.goto(address)
    expect(message).to_have_value("A draft")

    staff = staff_page(page, desk)
    answer_all(staff, "claim_from_carrier", "Approve", 1)
    answer_all(staff, "inspect_return", "Report", 1)
    staff.get_by_label("Amount in dollars").fill("90.10")
    staff.get_by_label("Staff key").fill("wrong")
    staff.get_by_role("button", name="Approve").click()
    expect(staff.get_by_role("alert")).to_have_text("Enter the staff key.")
    staff.get_by_label("Staff key").fill("open")
    answer_all(staff, "refund", "Approve", 1)
    expect(page.get_by_role("status")).to_have_text("Order 1042: refunded, $90.10.")
    assert actions(tmp_path) == [("claim", 12000), ("refund", 9010)]


def test_a_form_that_is_out_of_date_approves_nothing_and_is_replaced(page, desk, tmp_path):
    def as_before_an_edit(route):
        calls = route.fetch().json()
        route.fulfill(
            json=[each | {"arguments": each["arguments"] | {"cents": 100}} for each in calls]
        )

    page.goto(desk)
    say(page, "My order 1042 arrived broken.")
    staff = staff_page(page, desk)
    answer_all(staff, "claim_from_carrier", "Approve", 1)
    answer_all(staff, "inspect_return", "Report", 1)
    amount = staff.get_by_label("Amount in dollars")
    expect(amount).to_have_value("120.00")
    staff.route(
        "**/inbox", lambda r: as_before_an_edit(r) if r.request.method == "GET" else r.fallback()
    )
    expect(amount).to_have_value("1.00")
    staff.get_by_role("button", name="Approve").click()
    expect(staff.get_by_role("alert")).to_contain_text("has changed since it was shown")
    staff.unroute_all(behavior="wait")
    expect(amount).to_have_value("120.00")
    assert actions(tmp_path) == [("claim", 12000)]


def test_a_reply_streams_across_a_reload_and_its_html_stays_text(page, tmp_path, monkeypatch):
    markup, seen = '<img src=x onerror="document.title=1"><b>bold</b>', threading.Event()

    class Model:
        name = api = "scripted"

        async def stream(self, request):
            yield Delta("text", markup)
            await asyncio.to_thread(seen.wait, 60)
            yield Reply((Text(f"{markup} The end."),))

    monkeypatch.syspath_prepend(SCRIPT.parent)
    create_app = runpy.run_path(str(SCRIPT))["create_app"]
    app = create_app(tmp_path, clients_folder() / "client.js", "open", None, Model())
    with serving(app) as (url, _):
        page.goto(url)
        say(page, "Hello")
        expect(page.locator(".assistant")).to_have_text(markup)
        page.reload()
        expect(page.locator(".assistant")).to_have_text(markup)
        seen.set()
        expect(page.locator(".assistant")).to_have_text(f"{markup} The end.")
        assert (page.locator("img, b").count(), page.title()) == (0, "Support desk")


def test_a_decision_waits_for_a_page_that_has_the_session_for_a_moment(tmp_path, monkeypatch):
    from fastapi.testclient import TestClient

    monkeypatch.syspath_prepend(SCRIPT.parent)
    folder = tmp_path / "desk"
    app = runpy.run_path(str(SCRIPT))["create_app"](folder, folder / "client.js", "open")
    desk = TestClient(app, headers={"x-customer": "c7", "x-staff-key": "open"})
    desk.post("/agent/", json=run_input(user("My order 1042 arrived broken.")))
    shown = next(c for c in desk.get("/inbox").json() if c["name"] == "claim_from_carrier")
    (held := FileStore(folder / f"{shown['labels']['chat']}.jsonl")).lock()
    threading.Timer(0.3, held.unlock).start()
    answer = desk.post("/inbox", json=shown["labels"] | {"shown": shown, "approved": True})
    assert (answer.status_code, actions(tmp_path)) == (200, [("claim", 12000)])
