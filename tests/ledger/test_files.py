"""A ledger's file: who may read it, and what happens when it cannot be used."""

import contextlib
import os
import shutil
import sqlite3
import stat
import time
from datetime import datetime
from pathlib import Path

import pytest

from rho_fsm import RunError
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.ledger import Ledger, LedgerError, _backlog, _database
from rho_fsm.testing import call
from tests.ledger.shop import LEAD, Shop, check_stored_ledger, check_unusable


@pytest.fixture
def place(tmp_path):
    return tmp_path / "shop.ledger"


def other_program(place):
    return contextlib.closing(sqlite3.connect(place, isolation_level=None))


@pytest.mark.posix
def test_only_the_owner_can_read_its_files(shop, place):
    shop.refund()
    modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in place.parent.iterdir()}
    assert modes == {f"shop.ledger{end}": 0o600 for end in ("", "-wal", "-shm")}


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_shares_the_ledger_with_its_parent(shop):
    shop.refund("A")
    if (child := os.fork()) == 0:
        try:
            os._exit([shop.refund(order).cause for order in "AB"] != ["refused", "returned"])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert shop.refund("B").cause == "refused"


def test_a_locked_ledger_stops_the_call_and_nothing_is_lost(shop, place, monkeypatch):
    monkeypatch.setattr(_database, "LOCK_SECONDS", 0.05)
    shop.refund("B")
    with other_program(place) as other:
        other.execute("BEGIN IMMEDIATE")
        check_unusable(shop, "is locked")
    assert [shop.refund(order).cause for order in "AB"] == ["returned", "refused"]


def test_a_full_ledger_stops_the_call(shop):
    shop.refund("B")
    shop.ledger.book.database.run("write", lambda t: t.write("PRAGMA max_page_count = 1"))
    assert "the ledger is full" in shop.refund("A" * 100_000).text
    assert (len(shop.paid), shop.ledger.unresolved()) == (1, [])


def test_a_read_only_ledger_stops_the_call(shop, place):
    shop.refund("B")
    shop.ledger.close()
    place.chmod(stat.S_IREAD)
    with contextlib.suppress(PermissionError):
        place.open("r+b").close()  # Root may write any file, under Wine too.
        shop.ledger.book.database.run("write", lambda t: t.write("PRAGMA query_only = ON"))
    check_unusable(shop, "is read-only")
    shop.ledger.close()
    for each in place.parent.iterdir():
        each.chmod(0o600)
    assert shop.refund().cause == "returned"


def test_a_newer_ledger_stops_the_call(shop, place):
    shop.refund("B")
    with other_program(place) as other:
        other.execute("UPDATE rho_fsm_ledger SET version = 99")
    check_unusable(shop, "is of a newer version")
    with pytest.raises(LedgerError, match=r"version 99, .* Upgrade rho-fsm"):
        shop.ledger.waiting()


@pytest.mark.parametrize("kind", ["database", "text"])
def test_another_programs_file_is_left_as_it_is(shop, place, kind):
    if kind == "text":
        place.write_text('{"type": "session"}\n' * 100)
    else:
        with other_program(place) as other:
            other.execute("CREATE TABLE orders (id)")
    before = place.read_bytes()
    check_unusable(shop, "is damaged, or is another program's database")
    assert place.read_bytes() == before


def test_a_folder_is_no_ledger(tmp_path):
    with Ledger(tmp_path) as ledger:
        check_unusable(Shop(ledger), "cannot be reached")


def test_an_end_that_the_ledger_missed_is_recorded_once_it_is_back(shop, place, monkeypatch):
    monkeypatch.setattr(_database, "LOCK_SECONDS", 0.02)
    monkeypatch.setattr(_backlog, "_PAUSE_SECONDS", 0.01)
    with other_program(place) as other:

        async def refund() -> str:
            other.execute("BEGIN IMMEDIATE")
            return "refunded"

        shop.agent(call("refund"), tools=[refund], rules=[]).run_sync("Go.")
        assert len(shop.ledger.unresolved()) == 1
    deadline = time.monotonic() + 30
    while shop.ledger.unresolved():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_call_that_cannot_be_listed_does_not_wait_unseen(shop, monkeypatch):
    def fail(*arguments):
        raise LedgerError("here", "is full", "no room")

    agent = shop.agent(call("refund", order="A", cents=900), rules=[LEAD])
    with monkeypatch.context() as patch:
        patch.setattr(shop.ledger.book, "list_waiting", fail)
        with pytest.raises(RunError, match="cannot be listed as waiting: the ledger here is full"):
            agent.run_sync("Go.")
    assert agent.pending == []
    [pending] = agent.resume_sync().pending
    assert [each.id for each in shop.ledger.waiting()] == [pending.id]


@pytest.mark.parametrize("source", [7, "", "sqlite:///shop.db", "mysql://me:secret@localhost/a"])
def test_a_source_that_is_no_ledger_is_refused(source):
    with pytest.raises(ConfigError, match="a SQLite file, or a PostgreSQL URL") as raised:
        Ledger(source)
    assert "secret" not in str(raised.value)


def test_bad_arguments_are_refused(ledger):
    with pytest.raises(ConfigError, match="True or False"):
        ledger.resolve("s", "c", happened="no")
    with pytest.raises(RefusedError, match="no record of the call 'c'"):
        ledger.resolve("s", "c", happened=True)
    with pytest.raises(ConfigError, match="time zone"):
        ledger.prune(before=datetime(2020, 1, 1))
    with pytest.raises(ConfigError, match="a text or a number"):
        ledger.waiting(customer=None)


def test_a_stored_ledger_opens_whole(shop, place):
    shutil.copy(Path(__file__).parents[1] / "stored/ledger-2.sqlite", place)
    check_stored_ledger(shop)


def test_a_ledger_from_before_any_release_stops_the_call(shop, place):
    shutil.copy(Path(__file__).parents[1] / "stored/ledger-1.sqlite", place)
    assert "version 1" in check_unusable(shop, _database.FOREIGN)


@pytest.mark.posix
def test_a_file_that_goes_while_it_is_in_use_is_not_replaced_by_an_empty_one(shop, place):
    shop.refund("A")
    moved = place.rename(place.with_name("moved"))
    assert "No such file" in check_unusable(shop, "cannot be reached")
    moved.rename(place)
    assert shop.refund("A").cause == "refused"
