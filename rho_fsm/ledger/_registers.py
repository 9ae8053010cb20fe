"""The engine's registers in the database: read for one transaction, changed by the engine, saved.

A register is one row, however many calls it has counted.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Final

from msgspec import Struct, json
from msgspec.structs import astuple

from rho_fsm.base.replace import replace
from rho_fsm.base.trail import Trail
from rho_fsm.ledger import _calls, _steps
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import Query, Row, Transaction, among
from rho_fsm.ledger._tallies import ID_LENGTH, Tally
from rho_fsm.rules.amounts import restored
from rho_fsm.rules.engine import Attempt, Ending, Memory, Unresolved
from rho_fsm.rules.keyed import Keyed, Registers, Touch
from rho_fsm.rules.registers import RUNNING, Machine, Mark, Place, Step, Total, blank_register
from rho_fsm.rules.rule import Rule

_KEYLESS: Final = "*"  # In place of a key's digest, for the calls that may be about any key.
REGISTERS = "rho_fsm_ledger_registers"
SELECT_REGISTER = f"SELECT address, register FROM {REGISTERS} WHERE address"
OR_REPLACE = "ON CONFLICT (address) DO UPDATE SET register = excluded.register"
_encode = json.Encoder(enc_hook=str).encode  # A fraction becomes its text.
_FEW = 8  # A total takes in so many ends at a time, and stores so many steps. Most keys have fewer.


class MustBeAloneError(Exception):
    """The change reaches further than the transaction's locks. Begin again, in the mode "alone"."""


class Change(Struct, frozen=True):
    """A call starts, ends, or both. `booking.ending` is the ending that it had so far."""

    booking: Booking
    starts: bool
    ending: Ending | None = None


class Reach(Struct, frozen=True):
    """The registers of one tally that a change concerns."""

    tally: Tally
    call: Attempt  # As the tally reads it, and with an id that is unique in the ledger.
    touch: Touch
    key: str | None  # The touch's, or else the one in the call's result.
    address: str | None  # Of that key.
    is_whole: bool = False  # It may change every register.


def reaches_of(change: Change, tallies: Sequence[Tally]) -> list[Reach]:
    booking, ending, found = change.booking, change.ending, []
    plain = replace(booking.call, id=booking.id)
    for tally in tallies:
        reading = booking.readings.get(tally.id)
        call = replace(reading, id=plain.id) if reading else plain
        book = tally.book.labelled(booking.labels)
        for touch in book.touches(call):
            if booking.is_late and tally.rule.only_unlocks(touch.column):
                continue  # A call that is recorded before it may have undone it.
            key, is_whole = touch.key, False
            if key is None and ending:
                if ending.outcome == "took_effect":
                    key = book.touch_by_result(touch, call, ending.result).key
                is_resolved = not change.starts and booking.ending is not None
                undoes = is_resolved or (key is None and ending.outcome != "no_effect")
                is_whole = undoes and touch.column in tally.rule.undoing
            address = None if key is None else address_of(tally, key)
            found.append(Reach(tally, call, touch, key, address, is_whole))
    return found


def address_of(tally: Tally, key: str) -> str:
    """A key may be too long for an index."""
    return tally.id + hashlib.sha256(key.encode()).hexdigest()[:32]


class Sheet:
    """The registers that one transaction works on."""

    def __init__(self, transaction: Transaction, is_alone: bool) -> None:
        self._transaction, self._is_alone = transaction, is_alone
        self._has_locks = False
        self._doubts: list[tuple[Tally, str, Mark]] = []  # Marks whose calls may have ended.
        self.running: dict[str, str] = {}  # The records of the marks' calls that have not ended.
        # These are by address. A register that no call has changed is None.
        self._read: dict[str, Any] = {}
        self._changed: dict[str, Any] = {}
        self._steps: dict[str, _steps.Stored] = defaultdict(_steps.Stored)

    def load(self, reaches: Sequence[Reach], *also: Query) -> list[list[Row]]:
        """Lock and read the registers, in one exchange with the queries, whose rows it returns."""
        addresses, keyless, tallies, whole = set(), set(), {}, {}
        for reach in reaches:
            tallies[reach.tally.id] = tally = reach.tally
            if reach.address and reach.address not in self._read:
                addresses.add(reach.address)
            if undoing := tally.rule.undoing:
                keyless.add(tally.id + _KEYLESS)  # Its writers are alone, so it needs no lock.
                if reach.touch.key is None and reach.touch.column in undoing and not self._is_alone:
                    raise MustBeAloneError
            if reach.is_whole:
                whole[tally.id] = f"{SELECT_REGISTER} BETWEEN ? AND ?", (tally.id, f"{tally.id}~")
        if addresses and not self._is_alone:
            if self._has_locks:  # More locks could not be taken in order.
                raise MustBeAloneError
            self._transaction.lock("key", addresses)
            self._has_locks = True
        queries = [*also, *whole.values(), *among(SELECT_REGISTER, [*addresses, *keyless])]
        found = self._transaction.read(*queries) if queries else []
        self._read |= dict.fromkeys(addresses)
        for rows in found[len(also) :]:
            for address, text in rows:
                register, self._steps[address] = _read(text)
                self._read[address] = register
                # Without a window, a mark does not say whether its call has ended.
                marks = register if isinstance(register, tuple) else register.doubts
                tally = tallies[address[:ID_LENGTH]]
                self._doubts += [(tally, address, m) for m in marks if m.at in (0, RUNNING)]
        return found[: len(also)]

    @property
    def is_nearly_exact(self) -> bool:
        """Whether it only counts a few calls in full that may have had no effect, or be too old."""
        are_totals = all(tally.rule.form == "at_most" for tally, _, _ in self._doubts)
        return are_totals and len(self._doubts) < _FEW

    def take_in_endings(self) -> None:
        """Make the registers exact, by the ends that lazy calls have had since they were saved."""
        doubts, self._doubts = self._doubts, []
        if not doubts:
            return
        endings, running = _calls.progress(self._transaction, list({m.id for _, _, m in doubts}))
        self.running |= running
        is_out_of_order = False
        for tally, address, mark in doubts:
            if (ending := endings.get(mark.id)) and (register := self._get(address)):
                call = Attempt(mark.id, mark.tool, {})
                new = tally.book.mark(Touch(0, mark.column, None), call, ending)
                if (new := new and replace(new, amount=mark.amount)) != mark:
                    register = register.settled(tally.rule, mark.id, new)
                    self._changed[address] = None if register.is_blank else register
                    is_out_of_order |= bool(new and 0 < new.at <= self._steps[address].last)
        if is_out_of_order:  # A window can be looked up only among steps that are in order.
            self.save()

    def register(self, reach: Reach, rule: Rule, now: int) -> Machine | Total:
        """The register by which `rule` judges the call now."""
        address, values = reach.address, reach.touch.values
        assert address is not None
        found = self._get(address)
        register: Any = replace(found, values=values) if found else blank_register(rule, values)
        for mark in self._get(reach.tally.id + _KEYLESS) or ():
            register = register.added(reach.tally.rule, mark)
        if rule.within and (known := self._steps[address]).last > max(now - rule.within, 0):
            return _steps.since(self._transaction, address, register, known, now - rule.within + 1)
        return register  # type: ignore[no-any-return]

    def apply(self, reach: Reach, change: Change) -> None:
        ending = change.ending
        ending = ending.left_open() if ending and change.booking.lasting else ending
        book, call, touch, address = reach.tally.book, reach.call, reach.touch, reach.address
        if touch.key is None or address is None:
            return self._apply_keyless(reach, change, ending)
        rule = reach.tally.rule
        register = self._get(address) or blank_register(rule)
        if change.starts:
            register = register.added(rule, book.mark(touch, call, None))
        if ending:
            register = register.settled(rule, call.id, book.mark(touch, call, ending))
        self._changed[address] = None if register.is_blank else register

    def save(self) -> None:
        rows = []
        for address, register in self._changed.items():
            if register == self._read.get(address):
                continue
            self._read[address] = register
            if register is None:
                self._transaction.write(f"DELETE FROM {REGISTERS} WHERE address = ?", address)
                continue
            known = self._steps[address]
            steps = register.steps if isinstance(register, Total) and register.total else ()
            if steps and (len(steps) >= _FEW or steps[0].at <= known.last):
                _steps.store(self._transaction, address, register, known)
                register = self._read[address] = replace(register, steps=Trail())
            rows.append((address, written(register, known)))
        self._changed.clear()
        if rows:
            self._transaction.insert(REGISTERS, rows, OR_REPLACE)

    def _get(self, address: str) -> Any:
        return self._changed.get(address, self._read.get(address))

    def _apply_keyless(self, reach: Reach, change: Change, ending: Ending | None) -> None:
        """Give the engine a memory with the registers that the call may reach."""
        tally, call, booking = reach.tally, reach.call, change.booking
        book, keyless = tally.book.labelled(booking.labels), tally.id + _KEYLESS
        every = self._read | self._changed if reach.is_whole else {}
        # Only the key in the result means anything to the engine, so addresses stand for the rest.
        keys = {each: each for each in every if each.startswith(tally.id) and each != keyless}
        if reach.address and reach.key is not None:
            keys[reach.address] = reach.key
        known = {key: self._get(address) for address, key in keys.items()}
        memory = Memory((Keyed(Registers(known), keyless=self._get(keyless) or ()),))
        if change.starts:
            memory = book.started(memory, call)
        elif not booking.ending and self._was_undone(reach, booking):
            memory = replace(memory, unresolved={call.id: Unresolved(call, RUNNING)})
        elif earlier := booking.ending:
            earlier = earlier.left_open() if booking.lasting else earlier
            memory = replace(memory, unresolved={call.id: Unresolved(call, earlier.at)})
        else:
            memory = replace(memory, running={call.id: call})
        keyed = (book.ended(memory, call.id, ending) if ending else memory).of(0)
        self._changed |= {address: keyed.registers.get(key) for address, key in keys.items()}
        self._changed[keyless] = keyed.keyless or None

    def _was_undone(self, reach: Reach, booking: Booking) -> bool:
        """Whether a `since` call that started later may be about the key in this one's result."""
        rule = reach.tally.rule
        if reach.key is None or not rule.undoing or reach.touch.column in rule.undoing:
            return False
        tools = [rule.tools[column] for column in rule.undoing]
        [rows] = self._transaction.read(_calls.started_after(booking, tools))
        for later in map(_calls.read, rows):
            if rule.column(later.call.name) in rule.undoing:
                reached = reaches_of(Change(later, True), [reach.tally])
                if any(each.key in (None, reach.key) for each in reached):
                    return True
        return False


def written(register: Machine | Total | Sequence[Mark], known: _steps.Stored) -> str:
    state: list[Any]
    if isinstance(register, Total):
        state, marks = (
            ["total", register.total, list(register.steps), *astuple(known)],
            register.doubts,
        )
    elif isinstance(register, Machine):
        state, marks = ["machine", register.places, register.origin], register.since
    else:
        state, marks = [], tuple(register)
    listed = [(m.id, m.tool, m.column, m.in_doubt, m.at, m.amount) for m in marks]
    return _encode([listed, *state]).decode("ascii")


def _read(text: str) -> tuple[Any, _steps.Stored]:
    listed, *state = json.decode(text)
    marks = tuple([Mark(*each, amount=restored(amount)) for *each, amount in listed])  # type: ignore[misc]
    match state:
        case "total", total, steps, *known:
            recent = Trail([Step(at, restored(before)) for at, before in steps])
            return Total((), restored(total), recent, marks), _steps.Stored(*known)
        case "machine", places, origin:
            now_in = tuple([Place(*each) for each in places])
            return Machine((), now_in, Place(*origin), marks), _steps.Stored()
    return marks, _steps.Stored()
