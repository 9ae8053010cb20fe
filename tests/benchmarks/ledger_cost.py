"""What a ledger costs, as ratios of times from one run.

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
from pathlib import Path

from rho_fsm import rules
from rho_fsm.base import times
from rho_fsm.base.replace import replace
from rho_fsm.ledger import Ledger, ListedCall, _registers, _steps
from rho_fsm.ledger._book import Request, Verdict
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._reading import SharedRules
from rho_fsm.rules.engine import Attempt, Ending
from rho_fsm.rules.registers import Total
from rho_fsm.tools._function import to_tool
from tests.support.postgres import running_postgres, sql

MONTH, ROUNDS, WAITING, FEW, MADE, CENTS = timedelta(days=30), 1000, 20, 1000, 500, 100
ONCE = rules.at_most(1, "refund", same="order", scope="shared")
PER_CUSTOMER = rules.at_most(
    10**6, "refund", same=rules.label("customer"), within=MONTH, scope="shared"
)
serials = itertools.count()


def refund(order: str, cents: int) -> str:
    """Refund an order."""


def in_all(limit):
    return rules.at_most(limit, "refund", of="cents", within=MONTH, scope="shared")


def shared(*stated):
    return SharedRules(stated, {"refund": to_tool(refund)})


def booking(at, number=None):
    number = next(serials) if number is None else number
    call = Attempt(f"call_{number}", "refund", {"order": f"A{number}", "cents": CENTS})
    return Booking(f"session-{number:028}", call, {"customer": number % 20}, at)


def make_call(ledger, stated, at):
    one = booking(at)
    assert ledger.book.reserve(stated, Request(one), at) == Verdict()
    ledger.book.settle(replace(one, ending=Ending("took_effect", at)))


def timed(*deeds):
    """The deeds take turns, so that a slow moment hits them alike."""
    seconds = [[] for _ in deeds]
    for _ in range(ROUNDS):
        for deed, taken in zip(deeds, seconds, strict=True):
            began = time.perf_counter()
            deed()
            taken.append(time.perf_counter() - began)
    return seconds


def report(what, mine, base):
    """Only the mean has the work that is done once in several calls. On a busy machine, waits for a
    core hide the difference, except in the quickest rounds.
    """
    ways = {"mean": statistics.fmean, "median": statistics.median, "quickest 5%": quickest}
    pairs = {name: (way(mine) * 1e3, way(base) * 1e3) for name, way in ways.items()}
    figures = [f"{name} {a / b:.2f} ({a:.3f} / {b:.3f} ms)" for name, (a, b) in pairs.items()]
    print(f"{what}:\n  {', '.join(figures)}", flush=True)


def quickest(seconds):
    return statistics.quantiles(seconds, n=20)[0]


def guarded_call(place, stated):
    ledger = Ledger(place)
    make_call(ledger, stated, times.now())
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

    with contextlib.closing(bare), ledger:
        return timed(lambda: make_call(ledger, stated, times.now()), two_transactions)


def filled(place, count):
    """Its calls are a second apart, and all inside the window.

    The product makes the last few. The earlier ones are copies of the rows that it wrote for those.
    """
    ledger, stated, copies = Ledger(place), shared(ONCE, in_all(10**12)), count - MADE
    (_, by_order), (_, of_all) = stated.tallied
    first, address = times.now() - 1000 * count, _registers.address_of(of_all, "")

    def read(query):
        return ledger.book.database.run("read", lambda t: t.read((query, ())))[0][0]

    make_call(ledger, stated, first)
    columns = "is_lazy, is_open, outcome, ended, ran, call"
    call = read(f"SELECT {columns} FROM rho_fsm_ledger_calls")
    [register] = read(f"SELECT register FROM rho_fsm_ledger_registers WHERE address <> '{address}'")
    numbers = list(itertools.islice(serials, copies))
    keys = (ONCE.key([f"A{number}"]) for number in numbers)
    addresses = sorted(_registers.address_of(by_order, key) for key in keys)
    made = (booking(first, number) for number in numbers)
    calls = ((each.id, each.session_id, *call) for each in made)
    steps = (_steps.row(address, first + 1000 * n, CENTS * n) for n in range(copies + 1))
    copy(place, f"calls (id, session_id, {columns})", calls)
    copy(place, "registers", ((each, register) for each in addresses))
    copy(place, "steps", steps)
    known = _steps.Stored(last=first + 1000 * copies)
    total = _registers.written(Total(total=CENTS * (copies + 1)), known)
    update = "UPDATE rho_fsm_ledger_registers SET register = ? WHERE address = ?"
    ledger.book.database.run("write", lambda t: t.write(update, total, address))
    for number in range(copies + 1, count):
        make_call(ledger, stated, first + 1000 * number)
    for number in range(WAITING):
        listed = ListedCall("c", "refund", roles=("lead",), session_id=str(number))
        ledger.book.list_waiting(listed.session_id, [listed])

    # The copies count as the product's own would.
    assert read("SELECT count(*) FROM rho_fsm_ledger_calls") == (count,)
    again = Request(replace(booking(now := times.now(), next(serials) - MADE), session_id="new"))
    once, used_up = ledger.book.reserve(shared(ONCE, in_all(0)), again, now).objections
    assert (once.values["used"], used_up.values["used"]) == ("1", str(CENTS * count))
    if not isinstance(place, Path):  # Or the server would do both during the measurements.
        sql(place, "VACUUM ANALYZE")
        sql(place, "CHECKPOINT")
    return ledger


def copy(place, table, rows):
    if isinstance(place, Path):
        first = next(rows)
        insert = f"INSERT INTO rho_fsm_ledger_{table} VALUES ({','.join('?' * len(first))})"
        with contextlib.closing(sqlite3.connect(place)) as connection, connection:
            connection.executemany(insert, itertools.chain([first], rows))
    else:
        import psycopg

        statement = f"COPY rho_fsm_ledger_{table} FROM STDIN"
        with psycopg.connect(place) as connection, connection.cursor().copy(statement) as copying:
            for row in rows:
                copying.write_row(row)


def verdict(ledger, rule, is_refused=False):
    stated = shared(rule)

    def judge():
        now = times.now()
        found = ledger.book.reserve(stated, Request(booking(now), hold=False), now)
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

        one = guarded_call(place("one"), shared(ONCE))
        report("a call under one rule / two bare transactions", *one)
        two = guarded_call(place("two"), shared(ONCE, PER_CUSTOMER))
        report("a call under two rules, one with a window / the same", *two)
        sizes = {"many": int(calls), "few": FEW}
        pair = [stack.enter_context(filled(place(name), size)) for name, size in sizes.items()]
        half_used = [in_all(CENTS * size // 2) for size in sizes.values()]
        for what, deeds in {
            "a verdict by key": [verdict(each, ONCE) for each in pair],
            "a verdict on a window without a key": [verdict(each, in_all(10**12)) for each in pair],
            "a refusal that says when it frees": list(map(verdict, pair, half_used, [True] * 2)),
            "waiting()": [each.waiting for each in pair],
            "unresolved()": [each.unresolved for each in pair],
        }.items():
            report(f"{what}, {int(calls):,} calls / {FEW:,}", *timed(*deeds))
        began, new = time.perf_counter(), shared(PER_CUSTOMER)
        while pair[1].book.reserve(new, Request(booking(now := times.now())), now) is None:
            pass
        print(f"counting {FEW:,} calls for a new rule: {time.perf_counter() - began:.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
