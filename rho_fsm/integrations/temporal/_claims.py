"""Rows in `rho_fsm_claims` that keep the attempts at one tool call from overlapping.

Temporal starts another attempt whenever it loses sight of one: after a worker's death, but also
after its own outage or a reset of the workflow, when the earlier attempt is still running.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, LiteralString

from temporalio import activity

from rho_fsm.core import codec, effects
from rho_fsm.entries import Entry
from rho_fsm.errors import SessionError
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._attending import allowed_silence

if TYPE_CHECKING:
    from rho_fsm.integrations.temporal._database import Database

_CLAIM = """
    INSERT INTO rho_fsm_claims (activity) VALUES (%s), (%s) ON CONFLICT DO NOTHING RETURNING true
"""
_TAKE_IF_STALE = """
    INSERT INTO rho_fsm_claims AS held (activity) VALUES (%s)
    ON CONFLICT (activity) DO UPDATE SET written = now()
    WHERE held.written < now() - make_interval(secs => %s) RETURNING true
"""
_RENEW = "UPDATE rho_fsm_claims SET written = now() WHERE activity = %s"
_IS_FRESH = """
    SELECT true FROM rho_fsm_claims
    WHERE activity = %s AND written >= now() - make_interval(secs => %s)
"""
_RELEASE = "DELETE FROM rho_fsm_claims WHERE activity = %s"
_POLLS_PER_LEASE = 5


class Claim:
    """One attempt's claim on a tool call.

    An attempt waits for the call's lease, renews the lease while the tool runs, and then releases
    it. A dead worker's lease expires. Separately, `is_first` grants the right to run the tool to
    only one attempt.
    """

    def __init__(
        self, database: "Database", session_id: str, reply: Entry, effect: effects.RunTool
    ) -> None:
        # The claim's name comes from the log, which a workflow reset does not change. The name
        # includes the given answers, because a nested agent's call must run again for each one.
        call = [reply.id, reply.timestamp, effect.call.id, codec.dump(effect.given)]
        self._name = f"{session_id}/{hashlib.sha256(_wire.encode(call).encode()).hexdigest()[:32]}"
        self._running, self._waiting = f"{self._name}/running", f"{self._name}/waiting"
        self._database, self._lease = database, allowed_silence()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Wait until no other attempt is running, and hold later ones back during the block."""
        while not await self._count_rows(_TAKE_IF_STALE, self._running, self._lease):
            await self._count_rows(_TAKE_IF_STALE, self._waiting, 0)
            await self._sleep_between_polls()
        renewing = asyncio.create_task(self._renew())
        try:
            yield
        finally:
            renewing.cancel()
            with contextlib.suppress(SessionError):  # If the release fails, the lease expires.
                await self._count_rows(_RELEASE, self._running)

    async def is_first(self) -> bool:
        """Claim the right to run the tool. Returns True for only one of the call's attempts."""
        info = activity.info()
        # Workers of version 0.1 claim only this name, so claim it as well.
        as_in_0_1 = f"{info.workflow_run_id}/{info.activity_id}"
        return await self._count_rows(_CLAIM, as_in_0_1, self._name) == 2

    async def until_nobody_waits(self) -> None:
        await asyncio.sleep(self._lease)  # Give the next attempt time to arrive.
        with contextlib.suppress(SessionError):
            while not activity.is_worker_shutdown() and await self._count_rows(
                _IS_FRESH, self._waiting, self._lease
            ):
                await self._sleep_between_polls()

    async def _renew(self) -> None:
        while True:
            await self._sleep_between_polls()
            with contextlib.suppress(SessionError):
                await self._count_rows(_RENEW, self._running)

    async def _sleep_between_polls(self) -> None:
        await asyncio.sleep(self._lease / _POLLS_PER_LEASE)

    async def _count_rows(self, sql: LiteralString, *values: object) -> int:
        """Run the query, and return the number of rows that it returned."""
        return len(await self._database.call(self._database.query, sql, *values))
