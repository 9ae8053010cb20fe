"""What the ledger needs of a database, and the tables that it keeps there.

Every stored text is ASCII, so that no database's encoding or ban on NUL can change or refuse it.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from json.encoder import encode_basestring_ascii
from typing import Any, Final, Literal, Protocol, TypeAlias, TypeVar

from rho_fsm.errors import RhoError

T = TypeVar("T")
Row: TypeAlias = tuple[Any, ...]
Query: TypeAlias = tuple[str, Sequence[Any]]  # SQL with a ? for each value, and the values.
# A "write" may run beside other writes, as far as its locks allow. An "alone" runs beside none.
Mode: TypeAlias = Literal["read", "write", "alone"]
Trouble: TypeAlias = Literal[
    "cannot be reached",
    "is locked",
    "is full",
    "is read-only",
    "is of a newer version",
    "is damaged, or is another program's database",
    "has an earlier call that a rule cannot count",
]

VERSION: Final = 2
LOCK_SECONDS = 10.0  # A transaction takes milliseconds, so a longer wait means that one is stuck.

_VALUES_AT_ONCE: Final = 500  # SQLite may take no more than 999 in a statement.
FOREIGN: Final = "is damaged, or is another program's database"
READ_HEAD: Final[Query] = "SELECT * FROM rho_fsm_ledger", ()


class LedgerError(RhoError):
    """The ledger cannot be read or written. `trouble` says why, without naming a path or a host."""

    def __init__(self, name: str, trouble: Trouble, detail: str) -> None:
        super().__init__(name, trouble, detail)
        self.trouble = trouble

    def __str__(self) -> str:
        return "the ledger {} {}: {}".format(*self.args)


class Transaction(Protocol):
    tallies: str  # As they were stored when it began. It is known after the first `read`.

    def read(self, *queries: Query) -> list[list[Row]]:
        """The rows of each query. They reflect this transaction's earlier writes."""

    def write(self, sql: str, *values: Any) -> None:
        """It may be sent only with the next read, or with the commit."""

    def insert(self, table: str, rows: Sequence[Row], ending: str = "") -> None:
        """A write of one or more whole rows."""

    def finish(self, sql: str, *values: Any) -> int:
        """A last write, sent with the commit, and so before any check of the version.

        Returns the number of rows that it changed.
        """

    def lock(self, kind: Literal["session", "key"], names: Iterable[str]) -> None:
        """Keep other writers of these away. Call it at most once for each kind, in this order."""


class Database(Protocol):
    name: str  # For messages. It holds no secret.

    def run(self, mode: Mode, work: Callable[[Transaction], T]) -> T:
        """Do `work` in one transaction, or raise `LedgerError`. It must be safe to do twice."""

    def close(self) -> None: ...


def schema(serial_key: str, name: str = "text", clustered: str = "") -> list[str]:
    """The record is the calls, the inbox and the notes of `_late`. The rest can be made again.

    `serial_key` must never give a deleted call's position to another, as a tally may be past it.
    `name` is a type of text that sorts by its bytes.
    """
    return [
        "CREATE TABLE rho_fsm_ledger (version integer NOT NULL, tallies text NOT NULL)",
        f"INSERT INTO rho_fsm_ledger VALUES ({VERSION}, '[]')",
        f"""CREATE TABLE rho_fsm_ledger_calls (
            position {serial_key},
            id {name} NOT NULL UNIQUE,
            session_id {name} NOT NULL,
            is_lazy integer NOT NULL,
            is_open integer NOT NULL,
            outcome text,
            ended bigint,
            ran integer,
            call text NOT NULL,
            result text)""",
        """CREATE INDEX rho_fsm_ledger_open_calls
            ON rho_fsm_ledger_calls (session_id) WHERE is_open = 1""",
        f"""CREATE TABLE rho_fsm_ledger_inbox (
            session_id {name} NOT NULL,
            call_id text NOT NULL,
            expires bigint NOT NULL,
            call text NOT NULL,
            PRIMARY KEY (session_id, call_id))""",
        "CREATE INDEX rho_fsm_ledger_deadlines ON rho_fsm_ledger_inbox (expires)",
        f"""CREATE TABLE rho_fsm_ledger_registers (
            address {name} PRIMARY KEY,
            register text NOT NULL) {clustered}""",
        f"""CREATE TABLE rho_fsm_ledger_steps (
            address {name} NOT NULL,
            ended bigint NOT NULL,
            total_before text NOT NULL,
            size {name} NOT NULL,
            PRIMARY KEY (address, ended)) {clustered}""",
        "CREATE INDEX rho_fsm_ledger_sizes ON rho_fsm_ledger_steps (address, size, ended)",
    ]


def tallies_in_head(name: str, rows: Sequence[Row]) -> str:
    """Raises unless the tables are of this version."""
    if len(rows) != 1 or type(version := rows[0][0]) is not int:
        raise LedgerError(name, FOREIGN, "it has no version")
    if version != VERSION:
        detail = f"its tables are version {version}, and this rho-fsm knows version {VERSION}."
        if version > VERSION:
            raise LedgerError(name, "is of a newer version", f"{detail} Upgrade rho-fsm.")
        raise LedgerError(name, FOREIGN, detail)
    return str(rows[0][1])


def among(select: str, values: Sequence[Any]) -> list[Query]:
    """The queries for `select`, whose last word is a column, where that has one of the values."""
    parts = [values[at : at + _VALUES_AT_ONCE] for at in range(0, len(values), _VALUES_AT_ONCE)]
    return [(f"{select} IN ({','.join('?' * len(part))})", part) for part in parts]


as_text: Final = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def escaped(text: str) -> str:
    return encode_basestring_ascii(text)[1:-1]
