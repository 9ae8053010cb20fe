"""Keeping a ledger in step with a session's log, for every driver.

The log decides what waits, and so what can be approved. The inbox is written before a request is
stored and after its answer is, so a crash can leave a row too many, and never one too few. The next
writer of the session repairs that.
"""

import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import attrs
from attrs import evolve

from rho_fsm import core
from rho_fsm.base import times
from rho_fsm.entries import CustomEntry, Entry, MessageEntry
from rho_fsm.errors import RefusedError, SessionError
from rho_fsm.formats import records
from rho_fsm.ledger import LedgerError, ListedCall
from rho_fsm.ledger._book import Book
from rho_fsm.ledger._calls import Booking
from rho_fsm.messages import AssistantMessage
from rho_fsm.rules.engine import Ending, Rulebook
from rho_fsm.rules.rule import Label
from rho_fsm.runtime.driving.ledger_filling import Filler
from rho_fsm.runtime.driving.logged_calls import logged_calls, resolution_in
from rho_fsm.sessions import SessionStore

_log = logging.getLogger("rho_fsm")
_ANSWERING = {
    each.kind for each in (records.Decided, records.ToolStart, records.ToolResult, records.ChildLog)
}
_CORRECTED = "no_effect", "took_effect"
_NO_TOOLS = core.Setup(core.ModelInfo("", ""))


class LedgerLog:
    """Its methods block. They are for the session's writer, while it holds the lock."""

    def __init__(self, book: Book, labels: Mapping[str, Label], filler: Filler) -> None:
        self._book, self._labels, self._filler = book, dict(labels), filler

    def catch_up(self, store: SessionStore, log: Sequence[Entry]) -> Sequence[Entry]:
        """Exchange what only one side knows, before a run. Returns the log as it is then."""
        if not log:
            return log
        try:
            self._filler.fill(store.session_id, log)
            bookings, listed = self._book.open_items(store.session_id)
            waiting, strangers = self._waiting(store, log), _shared(log) - _by_id(listed).keys()
            if _by_id(listed) != _by_id(own := [c for c in waiting if c.id not in strangers]):
                self._book.list_waiting(store.session_id, own)
            return self._settle(store, log, bookings, waiting) if bookings else log
        except LedgerError as error:
            # A call that was cut short may run again without a new verdict. It must not, if the
            # ledger has given its place away.
            if _outline(_last_batch(log, on_branch=True)).memory.running:
                raise SessionError(f"the session has a call under way, and {error}") from error
            _log.error("the session goes on without its ledger for now, because %s", error)
            return log

    def fill(self, store: SessionStore, log: Sequence[Entry]) -> int:
        """The host says that this is the session's ledger, so no call that waits is a stranger."""
        added = self._filler.fill(store.session_id, log, in_full=True)
        if (waiting := self._waiting(store, log)) or self._book.open_items(store.session_id)[1]:
            self._book.list_waiting(store.session_id, waiting)
        return added

    def is_concerned(self, log: Sequence[Entry], entries: Sequence[Entry]) -> bool:
        """Whether `around` may need the ledger for these entries. This does not block."""
        if _has(entries, records.Asked.kind) or _has(entries, records.Resolved.kind):
            return True
        may_answer = any(
            isinstance(each, MessageEntry) or getattr(each, "custom_type", None) in _ANSWERING
            for each in entries
        )
        return may_answer and _has(_last_batch(log, on_branch=False), records.Asked.kind)

    def around(
        self,
        store: SessionStore,
        log: Sequence[Entry],
        entries: Sequence[Entry],
        write: Callable[[], None] | None,
    ) -> None:
        """Call `write`, which adds `entries` to `log`, and tell the ledger what they change.

        It is None if an earlier attempt has written them, and so may have unlisted their calls.
        """
        session_id = store.session_id
        before, after = self._waiting(store, log), self._waiting(store, [*log, *entries])
        if strangers := self._check_approvals(session_id, log, entries if write else ()):
            before, after = ([c for c in some if c.id not in strangers] for some in (before, after))
        either = _either(before, after)
        if either != before or _has(entries, records.Asked.kind):
            try:
                self._book.list_waiting(session_id, either)
            except LedgerError as error:
                raise SessionError(f"a call cannot be listed as waiting: {error}") from error
        if write:
            write()
        try:
            if either != after:
                self._book.list_waiting(session_id, after)
            for entry in entries:
                if isinstance(record := records.record_in(entry), records.Resolved):
                    ending = resolution_in(record, entry.timestamp)
                    self._book.learn(session_id, record.call_id, ending)
        except LedgerError as error:
            _log.error("the ledger is behind until this session's next run, because %s", error)

    def _check_approvals(
        self, session_id: str, log: Sequence[Entry], entries: Sequence[Entry]
    ) -> set[str]:
        """Returns the strangers: the calls under shared rules that another ledger must have listed.

        None may be approved, since this ledger's totals are not those that it is under.
        """
        if not (shared := _shared(log)):
            return set()
        approved = {e.call_id for e in records.of_kind(records.Decided, entries) if e.approved}
        try:
            strangers = shared - _by_id(self._book.open_items(session_id)[1]).keys()
        except LedgerError as error:
            if approved:
                raise SessionError(f"a call cannot be approved: {error}") from error
            return set()
        if refused := approved & strangers:
            raise RefusedError(
                f"the call {min(refused)!r} is under shared rules, and the ledger "
                f"{self._book.database.name} does not list it. Either a copy of this session has "
                "answered it, or it was asked about in another ledger. If this one has replaced "
                "that, call fill_ledger() for every session. If not, use that one, or deny the call"
            )
        return strangers

    def _settle(
        self,
        store: SessionStore,
        log: Sequence[Entry],
        bookings: Sequence[Booking],
        waiting: list[ListedCall],
    ) -> Sequence[Entry]:
        calls = {each.call.id: each for each in logged_calls(log)}
        for booking in bookings:
            call_id = booking.call.id
            logged = calls.get(call_id)
            ending = logged.ending if logged else None
            is_in_doubt = ending.outcome == "unknown" if ending else bool(logged and logged.start)
            was_asked_for = logged or call_id.partition("/")[0] in calls
            is_corrected = ending and (ending.outcome, booking.outcome) == _CORRECTED
            if booking.untold and (is_in_doubt or is_corrected):
                record = records.Resolved(call_id, booking.outcome, tell=True)
                place = f"ledger-{uuid.uuid4().hex[:12]}", log[-1].id, times.now()
                store.append([records.as_entry(record, *place)])
                log, ending = store.load(), booking.ending
            elif is_in_doubt and (booking.ending or not ending):
                continue  # The log knows no more than the ledger.
            elif not ending and (call_id in _by_id(waiting) or not was_asked_for):
                # This log cannot have reserved it, so it is an earlier copy, such as a backup.
                ending = Ending("unknown", times.now(), abandoned=True)
            self._book.learn(store.session_id, call_id, ending)
        return log

    def _waiting(self, store: SessionStore, log: Sequence[Entry]) -> list[ListedCall]:
        """A host may show a new branch before storing it, so the last batch written counts too."""
        batches = {id(b[0]): b for b in (_last_batch(log, False), _last_batch(log, True)) if b}
        calls = {
            call.id: attrs.asdict(call, recurse=False)
            for batch in batches.values()
            if _has(batch, records.Asked.kind)
            for call in core.pending_calls(core.State(_NO_TOOLS, _outline(batch)))
        }
        labels = records.labels_in(log) | self._labels if calls else {}
        file = str(path) if isinstance(path := getattr(store, "path", None), Path) else None
        listed = partial(ListedCall, session_id=store.session_id, session_file=file, labels=labels)
        return [listed(**call) for call in calls.values()]


def _shared(log: Sequence[Entry]) -> set[str]:
    """The calls that wait under shared rules."""
    batch = _last_batch(log, on_branch=True)
    if not any(each.shared for each in records.of_kind(records.Asked, batch)):
        return set()
    outline = _outline(batch)
    waiting = {call.id for call in core.pending_calls(core.State(_NO_TOOLS, outline))}
    return waiting.intersection(outline.open.shared if outline.open else ())


def _last_batch(log: Sequence[Entry], on_branch: bool) -> list[Entry]:
    """The last reply or prompt, and all that follows it."""
    batch: list[Entry] = []
    for entry in reversed(log):
        if on_branch and batch and entry.id != batch[-1].parent_id:
            continue
        batch.append(entry)
        message = entry.message if isinstance(entry, MessageEntry) else None
        is_failed = isinstance(message, AssistantMessage) and message.failed
        if message and message.role != "toolResult" and not is_failed:
            break
    return batch[::-1]


def _outline(batch: Sequence[Entry]) -> core.Outline:
    return core.Outline().extended(batch, Rulebook(()))


def _has(entries: Sequence[Entry], kind: str) -> bool:
    return any(isinstance(each, CustomEntry) and each.custom_type == kind for each in entries)


def _by_id(calls: Sequence[ListedCall]) -> dict[str, ListedCall]:
    return {call.id: call for call in calls}


def _either(before: list[ListedCall], after: list[ListedCall]) -> list[ListedCall]:
    """The list that misses nothing, whether or not the write lands."""
    calls = _by_id(before)
    for new in after:
        old = calls.get(new.id, new)
        deadlines = old.expires, new.expires
        calls[new.id] = evolve(
            new,
            roles=tuple(dict.fromkeys([*old.roles, *new.roles])),
            expires=None if None in deadlines else max(filter(None, deadlines)),
        )
    return list(calls.values())
