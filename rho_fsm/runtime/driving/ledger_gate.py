"""Carrying out `Reserve` and `Settle` on a ledger, off the event loop."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

from rho_fsm.base.threads import off_the_loop
from rho_fsm.base.times import MILLISECOND
from rho_fsm.core import effects, inputs
from rho_fsm.ledger import Ledger, LedgerError
from rho_fsm.ledger._book import GAP_SECONDS, Request, Verdict
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._reading import SharedRules
from rho_fsm.rules.engine import Rulebook
from rho_fsm.rules.rule import Label, Rule
from rho_fsm.runtime.driving.gates import ReadLog
from rho_fsm.runtime.driving.ledger_filling import Filler
from rho_fsm.runtime.driving.ledger_log import LedgerLog
from rho_fsm.runtime.driving.logged_calls import ending_in
from rho_fsm.tools import Tool

_log = logging.getLogger("rho_fsm")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25
_MAY_PASS = "cannot be reached", "is locked", "is full", "is read-only"


class LedgerGate:
    kind: Literal["ledger"] = "ledger"

    def __init__(
        self,
        ledger: Ledger,
        rules: Sequence[Rule],
        labels: Mapping[str, Label],
        tools: Callable[[], Mapping[str, Tool]],
    ) -> None:
        self._filler = Filler(ledger.book, Rulebook(rules), labels, tools)
        self.ledger, self.log = ledger, LedgerLog(ledger.book, labels, self._filler)
        self._rules, self._labels, self._tools = rules, dict(labels), tools
        self._shared: SharedRules | None = None

    async def reserve(
        self, session_id: str, effect: effects.Reserve, read_log: ReadLog
    ) -> inputs.Reserved:
        try:
            if not self._filler.has_filled(session_id):  # It may have failed as the run began.
                await off_the_loop(partial(self._filler.fill, session_id, await read_log()))
            return await self._reserve(session_id, effect)
        except Exception as error:
            trouble = _report(error, f"{effect.call.name} was not run")
            return inputs.Reserved(effect.id, unavailable=f"the ledger {trouble}")

    async def settle(self, session_id: str, effect: effects.Settle) -> None:
        ending = ending_in(effect.message, effect.now)
        booking = Booking(
            session_id, effect.call, self._labels, effect.now, effect.via, ending=ending
        )
        try:
            await off_the_loop(partial(self.ledger.book.settle, booking))
        except Exception as error:
            trouble = _report(error, f"the end of {effect.call.name} is not recorded yet")
            if trouble in _MAY_PASS:
                self.ledger.backlog.add(booking)

    async def _reserve(self, session_id: str, effect: effects.Reserve) -> inputs.Reserved:
        guest, clock = effect.request, asyncio.get_running_loop().time
        booking = Booking(
            session_id, effect.call, effect.labels, effect.now, guest.via, guest.lasting
        )
        request = Request(booking, effect.findings, guest.approvals, guest.hold)
        patience, began, pause = self.ledger.patience // MILLISECOND, clock(), _FIRST_PAUSE
        while True:
            now = effect.now + int((clock() - began) * 1000)
            verdict = await off_the_loop(partial(self._judge, request, now))
            if verdict is None:
                await asyncio.sleep(GAP_SECONDS)
            elif verdict.rival_started is None or verdict.rival_started + patience <= now:
                again = request.hold != guest.hold and verdict.unavailable is None
                return inputs.Reserved(effect.id, verdict.objections, verdict.unavailable, again)
            elif now - effect.now > 2 * patience:  # One call after another has got in first.
                why = "other calls kept its place in the ledger busy, so try it again"
                return inputs.Reserved(effect.id, unavailable=why)
            else:
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            request = request._replace(hold=guest.hold and not guest.perishable)

    def _judge(self, request: Request, now: int) -> Verdict | None:
        book, tools = self.ledger.book, self._tools()
        if self._shared is None or self._shared.tools != tools:
            self._shared = SharedRules(self._rules, tools, book.fingerprints)
        return book.reserve(self._shared, request, now)


def _report(error: Exception, consequence: str) -> str:
    """Log the whole error. Returns as much of it as a model may be told."""
    if isinstance(error, LedgerError):
        _log.error("%s, because %s", consequence, error)
        return error.trouble
    _log.error("%s, because the ledger failed", consequence, exc_info=error)
    return "failed"
