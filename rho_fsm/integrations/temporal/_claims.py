"""Rows in `rho_fsm_claims` by which the attempts at one tool call keep out of each other's way.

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
_LOOKS_IN_A_LEASE = 5


class Claim:
    """An attempt waits for the call's lease, holds and renews it while the tool runs, and then
    releases it. A dead worker's lease runs out. The right to run the tool is taken only once.
    """

    def __init__(
        self, database: "Database", session_id: str, reply: Entry, effect: effects.RunTool
    ) -> None:
        # It is named from the log, which a reset leaves alone. A nested agent's call rightly runs
        # again for each answer that it is given.
        call = [reply.id, reply.timestamp, effect.call.id, codec.dump(effect.given)]
        self._name = f"{session_id}/{hashlib.sha256(_wire.encode(call).encode()).hexdigest()[:32]}"
        self._running, self._waiting = f"{self._name}/running", f"{self._name}/waiting"
        self._database, self._lease = database, allowed_silence()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Wait until no other attempt is running, and hold later ones back during the block."""
        while not await self._ask(_TAKE_IF_STALE, self._running, self._lease):
            await self._ask(_TAKE_IF_STALE, self._waiting, 0)
            await self._rest()
        renewing = asyncio.create_task(self._renew())
        try:
            yield
        finally:
            renewing.cancel()
            with contextlib.suppress(SessionError):  # Then the lease runs out.
                await self._ask(_RELEASE, self._running)

    async def is_first(self) -> bool:
        """True for one attempt alone."""
        info = activity.info()
        as_in_0_1 = f"{info.workflow_run_id}/{info.activity_id}"  # Older workers take only this.
        return await self._ask(_CLAIM, as_in_0_1, self._name) == 2

    async def until_nobody_waits(self) -> None:
        await asyncio.sleep(self._lease)  # For the next attempt to arrive.
        with contextlib.suppress(SessionError):
            while not activity.is_worker_shutdown() and await self._ask(
                _IS_FRESH, self._waiting, self._lease
            ):
                await self._rest()

    async def _renew(self) -> None:
        while True:
            await self._rest()
            with contextlib.suppress(SessionError):
                await self._ask(_RENEW, self._running)

    async def _rest(self) -> None:
        await asyncio.sleep(self._lease / _LOOKS_IN_A_LEASE)

    async def _ask(self, sql: LiteralString, *values: object) -> int:
        """How many rows it returns."""
        return len(await self._database.call(self._database.query, sql, *values))
