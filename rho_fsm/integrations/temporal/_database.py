"""A worker's PostgreSQL database: sessions, tool claims, and payloads too large for a history."""

import asyncio
import contextlib
import functools
import hashlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, LiteralString, TypeVar

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.converter import PayloadCodec

from rho_fsm.errors import MissingExtraError, SessionError
from rho_fsm.integrations.temporal._sessions import Session

try:
    import psycopg
    from psycopg_pool import ConnectionPool
except ImportError as error:
    raise MissingExtraError("temporal") from error

from rho_fsm.base import postgres
from rho_fsm.sessions.postgres import PostgresStore

T = TypeVar("T")

_CONNECTIONS = 8
_SESSIONS_CACHED = 256
_INLINE_BYTES = 128 * 1024
_OUTAGE_SECONDS = 300  # How long to keep trying to store an outcome while the database is down.
_REFERENCE = b"binary/rho-fsm-reference"

_CREATE = """
    CREATE TABLE IF NOT EXISTS rho_fsm_payloads (
        digest bytea PRIMARY KEY,
        written timestamptz NOT NULL DEFAULT now(),
        payload bytea NOT NULL
    );
    CREATE TABLE IF NOT EXISTS rho_fsm_claims (
        activity text PRIMARY KEY,
        written timestamptz NOT NULL DEFAULT now()
    )
"""
_PUT = """
    INSERT INTO rho_fsm_payloads (digest, payload) VALUES (%b, %b)
    ON CONFLICT (digest) DO UPDATE SET written = now()
"""
_GET = "SELECT payload FROM rho_fsm_payloads WHERE digest = %b"


class Database:
    def __init__(self, url: str) -> None:
        self._direct = postgres.Database(url)
        self._pool = ConnectionPool(
            kwargs={**postgres.TIMEOUTS, **self._direct.settings, "autocommit": True},
            min_size=1,
            max_size=_CONNECTIONS,
            timeout=5,
            check=ConnectionPool.check_connection,
            open=False,
        )
        self._threads = ThreadPoolExecutor(_CONNECTIONS, "rho-fsm-postgres")
        self.session = functools.lru_cache(_SESSIONS_CACHED)(self._new_session)

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            await self.call(self._prepare)
            self._pool.open()
            yield
        finally:
            await self.call(self._pool.close)
            self._threads.shutdown(wait=False)

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, function, *arguments)
        except psycopg.Error as error:
            raise SessionError(f"cannot use PostgreSQL: {self._direct.explain(error)}") from None

    def query(self, sql: LiteralString, *values: Any) -> list[tuple[Any, ...]]:
        with self._pool.connection() as connection:
            return postgres.query(connection, sql, *values)

    def _new_session(self, session_id: str) -> Session:
        return Session(PostgresStore(self._pool, session_id))

    def _prepare(self) -> None:
        """Create the tables. This bypasses the pool, which reports any failure as a timeout."""
        with self._direct.borrow() as connection, connection.transaction():
            lock: LiteralString = "SELECT pg_advisory_xact_lock(%s::int, %s::int)"
            postgres.query(connection, lock, *postgres.SCHEMA_LOCK)
            # Only the first worker needs the right to create them.
            if postgres.query(connection, "SELECT to_regclass('rho_fsm_claims') IS NULL")[0][0]:
                connection.execute(_CREATE, prepare=False)


class LargePayloads(PayloadCodec):
    """Puts a large payload in the database, and its digest in the history."""

    def __init__(self, database: Database, inner: PayloadCodec | None) -> None:
        self._database, self._inner = database, inner

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [each if _is_reference(each) else await self._encode(each) for each in payloads]

    async def put_aside(self, outcome: RawValue) -> RawValue:
        """Store a large outcome now, retrying through a short database outage.

        If that were left to `encode`, a failure would throw away what the call has done.
        """
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while _is_too_large(outcome.payload):
            try:
                return RawValue(await self._encode(outcome.payload))
            except SessionError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.5)
        return outcome

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        whole = [await self._get(each.data) if _is_reference(each) else each for each in payloads]
        return await self._inner.decode(whole) if self._inner else whole

    async def _encode(self, payload: Payload) -> Payload:
        [encoded] = await self._inner.encode([payload]) if self._inner else [payload]
        return await self._put(encoded) if _is_too_large(payload) else encoded

    async def _put(self, payload: Payload) -> Payload:
        data = payload.SerializeToString()
        digest = hashlib.sha256(data).digest()
        await self._database.call(self._database.query, _PUT, digest, data)
        return Payload(metadata={"encoding": _REFERENCE}, data=digest)

    async def _get(self, digest: bytes) -> Payload:
        rows = await self._database.call(self._database.query, _GET, digest)
        if not rows:
            raise SessionError(f"rho_fsm_payloads has no row with the digest {digest.hex()}")
        return Payload.FromString(rows[0][0])


def _is_reference(payload: Payload) -> bool:
    return payload.metadata.get("encoding") == _REFERENCE


def _is_too_large(payload: Payload) -> bool:
    # Plain bytes are on their way to a client that has no database.
    return len(payload.data) > _INLINE_BYTES and payload.metadata["encoding"] != b"binary/plain"
