"""The ledger's record of one call."""

import json
from typing import Any

import attrs
from msgspec import Struct

from rho_fsm.ledger._database import Query, Transaction, as_text, escaped
from rho_fsm.outcomes import Objection, Outcome
from rho_fsm.rules.amounts import restored, stored
from rho_fsm.rules.engine import Attempt, Ending
from rho_fsm.rules.rule import Label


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
    position: int | None = None  # In the order of starts. None until it has been stored.

    @property
    def id(self) -> str:
        """Unique in the ledger."""
        return as_text([self.session_id, self.call.id])

    @property
    def outcome(self) -> Outcome:
        return self.ending.outcome if self.ending else "unknown"


def where(condition: str, *values: Any) -> Query:
    return f"SELECT position, call FROM rho_fsm_ledger_calls WHERE {condition}", values


def by_id(session_id: str, call_id: str) -> Query:
    return where("session_id = ? AND call_id = ?", escaped(session_id), escaped(call_id))


def read(position: int, text: str) -> Booking:
    data = json.loads(text)
    amounts = {digest: restored(amount) for digest, amount in data.get("amounts", {}).items()}
    return Booking(
        data["session"],
        Attempt(data["id"], data["tool"], data.get("arguments", {}), data.get("written"), amounts),
        data.get("labels", {}),
        data["started"],
        tuple(data.get("via", ())),
        data.get("lasting", False),
        tuple([Objection(**each) for each in data.get("overruled", ())]),
        Ending(*data["ending"]) if "ending" in data else None,
        data.get("untold", False),
        position,
    )


def save(transaction: Transaction, booking: Booking) -> None:
    call, ending = booking.call, booking.ending
    optional = {
        "arguments": call.arguments,
        "amounts": {digest: stored(amount) for digest, amount in call.amounts.items()},
        "labels": booking.labels,
        "via": booking.via,
        "lasting": booking.lasting,
        "overruled": list(map(attrs.asdict, booking.overruled)),
        "ending": ending and [ending.outcome, ending.at, ending.ran, ending.result],
        "untold": booking.untold,
    }
    data: dict[str, Any] = {"session": booking.session_id, "id": call.id, "tool": call.name}
    data |= {"started": booking.started} | {key: each for key, each in optional.items() if each}
    if call.written is not None:
        data["written"] = call.written
    is_open = int(booking.outcome == "unknown" or booking.untold)
    values = is_open, ending and ending.at, as_text(data)
    if booking.position is None:
        transaction.write(
            "INSERT INTO rho_fsm_ledger_calls (session_id, call_id, is_open, ended, call) "
            "VALUES (?, ?, ?, ?, ?)",
            escaped(booking.session_id),
            escaped(call.id),
            *values,
        )
    else:
        transaction.write(
            "UPDATE rho_fsm_ledger_calls SET is_open = ?, ended = ?, call = ? WHERE position = ?",
            *values,
            booking.position,
        )


def delete(transaction: Transaction, booking: Booking) -> None:
    transaction.write("DELETE FROM rho_fsm_ledger_calls WHERE position = ?", booking.position)
