"""What drivers do with a ledger: judge and reserve a call, settle it, and list those that wait.

Each method blocks, may be called from any thread, and is safe to repeat.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rho_fsm.base.replace import replace
from rho_fsm.errors import RefusedError
from rho_fsm.ledger import _calls, _inbox, _late
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._counting import count_earlier
from rho_fsm.ledger._database import Database, LedgerError, T, Transaction, Trouble, escaped
from rho_fsm.ledger._inbox import ListedCall
from rho_fsm.ledger._late import LateCall
from rho_fsm.ledger._reading import SharedRules, UncountableError
from rho_fsm.ledger._registers import Change, MustBeAloneError, Reach, Sheet, reaches_of
from rho_fsm.ledger._tallies import Tally, save_tallies, tallies_in
from rho_fsm.outcomes import Approval, Objection
from rho_fsm.rules.engine import Attempt, Ending
from rho_fsm.rules.judge import Finding, objection
from rho_fsm.rules.registers import Machine, Total

GAP_SECONDS = 0.02  # SQLite keeps no queue, so a long job leaves gaps for other processes.


class Request(NamedTuple):
    booking: Booking  # Its `started` is when the session asked.
    findings: Sequence[Finding] = ()
    approvals: Sequence[Approval] = ()
    hold: bool = True


class Verdict(NamedTuple):
    objections: tuple[Objection, ...] = ()
    # If the verdict may change when a running call ends: when the newest such call started.
    rival_started: int | None = None
    unavailable: str | None = None


class _Writer:
    """One transaction about one call.

    The registers that a `new` call reaches in the tallies `last_seen` are read along with its
    record. That saves an exchange, unless the tallies have changed.
    """

    def __init__(
        self,
        transaction: Transaction,
        is_alone: bool,
        call_id: str,
        new: Change | None,
        last_seen: Mapping[str, Tally],
    ) -> None:
        self.transaction, self._is_alone, self.tallies = transaction, is_alone, last_seen
        self.sheet, self._last_seen = Sheet(transaction, is_alone), last_seen
        self._new = None if is_alone else new
        self._foreseen = self._reaches_of(self._new) if self._new else []
        transaction.lock("session", [call_id])
        [found] = self.sheet.load(self._foreseen, _calls.where("id = ?", call_id))
        self.tallies = tallies_in(transaction.tallies)
        self.known = _calls.read(found[0]) if found else None

    def bring_up_to_date(self, tally: Tally, reread: Callable[[Booking], Attempt]) -> bool:
        tally = self.tallies.get(tally.id) or tally._replace(counted_to=0)
        if tally.counted_to is not None:
            self._be_alone()
            self._store(tally := count_earlier(self.transaction, tally, reread))
        return tally.counted_to is None

    def prepare(self, change: Change) -> list[Reach]:
        """Load the registers for the change."""
        if change is self._new and self.tallies is self._last_seen:
            return self._foreseen
        self.sheet.load(reaches := self._reaches_of(change))
        return reaches

    def commit(self, reaches: list[Reach], change: Change) -> None:
        booking = change.booking
        for reach in reaches:
            if booking.position is not None or reach.tally.reads_alike(booking):
                self.sheet.apply(reach, change)
            else:  # The next agent that reads calls as the tally does will count from here on.
                self._be_alone()
                [[(last,)]] = self.transaction.read(_calls.LAST_POSITION)
                self._store(reach.tally._replace(counted_to=last))
        self.sheet.save()

    def change(self, change: Change) -> None:
        reaches = self.prepare(change)
        self.sheet.take_in_endings()
        self.commit(reaches, change)

    def record(self, booking: Booking) -> None:
        """Count and store a call that had no reservation."""
        if booking.ending is None or booking.ending.ran:
            self.change(Change(booking, True, booking.ending))
        _calls.save(self.transaction, booking)

    def release(self, booking: Booking) -> None:
        """Forget a call that never started."""
        if booking.ending is None or booking.is_lazy:  # No mark may outlast it, as its id may.
            self.change(Change(booking, False, Ending("no_effect", ran=False)))
        _calls.delete(self.transaction, booking)

    def _reaches_of(self, change: Change) -> list[Reach]:
        tallies = [tally for tally in self.tallies.values() if tally.has_counted(change.booking)]
        return reaches_of(change, tallies)

    def _be_alone(self) -> None:
        if not self._is_alone:
            raise MustBeAloneError

    def _store(self, tally: Tally) -> None:
        self.tallies = {**self.tallies, tally.id: tally}
        save_tallies(self.transaction, self.tallies.values())


class Book:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.fingerprints: dict[str, str] = {}  # For `SharedRules`.
        self.filled = OrderedDict[str, Any]()  # By session, for the drivers' `Filler`.
        self._tallies: Mapping[str, Tally] = {}  # As they were when last seen.

    def reserve(self, shared: SharedRules, request: Request, now: int) -> Verdict | None:
        """Judge the call, and hold its place if it is to run, in one transaction.

        None means that other work came first, such as counting earlier calls: ask again.
        """
        booking = replace(request.booking, readers=shared.readers(request.booking.call.name))
        change = Change(booking, starts=True)

        def work(writer: _Writer) -> Verdict | None:
            if (known := writer.known) is None:
                return _reserve(writer, shared, request, change, now)
            if known.ending is None and known.call.arguments == booking.call.arguments:
                return Verdict(known.overruled)  # The first answer was lost.
            if why := _why_not_again(known, booking):
                return Verdict(unavailable=why)
            writer.release(known)
            return None

        try:
            return self._write(booking.id, work, change)
        except UncountableError as error:
            trouble: Trouble = "has an earlier call that a rule cannot count"
            raise LedgerError(self.database.name, trouble, str(error)) from None

    def settle(self, booking: Booking) -> None:
        """Record how a call ended. If it has no reservation, none can be made for it afterwards."""
        ending = booking.ending
        assert ending is not None

        def work(writer: _Writer) -> None:
            if writer.known:
                return _end(writer, writer.known, ending)
            writer.record(booking)

        if not self.database.run("write", partial(_calls.end_if_lazy, booking)):
            self._write(booking.id, work)

    def lacks(self, calls: Sequence[LateCall]) -> list[tuple[str, LateCall]]:
        return self.database.run("read", lambda t: _late.lacking(t, calls)) if calls else []

    def add(self, lacking: tuple[str, LateCall]) -> bool:
        """Record or correct one of the calls that `lacks` gave. Returns whether it is new."""
        call_id, call = lacking
        booking, is_a_forks = call.booking, call_id != call.booking.id

        def record(writer: _Writer) -> bool:
            if writer.known or not _late.claim(writer.transaction, call, take_over=is_a_forks):
                return False
            writer.record(replace(booking, is_late=True))
            return True

        def end(ending: Ending, writer: _Writer) -> bool:
            if writer.known:
                _end(writer, writer.known, ending)
            return writer.known is not None

        if booking.ending and self._write(call_id, partial(end, booking.ending)):
            return False
        # A call that is still open goes under the id by which its session will settle it.
        is_new = self._write(booking.id, record)
        if is_a_forks:
            self._write(call_id, partial(end, Ending("no_effect", booking.started)))
        return is_new and not is_a_forks

    def learn(self, session_id: str, call_id: str, ending: Ending | None) -> None:
        """Record what the session's log shows of a reserved call. None: it has never started."""

        def work(writer: _Writer) -> None:
            if (known := writer.known) is None:
                return
            if ending:
                _end(writer, known, ending)
            elif known.ending and known.outcome != "no_effect":  # The ledger knows more.
                _end(writer, known, known.ending)
            else:
                writer.release(known)

        self._write(_calls.id_of(session_id, call_id), work)

    def resolve(self, session_id: str, call_id: str, ending: Ending) -> None:
        def work(writer: _Writer) -> None:
            known, call = writer.known, f"the call {call_id!r} of session {session_id}"
            if known is None:
                raise RefusedError(f"the ledger has no record of {call}")
            if known.outcome == ending.outcome:
                return
            if known.outcome == "took_effect" or (known.ending and not known.ending.ran):
                did = "took effect" if known.outcome == "took_effect" else "never ran"
                raise RefusedError(f"{call} is not unresolved: it {did}")
            [rows] = writer.transaction.read(_inbox.of_session(session_id))
            if is_suspended(known, [_inbox.read(text) for (text,) in rows]):
                raise RefusedError(f"{call} waits for an answer: give that to its session")
            _end(writer, known, ending, untold=True)

        self._write(_calls.id_of(session_id, call_id), work)

    def open_items(self, session_id: str) -> tuple[list[Booking], list[ListedCall]]:
        """The session's calls that are unsettled or untold, and those listed as waiting."""
        queries = [_calls.where("is_open = 1 AND session_id = ?", escaped(session_id))]
        queries.append(_inbox.of_session(session_id))
        booked, listed = self.database.run("read", lambda transaction: transaction.read(*queries))
        return list(map(_calls.read, booked)), [_inbox.read(text) for (text,) in listed]

    def list_waiting(self, session_id: str, calls: Sequence[ListedCall]) -> None:
        """Make these the calls of the session that are listed as waiting."""

        def work(transaction: Transaction) -> None:
            transaction.lock("session", [escaped(session_id)])
            _inbox.replace_all(transaction, session_id, calls)

        self.database.run("write", work)

    def _write(self, call_id: str, work: Callable[[_Writer], T], new: Change | None = None) -> T:
        def attempt(is_alone: bool, transaction: Transaction) -> T:
            writer = _Writer(transaction, is_alone, call_id, new, self._tallies)
            self._tallies = writer.tallies
            return work(writer)

        try:
            return self.database.run("write", partial(attempt, False))
        except MustBeAloneError:
            return self.database.run("alone", partial(attempt, True))


def is_suspended(booking: Booking, waiting: Sequence[ListedCall]) -> bool:
    """Whether it waits for its result, or its nested agent waits. `waiting` is of its session."""
    call_id = booking.call.id
    return booking.ending is None and any(
        each.needs == "result" if each.id == call_id else each.id.startswith(f"{call_id}/")
        for each in waiting
    )


def _why_not_again(known: Booking, new: Booking) -> str | None:
    if known.ending and known.ending.ran:
        return "the ledger shows that it has been made before"
    last_heard = known.ending.at if known.ending else known.started
    return "the run ended first" if new.started <= last_heard else None


def _reserve(
    writer: _Writer, shared: SharedRules, request: Request, change: Change, now: int
) -> Verdict | None:
    booking, findings = change.booking, {each.function: each for each in request.findings}
    tallied = [each for each in shared.tallied if each[0].column(booking.call.name) is not None]
    for rule, tally in tallied:
        if not writer.bring_up_to_date(tally, partial(shared.reread, rule, tally, now)):
            return None
    reaches = writer.prepare(change)
    # A call without a key is never forbidden: its result will give the key.
    keyed = {reach.tally.id: reach for reach in reaches if reach.address}

    def judged() -> list[tuple[Objection, Machine | Total]]:
        found = []
        for rule, tally in tallied:
            if reach := keyed.get(tally.id):
                register, column = writer.sheet.register(reach, rule, now), reach.touch.column
                if against := objection(rule, register, column, booking.call, findings, now):
                    found.append((against, register))
        return found

    found = []
    if not writer.sheet.is_nearly_exact or judged():  # Most calls fit in without that look-up.
        writer.sheet.take_in_endings()
        found = judged()
    objections = tuple([against for against, _ in found])
    standing = [each for each in found if not any(a.overrules(each[0]) for a in request.approvals)]
    if request.hold and not standing:
        writer.commit(reaches, change)
        is_lazy = not booking.lasting and len(keyed) == len(reaches)
        booking = replace(booking, started=now, overruled=objections, is_lazy=is_lazy)
        _calls.save(writer.transaction, booking)
    if not standing or any(each.certain and not each.asks for each, _ in standing):
        return Verdict(objections)
    running = writer.sheet.running  # As when they were judged, for a lazy end waits for no lock.
    doubts = [mark for each, register in standing if not each.certain for mark in register.doubts]
    rivals = [running[mark.id] for mark in doubts if mark.id in running]
    return Verdict(objections, _calls.newest_start(rivals))


def _end(writer: _Writer, known: Booking, ending: Ending, untold: bool = False) -> None:
    """An outcome may become certain. A certain one changes only to took_effect."""
    is_late = known.is_late
    if known.ending is None:
        writer.change(Change(known, False, ending))
    elif known.outcome == "unknown" and not ending.ran:
        return  # That is the end of a second attempt, which was refused.
    elif known.outcome == "unknown" and ending.outcome != "unknown":
        ending = ending if known.lasting else replace(ending, at=known.ending.at)
        writer.change(Change(known, False, ending))
    elif known.outcome == "no_effect" and ending.outcome == "took_effect":
        is_late = True
        writer.change(Change(replace(known, is_late=True), True, ending))
    elif known.untold and ending.outcome != "unknown":
        ending = known.ending
    else:
        return
    _calls.save(writer.transaction, replace(known, ending=ending, untold=untold, is_late=is_late))
