"""Bringing a tally up to date with the recorded calls, a part at a time."""

from collections.abc import Callable
from typing import TypeAlias

from rho_fsm.base.replace import replace
from rho_fsm.ledger import _calls
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import Transaction
from rho_fsm.ledger._registers import Change, Sheet
from rho_fsm.ledger._tallies import READ_TALLIES, tallies_in, tally_for
from rho_fsm.rules.engine import Attempt
from rho_fsm.rules.rule import Rule

# Gives a recorded call with the amount that the rule's function finds for it, if it finds one.
Measure: TypeAlias = Callable[[Rule, Booking], Attempt]

_CALLS_AT_ONCE = 1_000  # Other writers wait meanwhile.


def count_earlier(transaction: Transaction, rule: Rule, measure: Measure | None = None) -> bool:
    """Add the next calls to the rule's tally, in the mode "alone". Returns whether that was all."""
    new = tally_for(rule)
    tally = tallies_in(*transaction.read(READ_TALLIES)).get(new.id)
    if tally is None:
        tally = new._replace(counted_to=0)
        transaction.write("INSERT INTO rho_fsm_ledger_tallies VALUES (?, ?, 0)", new.id, new.shape)
    if tally.counted_to is None:
        return True
    later = f"position > ? ORDER BY position LIMIT {_CALLS_AT_ONCE}"
    [rows] = transaction.read(_calls.where(later, tally.counted_to))
    changes = []
    for booking in (_calls.read(*row) for row in rows):
        ending = booking.ending
        if rule.column(booking.call.name) is None or (ending and not ending.ran):
            continue
        if measure and tally.remeasures:
            call = measure(rule, booking)
            if call.amounts != booking.call.amounts:
                _calls.save(transaction, booking := replace(booking, call=call))
        changes.append((tally, Change(booking, True, ending)))
    sheet = Sheet(transaction, is_alone=True)
    sheet.load(changes)
    for _, change in changes:
        sheet.apply(tally, change)
    sheet.save()
    counted_to = rows[-1][0] if len(rows) == _CALLS_AT_ONCE else None
    sql = "UPDATE rho_fsm_ledger_tallies SET counted_to = ? WHERE tally = ?"
    transaction.write(sql, counted_to, tally.id)
    return counted_to is None
