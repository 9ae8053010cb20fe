"""Calls that reach the ledger from a session's log, and how far it has been pruned.

Both facts that this needs are notes: rows among the registers that belong to no tally.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from rho_fsm.base.replace import replace
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import Transaction, among
from rho_fsm.ledger._registers import OR_REPLACE, REGISTERS, SELECT_REGISTER
from rho_fsm.rules.engine import Attempt

NOTES: Final = "~"  # How their addresses begin. It sorts after those of the tallies.
_PRUNED = f"{NOTES}pruned"


class LateCall(NamedTuple):
    booking: Booking
    # For a call that was never reserved: a name that is the same in each copy of its session.
    alias: str = ""

    def without_values(self) -> "LateCall":
        """Enough to look for it. Its arguments and its result may be large."""
        booking = self.booking
        call = Attempt(booking.call.id, booking.call.name, {})
        ending = booking.ending and replace(booking.ending, result=None)
        return self._replace(booking=replace(booking, call=call, ending=ending))


def lacking(transaction: Transaction, calls: Sequence[LateCall]) -> list[tuple[str, LateCall]]:
    """Those that are missing, or of which the log knows more, each with its id in the ledger."""
    notes = _notes(transaction, [_PRUNED, *(NOTES + each.alias for each in calls if each.alias)])
    ids = [notes.get(NOTES + each.alias, each.booking.id) for each in calls]
    outcomes = _by_key(transaction, "SELECT id, outcome FROM rho_fsm_ledger_calls WHERE id", ids)
    pruned = int(notes.get(_PRUNED, 0))

    def is_lacking(call_id: str, booking: Booking, alias: str) -> bool:
        ending, is_certain = booking.ending, booking.outcome != "unknown"
        if call_id not in outcomes:
            if not alias:
                return booking.started >= pruned
            return NOTES + alias not in notes and not (ending and is_certain and ending.at < pruned)
        if outcomes[call_id] == "unknown" and call_id != booking.id:  # A fork has added it.
            return is_certain or ending is None
        return (outcomes[call_id], booking.outcome) == ("no_effect", "took_effect")

    return [pair for pair in zip(ids, calls, strict=True) if is_lacking(pair[0], *pair[1])]


def claim(transaction: Transaction, call: LateCall, take_over: bool) -> bool:
    """Note under which id the call is kept. False if a copy of its session has got there first."""
    if not call.alias:
        return True
    address, ending = NOTES + call.alias, OR_REPLACE if take_over else "ON CONFLICT DO NOTHING"
    transaction.insert(REGISTERS, [(address, call.booking.id)], ending)
    return _notes(transaction, [address])[address] == call.booking.id


def note_pruning(before: int, transaction: Transaction) -> None:
    """Sessions still have the pruned calls, and must not add them again."""
    if int(_notes(transaction, [_PRUNED]).get(_PRUNED, 0)) < before:
        transaction.insert(REGISTERS, [(_PRUNED, str(before))], OR_REPLACE)


def _notes(transaction: Transaction, addresses: list[str]) -> dict[str, str]:
    return _by_key(transaction, SELECT_REGISTER, addresses)


def _by_key(transaction: Transaction, select: str, keys: list[str]) -> dict[str, str]:
    return {key: value for rows in transaction.read(*among(select, keys)) for key, value in rows}
