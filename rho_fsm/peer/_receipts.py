"""Finds out when a message or a decision is in the session's log, so that it can be acknowledged.

That an agent's method has returned does not prove it. The command may wait behind a call to the
ledger, and a write that fails during a run ends the run without raising.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rho_fsm.base.text import mend
from rho_fsm.core import State, Step, inputs
from rho_fsm.entries import Entry, MessageEntry, NoticeEntry
from rho_fsm.errors import RefusedError, RhoError, SessionError
from rho_fsm.formats import records
from rho_fsm.messages import UserMessage
from rho_fsm.runtime import Agent, Instrument, SessionView
from rho_fsm.sessions._file import FileStore, sync_file


class Receipt:
    """`outcome` becomes None once the message or decision is stored, or else says why it is not."""

    def __init__(self, on_stored: Callable[[], None] = lambda: None) -> None:
        """`on_stored` is called before subscribers hear of the step that stored it."""
        self.outcome: asyncio.Future[RhoError | None] = asyncio.get_running_loop().create_future()
        self._on_stored = on_stored

    def confirm(self) -> None:
        self._on_stored()
        self.outcome.set_result(None)

    def refuse(self, why: RhoError) -> None:
        self.outcome.set_result(why)


class Receipts(Instrument):
    """The open receipts of one agent, each with the text or the call's id that it is about.

    A receipt is `_posted` until the core has stepped its command, and then `_taken` until it is
    stored, which for a prompt may be some steps later.
    """

    def __init__(self, agent: Agent[Any]) -> None:
        self._agent = agent
        self._posted: dict[Receipt, str] = {}
        self._taken: dict[Receipt, str] = {}
        self._failure: str | None = None
        agent.instrument(self)

    @property
    def are_open(self) -> bool:
        return bool(self._posted or self._taken)

    def give(self, command: Callable[[str], None], subject: str, receipt: Receipt) -> None:
        """Call one of the agent's methods. If that raises, the receipt is forgotten."""
        if not self.are_open:
            self._failure = None
        self._posted[receipt] = mend(subject)
        try:
            command(subject)
        except BaseException:
            self._posted.pop(receipt, None)
            self._taken.pop(receipt, None)
            raise

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        if not self.are_open:
            return
        if isinstance(input, inputs.StoreFailed):
            self._failure = input.error
            self._take(input.input, is_stored=input.landed, step=step)
            for command in input.arrived:
                self._take(command, is_stored=False, step=step)
        else:
            self._take(input, is_stored=not before.run.store_failed, step=step)
        for text in _texts_in(step.entries):
            if receipt := _pop(self._taken, text):
                self._confirm(receipt)

    def refuse_unsent(self, unsent: Iterable[str]) -> None:
        """A served run hands back only the messages that it never stored."""
        for text in unsent:
            if receipt := _pop(self._taken, text):
                receipt.refuse(self._why_not())

    def refuse_the_rest(self, failure: BaseException | None = None) -> None:
        """Call this when the agent has no work left, so that nothing more will be stored."""
        self._failure = str(failure) if failure else self._failure
        for receipt in (*self._taken, *self._posted):
            receipt.refuse(self._why_not())
        self._posted, self._taken = {}, {}

    def _sync(self) -> None:
        """A file syncs queued messages and decisions, but not a message that needed no queue."""
        if isinstance(store := self._agent.store, FileStore):
            sync_file(store)

    def _take(self, input: inputs.Input, is_stored: bool, step: Step) -> None:
        match input:
            case inputs.Approve(call_id) | inputs.Deny(call_id):
                receipt = _pop(self._posted, call_id)
                if receipt and is_stored:
                    self._confirm(receipt)
                elif receipt:
                    receipt.refuse(self._why_not())
            case inputs.Notify(text) if not is_stored and text in step.state.queues.notices:
                if receipt := _pop(self._posted, text):
                    why = f"the message waits in memory until it can be stored: {self._failure}"
                    receipt.refuse(SessionError(why))
            case inputs.Steer(text) | inputs.FollowUp(text) | inputs.Notify(text):
                if receipt := _pop(self._posted, text):
                    self._taken[receipt] = text

    def _confirm(self, receipt: Receipt) -> None:
        try:
            self._sync()
        except SessionError as error:
            receipt.refuse(SessionError(f"it took effect, but may not outlast a crash: {error}"))
        else:
            receipt.confirm()

    def _why_not(self) -> RhoError:
        if self._failure:
            return SessionError(f"it could not be stored: {self._failure}")
        return RefusedError("the run ended before it could be stored")


def _pop(receipts: dict[Receipt, str], subject: str) -> Receipt | None:
    """Remove and return the oldest receipt about `subject`."""
    found = next((receipt for receipt, about in receipts.items() if about == subject), None)
    if found:
        del receipts[found]
    return found


def _texts_in(entries: Iterable[Entry]) -> Iterator[str]:
    for entry in entries:
        if isinstance(entry, NoticeEntry):
            yield entry.text
        elif isinstance(entry, MessageEntry) and isinstance(entry.message, UserMessage):
            yield entry.message.text
        elif isinstance(queued := records.record_in(entry), records.Queued):
            yield queued.message.text if queued.message else queued.text or ""
