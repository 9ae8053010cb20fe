"""What a ledger costs, as ratios of median times from one run.

python -m tests.benchmarks.ledger_cost [sqlite|postgres] [CALLS]
"""

import contextlib
import itertools
import sqlite3
import statistics
import sys
import tempfile
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

from rho_fsm import rules
from rho_fsm.base import times
from rho_fsm.base.replace import replace
from rho_fsm.ledger import Ledger, ListedCall, _calls
from rho_fsm.ledger._book import Request, SharedRules, Verdict
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._counting import count_earlier
from rho_fsm.rules.engine import Attempt, Ending
from tests.support.postgres import running_postgres, sql

MONTH, ROUNDS, WAITING = timedelta(days=30), 500, 20
ONCE = rules.at_most(1, "refund", same="order", scope="shared")
PER_CUSTOMER = rules.at_most(
    10**6, "refund", same=rules.label("customer"), within=MONTH, scope="shared"
)
IN_ALL = rules.at_most(10**12, "refund", of="cents", within=MONTH, scope="shared")
serials = itertools.count()


def booking(at):
    number = next(serials)
    call = Attempt(f"call_{number}", "refund", {"order": number, "cents": 100})
    return Booking(f"session-{number:028}", call, {"customer": number % 20}, at)


def medians(*deeds):
    """The deeds take turns, so that a slow moment hits them alike."""
    seconds = [[] for _ in deeds]
    for _ in range(ROUNDS):
        for deed, taken in zip(deeds, seconds, strict=True):
            began = time.perf_counter()
            deed()
            taken.append(time.perf_counter() - began)
    return list(map(statistics.median, seconds))


def report(what, mine, base):
    print(
        f"{what}: {mine / base:.2f} ({mine * 1e3:.3f} ms against {base * 1e3:.3f} ms)", flush=True
    )


def tallied(ledger, stated):
    for rule in stated:
        while not ledger.book.database.run("alone", partial(count_earlier, rule=rule)):
            pass
    return SharedRules(stated)


def guarded_call(place, stated):
    ledger = Ledger(place)
    shared = tallied(ledger, stated)
    if isinstance(place, Path):
        bare, begin = sqlite3.connect(place, isolation_level=None), "BEGIN IMMEDIATE"
        bare.execute("PRAGMA synchronous = FULL")
    else:
        import psycopg

        bare, begin = psycopg.connect(place, autocommit=True, prepare_threshold=None), "BEGIN"
    bare.execute("CREATE TABLE bare (id text PRIMARY KEY, body text)")

    def two_transactions():
        for _ in range(2):
            bare.execute(begin)
            bare.execute(f"INSERT INTO bare VALUES ('call_{next(serials)}', 'refund')")
            bare.execute("COMMIT")

    def reserve_and_settle():
        one = booking(now := times.now())
        assert ledger.book.reserve(shared, Request(one), now) == Verdict()
        ledger.book.settle(replace(one, ending=Ending("took_effect", now)))

    with contextlib.closing(bare), ledger:
        return medians(reserve_and_settle, two_transactions)


def filled(place, count):
    """Its calls are a second apart, and all inside the window."""
    ledger, first = Ledger(place), times.now() - 1000 * count

    def record_some(transaction, numbers):
        for at in (first + 1000 * number for number in numbers):
            _calls.save(transaction, replace(booking(at), ending=Ending("took_effect", at)))

    for start in range(0, count, 1000):
        numbers = range(start, min(count, start + 1000))
        ledger.book.database.run("write", lambda t, numbers=numbers: record_some(t, numbers))
    for number in range(WAITING):
        call = ListedCall("c", "refund", roles=("lead",), session_id=str(number))
        ledger.book.list_waiting(call.session_id, [call])
    began = time.perf_counter()
    tallied(ledger, [ONCE, IN_ALL])
    print(f"counting {count:,} calls for a new rule: {(time.perf_counter() - began) / 2:.1f} s")
    return ledger


def verdict(ledger, rule, is_refused=False):
    shared = SharedRules([rule])

    def judge():
        now = times.now()
        found = ledger.book.reserve(shared, Request(booking(now), hold=False), now)
        assert bool(found.objections) == is_refused

    return judge


def main(database="sqlite", calls=1_000_000):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(running_postgres()) if database == "postgres" else None

        def place(name):
            if server is None:
                return folder / name
            sql(server.url, f"CREATE DATABASE {name}")
            return f"{server.url.rpartition('/')[0]}/{name}"

        report("a call under one rule / two bare transactions", *guarded_call(place("a"), [ONCE]))
        both = guarded_call(place("b"), [ONCE, PER_CUSTOMER])
        report("a call under two rules, one with a window / the same", *both)
        pair = [stack.enter_context(filled(place(f"n{n}"), n)) for n in (int(calls), 1000)]
        used_up = rules.at_most(1000, "refund", of="cents", within=MONTH, scope="shared")
        for what, deeds in {
            "a verdict by key": [verdict(each, ONCE) for each in pair],
            "a verdict on a window without a key": [verdict(each, IN_ALL) for each in pair],
            "a refusal that says when it frees": [verdict(each, used_up, True) for each in pair],
            "waiting()": [each.waiting for each in pair],
            "unresolved()": [each.unresolved for each in pair],
        }.items():
            report(f"{what}, {int(calls):,} calls / 1,000", *medians(*deeds))


if __name__ == "__main__":
    main(*sys.argv[1:])
