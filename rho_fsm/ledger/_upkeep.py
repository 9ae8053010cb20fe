"""Dropping and rewriting recorded calls, a part at a time. The tallies are then counted afresh."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from attrs import define, field, setters

from rho_fsm.base.replace import replace
from rho_fsm.base.text import plain
from rho_fsm.ledger import _calls
from rho_fsm.ledger._book import GAP_SECONDS
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import Database, Transaction
from rho_fsm.ledger._late import NOTES, note_pruning
from rho_fsm.ledger._registers import REGISTERS
from rho_fsm.ledger._tallies import save_tallies
from rho_fsm.rules.binding import as_labels
from rho_fsm.rules.rule import Label

_PRUNED_AT_ONCE, _REWRITTEN_AT_ONCE = 10_000, 1_000


@define
class RecordedCall:
    """`Ledger.rewrite` may change all but its session."""

    name: str
    arguments: dict[str, Any]
    labels: dict[str, Label]
    session_id: str = field(on_setattr=setters.frozen)


def prune(database: Database, before: int) -> int:
    old = "FROM rho_fsm_ledger_calls WHERE is_open = 0 AND ended < ? AND position > ?"
    dropped = position = 0

    def drop_some(transaction: Transaction) -> list[int]:
        query = f"SELECT position {old} ORDER BY position LIMIT {_PRUNED_AT_ONCE}"
        found = [each for (each,) in transaction.read((query, (before, position)))[0]]
        if found:
            transaction.write(f"DELETE {old} AND position <= ?", before, position, found[-1])
        return found

    def finish(transaction: Transaction) -> None:
        transaction.write("DELETE FROM rho_fsm_ledger_inbox WHERE expires < ?", before)
        _drop_tallies(transaction)

    database.run("alone", partial(note_pruning, before))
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
    call, session_id = booking.call, booking.session_id
    change(new := RecordedCall(call.name, plain(call.arguments), dict(booking.labels), session_id))
    if new == RecordedCall(call.name, call.arguments, booking.labels, session_id):
        return None
    call = replace(call, name=str(new.name), arguments=dict(plain(new.arguments)), written=None)
    return replace(booking, call=call, labels=as_labels(new.labels), readers={}, readings={})


def _drop_tallies(transaction: Transaction) -> None:
    save_tallies(transaction, [])
    transaction.write(f"DELETE FROM {REGISTERS} WHERE address < ?", NOTES)
    transaction.write("DELETE FROM rho_fsm_ledger_steps")
