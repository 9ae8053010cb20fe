"""Bringing a tally up to date with the recorded calls, a part at a time."""

from collections.abc import Callable

from rho_fsm.base.replace import replace
from rho_fsm.ledger import _calls
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import Transaction
from rho_fsm.ledger._registers import Change, Sheet, reaches_of
from rho_fsm.ledger._tallies import Tally
from rho_fsm.rules.engine import Attempt

_CALLS_AT_ONCE = 1_000  # Other writers wait meanwhile.


def count_earlier(
    transaction: Transaction, tally: Tally, reread: Callable[[Booking], Attempt]
) -> Tally:
    """Add the next calls to a tally that is behind, in the mode "alone"."""
    later = f"position > ? ORDER BY position LIMIT {_CALLS_AT_ONCE}"
    [rows] = transaction.read(_calls.where(later, tally.counted_to))
    changes = []
    for recorded in map(_calls.read, rows):
        booking, call, ending = recorded, recorded.call, recorded.ending
        if tally.rule.column(call.name) is None or (ending and not ending.ran):
            continue
        is_read = tally.reads_alike(booking) or tally.id in booking.readings
        if not is_read and (again := reread(booking)) != call:
            booking = replace(booking, readings=booking.readings | {tally.id: again})
        reaches = reaches_of(change := Change(booking, True, ending), [tally])
        changes += [(reach, change) for reach in reaches]
        if ending is None and any(reach.touch.key is None for reach in reaches):
            booking = replace(booking, is_lazy=False)
        if booking.outcome != "took_effect" and booking != recorded:  # It may have another ending.
            _calls.save(transaction, booking)
    sheet = Sheet(transaction, is_alone=True)
    sheet.load([reach for reach, _ in changes])
    sheet.take_in_endings()
    for reach, change in changes:
        sheet.apply(reach, change)
    sheet.save()
    return tally._replace(counted_to=rows[-1][0] if len(rows) == _CALLS_AT_ONCE else None)
