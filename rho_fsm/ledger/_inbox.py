"""The calls that wait, in every session."""

import json
from collections.abc import Iterable
from typing import Any, Final

import attrs
from attrs import field, frozen

from rho_fsm.answers import PendingCall
from rho_fsm.base.times import to_datetime, to_milliseconds
from rho_fsm.ledger._database import Query, Transaction, as_text, escaped
from rho_fsm.rules.rule import Label

OF_SESSIONS_WITH_OPEN_CALLS: Final[Query] = (
    "SELECT call FROM rho_fsm_ledger_inbox WHERE session_id IN "
    "(SELECT session_id FROM rho_fsm_ledger_calls WHERE is_open = 1)",
    (),
)
_NEVER = 2**62
_TIMES = ("since", "expires")


@frozen
class ListedCall(PendingCall):
    """A call in one of a ledger's lists."""

    session_id: str = field(kw_only=True)
    # In `waiting`: the session's absolute path, if it is kept in a file.
    session_file: str | None = field(default=None, kw_only=True)
    labels: dict[str, Label] = field(factory=dict, kw_only=True)
    # In `unresolved`: nobody saw its tool end, because of a crash, a timeout or a stop.
    may_be_running: bool = field(default=False, kw_only=True)


def unexpired(now: int) -> Query:
    return "SELECT call FROM rho_fsm_ledger_inbox WHERE expires > ?", (now,)


def of_session(session_id: str) -> Query:
    return "SELECT call FROM rho_fsm_ledger_inbox WHERE session_id = ?", (escaped(session_id),)


def read(text: str) -> ListedCall:
    data: dict[str, Any] = json.loads(text)
    data |= {name: tuple(data[name]) for name in ("rules", "roles", "via")}
    data |= {name: to_datetime(data[name]) for name in _TIMES if data[name] is not None}
    return ListedCall(**data)


def replace_all(transaction: Transaction, session_id: str, calls: Iterable[ListedCall]) -> None:
    transaction.write("DELETE FROM rho_fsm_ledger_inbox WHERE session_id = ?", escaped(session_id))
    for call in calls:
        data = attrs.asdict(call, recurse=False)
        data |= {name: to_milliseconds(data[name]) for name in _TIMES if data[name]}
        transaction.write(
            "INSERT INTO rho_fsm_ledger_inbox VALUES (?, ?, ?, ?)",
            escaped(session_id),
            escaped(call.id),
            _NEVER if call.expires is None else data["expires"],
            as_text(data),
        )
