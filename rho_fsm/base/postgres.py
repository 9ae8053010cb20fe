"""Reaching PostgreSQL, and the schema that sessions are kept in."""

import inspect
import math
from collections.abc import Callable
from typing import Any, LiteralString, Protocol

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import tuple_row

from rho_fsm.errors import ConfigError, SessionError

Connection = psycopg.Connection[Any]
Query = Callable[[LiteralString], list[tuple[Any, ...]]]

SCHEMA_VERSION = 1

# The advisory lock for creating the schema. Sessions use single-number keys, which are in a
# separate key space and cannot collide with this pair.
SCHEMA_LOCK = (0x72686F, 0)

# This runs as one transaction. It takes `SCHEMA_LOCK`, because IF NOT EXISTS alone fails when two
# clients create the schema at once. A line is stored as bytea because jsonb refuses NUL, and text
# depends on the database's encoding.
CREATE_SCHEMA: LiteralString = f"""
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SELECT pg_advisory_xact_lock{SCHEMA_LOCK};
    CREATE TABLE IF NOT EXISTS rho_fsm_schema (version integer PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS rho_fsm_lines (
        session_id uuid NOT NULL,
        position integer NOT NULL,
        line bytea NOT NULL,
        PRIMARY KEY (session_id, position)
    );
    INSERT INTO rho_fsm_schema VALUES ({SCHEMA_VERSION}) ON CONFLICT DO NOTHING
"""

CONNECT_SECONDS = 5

# These turn a silent server or network into an error within seconds. The URL overrides them.
TIMEOUTS: dict[str, Any] = {
    "connect_timeout": str(CONNECT_SECONDS),
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}

_BAD_URL = (
    "the PostgreSQL URL cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any @, / or % in the password percent-encoded."
)


class Pool(Protocol):
    """The part of `psycopg_pool.ConnectionPool` that a store uses."""

    def getconn(self) -> Connection: ...

    def putconn(self, conn: Connection) -> None: ...


class Database:
    """Lends connections in autocommit mode, from a pool or made anew."""

    def __init__(self, source: str | Pool) -> None:
        self.pool = None if isinstance(source, str) else source
        self.settings = _read_url(source) if isinstance(source, str) else {}
        self._autocommit_was: dict[Connection, bool] = {}
        if not self.settings and not hasattr(source, "getconn"):
            raise ConfigError("give a PostgreSQL URL or a psycopg_pool.ConnectionPool")
        if inspect.iscoroutinefunction(getattr(source, "getconn", None)):
            raise ConfigError("a store works on threads: give a ConnectionPool, not an async one")

    def borrow(self, seconds: float = CONNECT_SECONDS) -> Connection:
        """Waits for at most `seconds`, or for less if the pool or `TIMEOUTS` says so."""
        if self.pool is None:
            limit = max(1, min(CONNECT_SECONDS, math.ceil(seconds)))
            settings: dict[str, Any] = TIMEOUTS | {"connect_timeout": limit} | self.settings
            return psycopg.connect(**settings, autocommit=True)
        pool: Any = self.pool
        if hasattr(pool, "timeout"):
            connection: Connection = pool.getconn(max(0.1, min(pool.timeout, seconds)))
        else:
            connection = pool.getconn()
        self._autocommit_was[connection] = connection.autocommit
        connection.autocommit = True
        return connection

    def give_back(self, connection: Connection) -> None:
        if self.pool is None:
            connection.close()
            return
        autocommit = self._autocommit_was.pop(connection)
        if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
            connection.autocommit = autocommit
        else:
            connection.close()
        self.pool.putconn(connection)

    def explain(self, error: psycopg.Error) -> str:
        text = " ".join(str(error).split())
        password = self.settings.get("password")
        return text.replace(password, "***") if password else text


def _read_url(url: str) -> dict[str, Any]:
    try:
        settings: dict[str, Any] = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):
        raise ConfigError(_BAD_URL) from None  # libpq's own message quotes the URL.
    # After an unescaped @ or /, libpq reads the rest of a password as the host, port or database
    # name, and would show it in error messages.
    if any("@" in settings.get(key, "")[1:] for key in ("host", "port", "dbname")):
        raise ConfigError(_BAD_URL)
    return settings


def query(connection: Connection, sql: LiteralString, *values: Any) -> list[tuple[Any, ...]]:
    """With no values, `sql` may be several statements, which are then one transaction."""
    # Not `connection.cursor()`: a pool's own kind of cursor may take other placeholders.
    with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
        # A pooler does not carry a prepared statement from one server connection to the next.
        cursor.execute(sql, values or None, prepare=False, binary=bool(values))
        return cursor.fetchall() if cursor.description else []


def has_schema(run: Query) -> bool:
    try:
        [(version,)] = run("SELECT max(version) FROM rho_fsm_schema")
    except psycopg.errors.UndefinedTable:
        return False
    if version is not None and version > SCHEMA_VERSION:
        raise SessionError(
            f"this database's session tables are version {version}, and this rho-fsm knows up to "
            f"version {SCHEMA_VERSION}. Upgrade rho-fsm."
        )
    return version is not None
