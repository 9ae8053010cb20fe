"""The engine's registers in the database: read for one transaction, changed by the engine, saved.

A register is one row, however many calls it has counted. Under a window, a total also has a row
for each moment at which calls ended, with the total before it, so any window is one look-up.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from typing import Any, Final, NamedTuple

from rho_fsm.base.replace import replace
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import Row, Transaction, as_text
from rho_fsm.ledger._tallies import Tally
from rho_fsm.rules.amounts import Number, restored, stored
from rho_fsm.rules.engine import Ending, Keyed, Memory, Touch, Unresolved
from rho_fsm.rules.registers import Machine, Mark, Place, Total
from rho_fsm.rules.rule import Rule

_KEYLESS: Final = "*"  # In place of a key, for the marks of calls that may be about any key.
_TABLE, _ONE = "rho_fsm_ledger_registers", "WHERE tally = ? AND address = ?"
_SELECT = f"SELECT address, register FROM {_TABLE} WHERE tally = ?"
_STEPS = "FROM rho_fsm_ledger_steps WHERE address = ? AND ended >= ?"
_VALUES_IN_A_QUERY = 500
_FIRST_STEPS = 16  # Most windows have no more, so that one query answers all that the engine asks.


class MustBeAloneError(Exception):
    """The change reaches further than the transaction's locks. Begin again, in the mode "alone"."""


class Change(NamedTuple):
    """A call starts, ends, or both. `booking.ending` is the ending that it had so far."""

    booking: Booking
    starts: bool
    ending: Ending | None = None


class _Stored(NamedTuple):
    key: str
    register: Any  # A `Total` has no steps here.
    last_step: int = 0


class Sheet:
    """The registers that one transaction works on."""

    def __init__(self, transaction: Transaction, is_alone: bool) -> None:
        self._transaction, self._is_alone = transaction, is_alone
        self._stored: dict[str, _Stored | None] = {}  # By address.
        self._keyed: dict[str, Keyed] = {}  # By tally.

    def load(self, changes: Iterable[tuple[Tally, Change]]) -> None:
        """Lock and read all that the changes need. Call it once."""
        addresses, unlocked, whole = set[str](), set[str](), set[str]()
        for tally, (booking, starts, ending) in changes:
            book = tally.book.labelled(booking.labels)
            for touch in book.touches(booking.call):
                if tally.rule.undoing:  # Only a transaction that is alone changes this one.
                    unlocked.add(_address(tally.id, _KEYLESS))
                reaches_all = touch.key is None and touch.column in tally.rule.undoing
                if reaches_all and not self._is_alone:
                    raise MustBeAloneError
                if touch.key is None and ending and ending.outcome == "took_effect":
                    touch = book.touch_by_result(touch, booking.call, ending.result)
                if touch.key is not None:
                    addresses.add(_address(tally.id, touch.key))
                if reaches_all and ending:
                    is_resolved = not starts and booking.ending is not None
                    if is_resolved or (touch.key is None and ending.outcome != "no_effect"):
                        whole.add(tally.id)
        if not self._is_alone:
            self._transaction.lock("key", addresses)
        queries = [(_SELECT, [tally_id]) for tally_id in whole]
        for tally_id, group in groupby(sorted(addresses | unlocked), _tally_in):
            while part := list(islice(group, _VALUES_IN_A_QUERY)):
                marks = ",".join("?" * len(part))
                queries.append((f"{_SELECT} AND address IN ({marks})", [tally_id, *part]))
        for rows in self._transaction.read(*queries) if queries else ():
            for address, text in rows:
                self._stored[address] = found = _read(text)
                keyed = self._keyed.get(tally_id := _tally_in(address), Keyed())
                if found.key == _KEYLESS:
                    keyed = replace(keyed, keyless=found.register)
                else:
                    keyed = Keyed(
                        keyed.registers.changed(found.key, found.register), keyless=keyed.keyless
                    )
                self._keyed[tally_id] = keyed

    def apply(self, tally: Tally, change: Change) -> None:
        booking, starts, ending = change
        book, call = tally.book.labelled(booking.labels), replace(booking.call, id=booking.id)
        memory = Memory((self._keyed.get(tally.id, Keyed()),))
        ending = ending.left_open() if ending and booking.lasting else ending
        if starts:
            memory = book.started(memory, call)
        elif booking.ending:
            earlier = booking.ending.left_open() if booking.lasting else booking.ending
            memory = replace(memory, unresolved={call.id: Unresolved(call, earlier.at)})
        else:
            memory = replace(memory, running={call.id: call})
        self._keyed[tally.id] = (book.ended(memory, call.id, ending) if ending else memory).of(0)

    def register(self, tally: Tally, rule: Rule, touch: Touch, now: int) -> Machine | Total:
        """The register by which `rule` judges a call now."""
        assert touch.key is not None
        memory = Memory((self._keyed.get(tally.id, Keyed()),))
        register = tally.book.register(memory, 0, touch.key, touch.values)
        register = replace(register, values=touch.values)
        found = self._stored.get(address := _address(tally.id, touch.key))
        if isinstance(register, Total) and rule.within and found:
            moments = range(now - rule.within, found.last_step + 1)
            steps: Any = _StoredSteps(self._transaction, address, moments)
            return replace(register, steps=steps)
        return register  # type: ignore[no-any-return]

    def save(self) -> None:
        kept = set()
        for tally_id, keyed in self._keyed.items():
            keyless = [(_KEYLESS, keyed.keyless)] if keyed.keyless else []
            for key, register in (*keyed.registers.items(), *keyless):
                kept.add(address := _address(tally_id, key))
                old = self._stored.get(address)
                if old is None or old.register != register:
                    self._save(tally_id, address, _Stored(key, register), old)
        for address in self._stored.keys() - kept:
            self._transaction.write(f"DELETE FROM {_TABLE} {_ONE}", _tally_in(address), address)

    def _save(self, tally_id: str, address: str, new: _Stored, old: _Stored | None) -> None:
        last_step = old.last_step if old else 0
        if isinstance(new.register, Total) and new.register.steps and new.register.total:
            last_step = self._add_steps(address, new.register, last_step)
        text = _write(new._replace(last_step=last_step))
        if old:
            sql = f"UPDATE {_TABLE} SET register = ? {_ONE}"
            self._transaction.write(sql, text, tally_id, address)
        else:
            sql = f"INSERT INTO {_TABLE} VALUES (?, ?, ?)"
            self._transaction.write(sql, tally_id, address, text)

    def _add_steps(self, address: str, total: Total, last_step: int) -> int:
        """Merge the new steps with any stored ones that are later. Returns the last one's time."""
        transaction, steps = self._transaction, [tuple(each) for each in total.steps]
        first = total.steps[0].at
        if first <= last_step:
            query = f"SELECT ended, total_before {_STEPS} ORDER BY ended", (address, first)
            steps[:0] = [(at, restored(before)) for at, before in transaction.read(query)[0]]
            transaction.write(f"DELETE {_STEPS}", address, first)
        amounts: dict[Any, Number] = {}
        afters = [*(before for _, before in steps[1:]), total.total]
        for (at, before), after in zip(steps, afters, strict=True):
            amounts[at] = amounts.get(at, 0) + after - before
        running = steps[0][1]
        for at in sorted(amounts):
            sql = "INSERT INTO rho_fsm_ledger_steps VALUES (?, ?, ?)"
            transaction.write(sql, address, at, str(running))
            running += amounts[at]
        return int(max(amounts))


class _StoredSteps(Sequence["_StoredStep"]):
    """A step for every millisecond, whose total is read only if the engine asks for it."""

    def __init__(self, transaction: Transaction, address: str, moments: range) -> None:
        self._transaction, self._address, self._moments = transaction, address, moments
        self._first: list[Row] = []

    def __len__(self) -> int:
        return len(self._moments)

    def __getitem__(self, index: Any) -> Any:
        at = self._moments[index]
        return _StoredStep(at, self) if type(at) is int else [_StoredStep(t, self) for t in at]

    def total_before(self, at: int) -> Number:
        if not self._first:
            self._first = self._read(self._moments[0], _FIRST_STEPS)
        before = next((before for ended, before in self._first if ended >= at), None)
        return restored(before or self._read(at, 1)[0][1])

    def _read(self, at: int, count: int) -> list[Row]:
        sql = f"SELECT ended, total_before {_STEPS} ORDER BY ended LIMIT {count}"
        return self._transaction.read((sql, (self._address, at)))[0]


class _StoredStep(NamedTuple):
    at: int
    steps: _StoredSteps

    @property
    def before(self) -> Number:
        return self.steps.total_before(self.at)


def _address(tally_id: str, key: str) -> str:
    """A key may be too long for an index."""
    return f"{tally_id}:{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def _tally_in(address: str) -> str:
    return address.partition(":")[0]


def _write(found: _Stored) -> str:
    key, register, last_step = found
    if isinstance(register, Total):
        data = {"total": stored(register.total), "last_step": last_step}
        marks = register.doubts
    elif isinstance(register, Machine):
        data, marks = {"places": register.places, "origin": register.origin}, register.since  # type: ignore[dict-item]
    else:
        data, marks = {}, register
    listed = [[m.id, m.tool, m.column, m.in_doubt, m.at, stored(m.amount)] for m in marks]
    return as_text({"key": key, **data, "marks": listed})


def _read(text: str) -> _Stored:
    data = json.loads(text)
    marks = tuple([replace(Mark(*each), amount=restored(each[-1])) for each in data["marks"]])
    if "total" in data:
        total = Total(total=restored(data["total"]), doubts=marks)
        return _Stored(data["key"], total, data["last_step"])
    if "places" in data:
        places = tuple([Place(*each) for each in data["places"]])
        return _Stored(data["key"], Machine((), places, Place(*data["origin"]), marks))
    return _Stored(data["key"], marks)
