"""The ledger's record of one call.

Most calls are lazy: their end is written here alone, in one statement, and a register learns of it
when it is next read. That needs no lock on a key, and most keys are never read again.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Final

import attrs
from msgspec import Struct

from rho_fsm.ledger._database import VERSION, Query, Row, Transaction, among, as_text, escaped
from rho_fsm.outcomes import Objection, Outcome
from rho_fsm.rules.amounts import restored, stored
from rho_fsm.rules.engine import Attempt, Ending
from rho_fsm.rules.rule import Label

LAST_POSITION: Final[Query] = "SELECT coalesce(max(position), 0) FROM rho_fsm_ledger_calls", ()
_OPTIONAL = "via", "lasting", "untold", "readers", "is_late"
_ENDING = "is_open = ?, outcome = ?, ended = ?, ran = ?, result = ?"
_PROGRESS = (
    "SELECT id, is_lazy, outcome, ended, ran, CASE WHEN outcome IS NULL THEN call END "
    "FROM rho_fsm_ledger_calls WHERE id"
)
_PRUNED = Ending("no_effect", ran=False)  # Such a call counts for nothing.
_END_IF_LAZY = (
    f"UPDATE rho_fsm_ledger_calls SET {_ENDING} WHERE id = ? AND is_lazy = 1 AND outcome IS NULL "
    f"AND (SELECT version FROM rho_fsm_ledger) = {VERSION}"
)


class Booking(Struct, frozen=True):
    session_id: str
    call: Attempt
    labels: dict[str, Label]
    started: int
    via: tuple[str, ...] = ()
    lasting: bool = False  # It is external or runs an agent, so no other call waits for its end.
    overruled: tuple[Objection, ...] = ()
    ending: Ending | None = None
    untold: bool = False  # `Ledger.resolve` gave the ending, and the session has yet to take it up.
    # Fingerprints of what made its keys and amounts, by argument and by function.
    readers: dict[str, str] = {}
    readings: dict[str, Attempt] = {}  # By tally: the call as that reads it, where that differs.
    is_lazy: bool = False  # Its arguments give its key in each tally, and it is not `lasting`.
    position: int | None = None  # In the order of starts. None until it has been stored.
    is_late: bool = False  # It was counted out of order, as from its session's log.

    @property
    def id(self) -> str:
        """Unique in the ledger."""
        return id_of(self.session_id, self.call.id)

    @property
    def outcome(self) -> Outcome:
        return self.ending.outcome if self.ending else "unknown"


def id_of(session_id: str, call_id: str) -> str:
    return f'"{escaped(session_id)}" {escaped(call_id)}'


def where(condition: str, *values: Any) -> Query:
    columns = "position, is_lazy, call, outcome, ended, ran, result"
    return f"SELECT {columns} FROM rho_fsm_ledger_calls WHERE {condition}", values


def started_after(booking: Booking, tools: Sequence[str]) -> Query:
    """Every later call to these tools, and perhaps some others."""
    patterns = [f"%{re.sub('[^A-Za-z0-9_]', '%', tool)}%" for tool in tools]
    is_named = " OR ".join(["call LIKE ?"] * len(tools))
    return where(f"position > ? AND ({is_named})", booking.position, *patterns)


def progress(transaction: Transaction, ids: list[str]) -> tuple[dict[str, Ending], dict[str, str]]:
    """The endings of the lazy calls among these, and the records of those that have not ended."""
    endings, running = dict.fromkeys(ids, _PRUNED), {}
    for rows in transaction.read(*among(_PROGRESS, ids)):
        for call_id, is_lazy, outcome, at, ran, record in rows:
            del endings[call_id]
            if outcome is None:
                running[call_id] = record
            elif is_lazy:
                endings[call_id] = Ending(outcome, at, bool(ran))
    return endings, running


def newest_start(records: Iterable[str]) -> int | None:
    """Of the calls whose end is worth waiting for."""
    calls = (json.loads(each)[-2:] for each in records)
    return max((started for started, rest in calls if not rest.get("lasting")), default=None)


def read(row: Row) -> Booking:
    position, is_lazy, text, outcome, at, ran, result = row
    session_id, call, labels, started, rest = json.loads(text)
    result, abandoned = result and json.loads(result), rest.get("abandoned", False)
    return Booking(
        session_id,
        _read_call(*call),
        labels,
        started,
        tuple(rest.get("via", ())),
        rest.get("lasting", False),
        tuple([Objection(**each) for each in rest.get("overruled", ())]),
        outcome and Ending(outcome, at, bool(ran), result, abandoned=abandoned),
        rest.get("untold", False),
        rest.get("readers", {}),
        {tally: _read_call(*each) for tally, each in rest.get("readings", {}).items()},
        bool(is_lazy),
        position,
        rest.get("is_late", False),
    )


def _read_call(call_id: str, tool: str, arguments: Any, written: Any, amounts: Any) -> Attempt:
    return Attempt(call_id, tool, arguments, written, {k: restored(v) for k, v in amounts.items()})


def _written_call(call: Attempt) -> list[Any]:
    amounts = {digest: stored(amount) for digest, amount in call.amounts.items()}
    return [call.id, call.name, call.arguments, call.written, amounts]


def save(transaction: Transaction, booking: Booking) -> None:
    rest = {name: value for name in _OPTIONAL if (value := getattr(booking, name))}
    if booking.ending and booking.ending.abandoned:
        rest["abandoned"] = True
    if booking.overruled:
        rest["overruled"] = list(map(attrs.asdict, booking.overruled))
    if booking.readings:
        rest["readings"] = {tally: _written_call(each) for tally, each in booking.readings.items()}
    data = booking.session_id, _written_call(booking.call), booking.labels, booking.started, rest
    values = int(booking.is_lazy), as_text(data), *_ending_of(booking), booking.id
    if booking.position is not None:
        sql = f"UPDATE rho_fsm_ledger_calls SET is_lazy = ?, call = ?, {_ENDING} WHERE id = ?"
        return transaction.write(sql, *values)
    transaction.write(
        "INSERT INTO rho_fsm_ledger_calls (is_lazy, call, is_open, outcome, ended, ran, result, "
        "id, session_id) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        *values,
        escaped(booking.session_id),
    )


def end_if_lazy(booking: Booking, transaction: Transaction) -> bool:
    """Record the first ending of a reserved call. Returns whether it is such a one, and lazy."""
    if booking.ending and booking.ending.abandoned:  # Only `save` stores that.
        return False
    transaction.lock("session", [call_id := booking.id])
    return transaction.finish(_END_IF_LAZY, *_ending_of(booking), call_id) > 0


def _ending_of(booking: Booking) -> Row:
    if (ending := booking.ending) is None:
        return 1, None, None, None, None
    is_open, result = ending.outcome == "unknown" or booking.untold, ending.result
    return int(is_open), ending.outcome, ending.at, int(ending.ran), result and as_text(result)


def delete(transaction: Transaction, booking: Booking) -> None:
    transaction.write("DELETE FROM rho_fsm_ledger_calls WHERE position = ?", booking.position)
