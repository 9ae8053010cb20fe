"""A new fault refuses its whole request. One that a page reposts is left out."""

import pytest

from rho_fsm.testing import call
from tests.web.site import Site, approved_part, resume, ui_reply
from tests.web.support import chat_input, run_input, ui_user, user

HTTPException = pytest.importorskip("starlette.exceptions").HTTPException

UNREADABLE = user([{"type": "text"}], "u2")


@pytest.fixture
def site():
    return Site(call("pay", cents=900), "Done.")


def as_in_another_process(monkeypatch):
    monkeypatch.setattr("rho_fsm.web._refusals._by_receipt", {})


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_message_that_cannot_be_read_does_not_block_an_approval(site, monkeypatch, elsewhere):
    id = site.pause()
    assert site.post(run_input(UNREADABLE, resume=resume(id, None, "cancelled"))).status_code == 422
    if elsewhere:
        as_in_another_process(monkeypatch)
    site.events(run_input(UNREADABLE, resume=resume(id)))
    assert site.paid == [900]


def test_a_bad_message_is_refused_by_a_process_that_knows_no_refusals(site, monkeypatch):
    id, stored = site.pause(), site.store.load()
    as_in_another_process(monkeypatch)
    for answers in ([], resume(id, None, "cancelled"), resume("no such call")):
        assert site.post(run_input(UNREADABLE, resume=answers)).status_code == 422
    assert site.store.load() == stored


def test_a_bad_message_with_no_answer_is_refused_every_time(site):
    site.pause()
    assert [site.post(run_input(UNREADABLE)).status_code for _ in range(3)] == [422] * 3


def test_retrying_a_message_that_came_too_soon_denies_nothing():
    def check(text):
        if text == "More":
            raise HTTPException(429, "Slow down.")
        return text

    site = Site(call("pay", cents=900), check_input=check)
    body = run_input(user("More", "u2"), resume=resume(site.pause(), None, "cancelled"))
    assert [site.post(body).status_code for _ in range(2)] == [429, 429]


def test_only_so_many_threads_refusals_are_kept(monkeypatch):
    as_in_another_process(monkeypatch)
    monkeypatch.setattr("rho_fsm.web._refusals._MESSAGES", 1)
    sites = [Site(call("pay", cents=900), "Done.") for _ in range(2)]
    edits = [ui_reply(approved_part(site.pause(), cents="many")) for site in sites]
    bodies = [chat_input(edit, ui_user("Thanks", "u2")) for edit in edits]
    assert [s.post(body).status_code for s, body in zip(sites, bodies, strict=True)] == [200, 422]
