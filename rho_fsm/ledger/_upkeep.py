"""Dropping and rewriting recorded calls, a part at a time. The tallies are then counted afresh."""

import time
from collections.abc import Callable
from typing import Any

from attrs import define

from rho_fsm.base.replace import replace
from rho_fsm.base.text import plain
from rho_fsm.ledger import _calls
from rho_fsm.ledger._book import GAP_SECONDS
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import PRUNING, Database, Transaction
from rho_fsm.ledger._registers import OR_REPLACE, REGISTERS
from rho_fsm.ledger._tallies import save_tallies
from rho_fsm.rules.binding import as_labels
from rho_fsm.rules.rule import Label

_PRUNED_AT_ONCE, _REWRITTEN_AT_ONCE = 10_000, 1_000


@define
class RecordedCall:
    """What `Ledger.rewrite` may change."""

    name: str
    arguments: dict[str, Any]
    labels: dict[str, Label]


def prune(database: Database, before: int) -> int:
    old = "FROM rho_fsm_ledger_calls WHERE is_open = 0 AND ended < ? AND position > ?"
    dropped = position = 0

    def begin(transaction: Transaction) -> None:
        """Sessions still have these calls, and must not add them again."""
        [earlier] = transaction.read(_calls.PRUNED_BEFORE)
        if not earlier or int(earlier[0][0]) < before:
            transaction.insert(REGISTERS, [(PRUNING, str(before))], OR_REPLACE)

    def drop_some(transaction: Transaction) -> list[int]:
        query = f"SELECT position {old} ORDER BY position LIMIT {_PRUNED_AT_ONCE}"
        found = [each for (each,) in transaction.read((query, (before, position)))[0]]
        if found:
            transaction.write(f"DELETE {old} AND position <= ?", before, position, found[-1])
        return found

    def finish(transaction: Transaction) -> None:
        transaction.write("DELETE FROM rho_fsm_ledger_inbox WHERE expires < ?", before)
        _drop_tallies(transaction)

    database.run("alone", begin)
    while found := database.run("alone", drop_some):
        dropped, position = dropped + len(found), found[-1]
        time.sleep(GAP_SECONDS)
    database.run("alone", finish)
    return dropped


def rewrite(database: Database, change: Callable[[RecordedCall], object]) -> int:
    count = position = 0

    def rewrite_some(transaction: Transaction) -> tuple[int, int] | None:
        later = f"position > ? ORDER BY position LIMIT {_REWRITTEN_AT_ONCE}"
        [rows] = transaction.read(_calls.where(later, position))
        changed = [new for row in rows if (new := _changed(_calls.read(row), change))]
        for booking in changed:
            _calls.save(transaction, booking)
        if changed:
            _drop_tallies(transaction)
        return (len(changed), rows[-1][0]) if rows else None

    while done := database.run("alone", rewrite_some):
        count, position = count + done[0], done[1]
        time.sleep(GAP_SECONDS)
    return count


def _changed(booking: Booking, change: Callable[[RecordedCall], object]) -> Booking | None:
    call = booking.call
    change(new := RecordedCall(call.name, plain(call.arguments), dict(booking.labels)))
    if new == RecordedCall(call.name, call.arguments, booking.labels):
        return None
    call = replace(call, name=str(new.name), arguments=dict(plain(new.arguments)), written=None)
    return replace(booking, call=call, labels=as_labels(new.labels), readers={}, readings={})


def _drop_tallies(transaction: Transaction) -> None:
    save_tallies(transaction, [])
    transaction.write(f"DELETE FROM {REGISTERS} WHERE address <> ?", PRUNING)
    transaction.write("DELETE FROM rho_fsm_ledger_steps")
