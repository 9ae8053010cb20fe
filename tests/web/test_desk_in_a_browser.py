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
from tests.draw.conftest import browser  # noqa: F401
from tests.web.support import clients_folder, serving

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "support_desk_web.py"


@pytest.fixture
def page(browser):  # noqa: F811
    expect.set_options(timeout=30_000)
    with closing(browser.new_page()) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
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


def test_a_complaint_is_settled_with_a_reload_in_every_pause(page, desk, tmp_path):
    def reload_at(question):
        expect(page.get_by_label(question)).to_be_visible()
        own = "#messages p:not(.nested)"
        before = page.locator(own).all_inner_texts()
        page.reload()
        expect(page.get_by_label(question)).to_be_visible()
        assert page.locator(own).all_inner_texts() == before

    page.goto(desk)
    say(page, "My order 1042 arrived broken.")
    reload_at("Approve the call to claim_from_carrier?")
    expect(page.locator(".nested.call").last).to_contain_text("claim_from_carrier")
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("status")).to_contain_text("You may not answer")
    page.get_by_label("Staff key").fill("open")
    page.get_by_role("button", name="Approve").click()
    reload_at("What does the warehouse report?")
    page.get_by_label("Staff key").fill("wrong")
    page.get_by_role("button", name="Report").click()
    expect(page.get_by_role("status")).to_contain_text("You may not answer")
    page.get_by_label("Staff key").fill("open")
    page.get_by_role("button", name="Report").click()
    reload_at(question := "Approve the call to refund?")
    page.get_by_label(question).fill('{"order_id": 1042, "cents": -1}')
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("status")).to_contain_text("invalid")
    page.get_by_label(question).fill('{"order_id": 1042, "cents": 9000}')
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("status")).to_have_text("Order 1042: refunded, 9000 cents.")
    with closing(sqlite3.connect(tmp_path / "desk" / "shop.db")) as shop:
        ledger = shop.execute("SELECT action, cents FROM ledger").fetchall()
    assert ledger == [("claim", 12000), ("refund", 9000), ("email", 0)]


def test_a_reply_is_shown_as_it_streams_and_its_html_stays_text(page, tmp_path, monkeypatch):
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
        seen.set()
        expect(page.locator(".assistant")).to_have_text(f"{markup} The end.")
        assert (page.locator("img, b").count(), page.title()) == (0, "Support desk")
