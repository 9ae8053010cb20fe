"""What is particular to a ledger in PostgreSQL. The other tests run on it too."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("psycopg")

from rho_fsm.base import times
from rho_fsm.base.replace import replace
from rho_fsm.ledger import Ledger, _calls, _database
from rho_fsm.ledger._book import Request
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._reading import SharedRules
from rho_fsm.rules.engine import Attempt, Ending
from rho_fsm.testing import call
from tests.ledger.shop import ONCE, Shop, check_stored_ledger, check_unusable
from tests.support.postgres import PASSWORD, Relay, pgbouncer, running_postgres, sql

pytestmark = pytest.mark.slow


@pytest.fixture
def place(url):
    return url


def contend(source):
    """Forty sessions want five refunds, through four ledgers whose tables are yet to be made."""

    async def all_at_once(shop):
        agents = [shop.agent(call("refund", order=str(n % 5))) for n in range(10)]
        await asyncio.gather(*(agent.run("Go.") for agent in agents))

    def one_machine(_):
        with Ledger(source) as ledger:
            asyncio.run(all_at_once(shop := Shop(ledger)))
            return shop.paid

    with ThreadPoolExecutor(4) as threads:
        paid = [order for some in threads.map(one_machine, range(4)) for order, _ in some]
    assert sorted(paid) == list("01234")
    assert Ledger(source).unresolved() == []


def test_it_works_behind_a_pooler_in_transaction_mode(url):
    with pgbouncer(url, "transaction") as pooled:
        contend(pooled)


def test_it_works_on_the_applications_pool_whatever_its_settings(url):
    from psycopg import RawCursor
    from psycopg.rows import dict_row
    from psycopg_pool import ConnectionPool

    options = {
        "row_factory": dict_row,
        "cursor_factory": RawCursor,
        "options": "-c default_transaction_isolation=serializable",
    }
    with ConnectionPool(url, min_size=3, kwargs=options) as pool:
        contend(pool)
        with pool.connection() as connection:
            assert not connection.autocommit


def test_calls_wait_only_for_a_transaction_on_their_own_key(shop, url, monkeypatch):
    shop.refund("first")
    monkeypatch.setattr(_database, "LOCK_SECONDS", 0.2)
    save, others = _calls.save, {}

    def save_after_others(transaction, booking):
        if booking.call.arguments["order"] == "A" and not others:
            others["B"] = None
            with Ledger(url) as ledger:
                others.update({order: Shop(ledger).refund(order).text for order in "BA"})
        save(transaction, booking)

    monkeypatch.setattr(_calls, "save", save_after_others)
    assert shop.refund("A").cause == "returned"
    assert others == {"B": "refunded", "A": "This call was not run: the ledger is locked."}


def test_a_call_that_fails_during_anothers_verdict_does_not_get_that_refused(shop, monkeypatch):
    book, shared, progress = shop.ledger.book, SharedRules([ONCE]), _calls.progress
    first = Booking("s", Attempt("c", "refund", {"order": "A"}), {}, now := times.now())
    book.reserve(shared, Request(first), now)

    def fail_meanwhile(transaction, ids):
        found = progress(transaction, ids)
        monkeypatch.undo()
        book.settle(replace(first, ending=Ending("no_effect", now)))
        return found

    monkeypatch.setattr(_calls, "progress", fail_meanwhile)
    assert shop.refund("A").cause == "returned"


@pytest.mark.parametrize("fault", ["request", "answer"])
@pytest.mark.parametrize("trigger", [b"INSERT INTO", b"UPDATE"], ids=["reserve", "settle"])
def test_a_cut_connection_loses_nothing_and_counts_nothing_twice(url, fault, trigger):
    relay = Relay(url)
    with Ledger(relay.url) as ledger:
        (shop := Shop(ledger)).refund("B")
        relay.fault, relay.trigger = fault, trigger + b" rho_fsm_ledger_calls"
        assert shop.refund(how="fail").cause == "failed"
        assert (relay.fault, ledger.unresolved()) == (None, [])
        assert [shop.refund().cause for _ in range(2)] == ["returned", "refused"]
    relay.close()


def test_it_stops_calls_while_the_server_is_down_and_then_goes_on():
    with running_postgres() as server, Ledger(server.url) as ledger:
        (shop := Shop(ledger)).refund("B")
        server.stop()
        assert PASSWORD not in check_unusable(shop, "cannot be reached") + repr(ledger)
        server.start()
        assert shop.refund("B").cause == "refused"
        server.stop()
        server.start()
        assert shop.refund("A").cause == "returned"


FULL = """
    CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE disk_full; END $$;
    CREATE TRIGGER calls BEFORE INSERT ON rho_fsm_ledger_calls EXECUTE FUNCTION no_room();
    CREATE TRIGGER steps BEFORE DELETE ON rho_fsm_ledger_steps EXECUTE FUNCTION no_room()
"""


@pytest.mark.parametrize(
    ("change", "trouble"),
    [
        ("UPDATE rho_fsm_ledger SET version = 99", "is of a newer version"),
        ("DROP TABLE rho_fsm_ledger", "is damaged, or is another program's database"),
        ("DROP TABLE rho_fsm_ledger_calls", "is damaged, or is another program's database"),
        (FULL, "is full"),
    ],
    ids=["newer", "foreign", "damaged", "full"],
)
def test_an_unusable_database_stops_the_call(shop, url, change, trouble):
    shop.refund("B")
    sql(url, change)
    check_unusable(shop, trouble)


def test_a_read_only_database_stops_the_call(shop, url):
    shop.refund("B")
    with Ledger(f"{url}?options=-cdefault_transaction_read_only%3Don") as ledger:
        check_unusable(Shop(ledger), "is read-only")
        assert ledger.waiting() == []


def test_a_stored_ledger_opens_whole(shop, url):
    sql(url, (Path(__file__).parents[1] / "stored/ledger-2.sql").read_text())
    check_stored_ledger(shop)


def test_a_ledger_from_before_any_release_stops_the_call(shop, url):
    sql(url, (Path(__file__).parents[1] / "stored/ledger-1.sql").read_text())
    assert "version 1" in check_unusable(shop, _database.FOREIGN)


def test_an_end_is_not_written_to_a_newer_ledger(shop, url):
    def refund(order: str, cents: int, how: str) -> None:
        sql(url, "UPDATE rho_fsm_ledger SET version = 99")

    shop.refund(tools=[refund])
    assert sql(url, "SELECT outcome FROM rho_fsm_ledger_calls") == [(None,)]
