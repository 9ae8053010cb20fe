"""The earlier steps of a total under a window. Its register keeps only the last few.

A row is a moment at which calls ended, with the total before it. It is found by either, so a window
is one look-up, and so is the time at which it frees.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from rho_fsm.ledger._database import Row, Transaction
from rho_fsm.rules.amounts import Number, restored
from rho_fsm.rules.registers import RUNNING, Step, Total
from rho_fsm.rules.rule import Rule

_OF_TOTAL = "FROM rho_fsm_ledger_steps WHERE address = ?"
_SINCE = f"SELECT ended, total_before {_OF_TOTAL} AND ended >= ? ORDER BY ended"
_BELOW = f"SELECT ended {_OF_TOTAL} AND size < ? ORDER BY size DESC, ended DESC LIMIT 1"


class Stored(Struct):
    """What a register knows of its stored steps."""

    last: int = 0  # The time of the last one.
    # The latest look-up, which holds until a step leaves the window: its start, and what it found.
    start: int = 0
    first: int = -1
    total_before: str = ""


class _Window(Total, frozen=True, kw_only=True):
    """A total that has only the first of its window's stored steps."""

    last_below: Callable[[Number], int]  # The time of the last step that began below a total.

    def frees_at(self, rule: Rule, now: int, room: Number) -> int | None:
        times = []
        for at in {0, *[mark.at for mark in self.doubts]} - {RUNNING}:
            left = room - sum([mark.amount for mark in self.doubts if mark.at > at])
            if left >= 0:
                times.append(max(at, self.last_below(self.total - left)) + (rule.within or 0))
        return min(times, default=None)


def since(transaction: Transaction, address: str, total: Total, known: Stored, start: int) -> Total:
    """The total, for judging a call by a window that has stored steps and begins at `start`."""

    def last_below(number: Number) -> int:
        if recent := [step.at for step in total.steps if step.before < number]:
            return recent[-1]
        [rows] = transaction.read((_BELOW, (address, _size(number))))
        return rows[0][0] if rows else 0

    if not known.start <= start <= known.first:
        [[found]] = transaction.read((f"{_SINCE} LIMIT 1", (address, start)))
        known.start, known.first, known.total_before = start, *found
    steps: Any = [Step(known.first, restored(known.total_before))]
    return _Window(total.values, total.total, steps, total.doubts, last_below=last_below)


def store(transaction: Transaction, address: str, total: Total, known: Stored) -> None:
    """Merge the total's steps with any stored ones that are later."""
    steps: list[Any] = list(total.steps)
    if (first := steps[0].at) <= known.last:
        [later] = transaction.read((_SINCE, (address, first)))
        steps[:0] = [(at, restored(before)) for at, before in later]
        transaction.write(f"DELETE {_OF_TOTAL} AND ended >= ?", address, first)
        known.first = known.first if known.first < first else -1
    amounts: dict[int, Number] = {}
    afters = [*(before for _, before in steps[1:]), total.total]
    for (at, before), after in zip(steps, afters, strict=True):
        amounts[at] = amounts.get(at, 0) + after - before
    rows, running = [], steps[0][1]
    for at in sorted(amounts):
        rows.append(row(address, at, running))
        running += amounts[at]
    transaction.insert("rho_fsm_ledger_steps", rows)
    known.last = max(amounts)


def row(address: str, at: int, before: Number) -> Row:
    return address, at, str(before), _size(before)


def _size(number: Number) -> str:
    """A text that sorts as the number does, to 18 decimal places, however large that is."""
    digits = f"{max(number, 0) * 10**18 // 1:x}"
    return f"{len(digits):03x}{digits}"
