"""The registers of rules and facts, in two forms: one for proofs, and one for examples.

Every cell starts at 0. A step reads what the steps before it wrote.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import z3

from rho_fsm.rules.proof.values.symbols import Symbols, Term, Truth, both, choose, implies, no

Cell: TypeAlias = tuple[int, str]  # A watch, and one of the numbers in its registers.
Key: TypeAlias = Sequence[Term]  # In a write, a part that is None stands for every value.


def matches(key: Key, other: Key) -> Truth:
    return both(*[a == b for a, b in zip(key, other, strict=True) if a is not None and a is not b])


class Followed:
    """Keeps one register of each watch, the one whose key is `followed`. Any other holds anything.

    Time is counted from the moment at which the claim is broken. So a total under a window keeps
    only the calls that are inside the window then, and at any earlier moment it may be higher.
    """

    def __init__(self, symbols: Symbols, followed: Sequence[Key], fractional: set[Cell]) -> None:
        self._symbols, self._followed = symbols, followed
        self.fractional = fractional  # The totals that are not whole. More may be found.
        self.before: dict[Cell, Term] = {}
        self._after: dict[Cell, Term] = {}
        self._cleared: dict[int, Truth] = {}

    def read(self, cell: Cell, key: Key) -> Term:
        own, is_followed = self._own(cell), matches(key, self._followed[cell[0]])
        if is_followed is True:
            return own
        other = self._symbols.apply(("elsewhere", cell, _ids(key)), own.sort())
        return choose(is_followed, own, other)

    def write(self, cell: Cell, key: Key, when: Truth, value: Term) -> None:
        when = both(when, matches(key, self._followed[cell[0]]))
        self._after[cell] = choose(when, value, self._after.get(cell, self._own(cell)))

    def total(self, cell: Cell, key: Key, now: Term, within: int | None) -> Term:
        self._symbols.assume((total := self.read(cell, key)) >= 0)
        if not within:
            return total
        more = self._symbols.apply(("earlier", cell, _ids(key)), total.sort())
        self._symbols.assume(both(more >= 0, implies(now == 0, more == 0)))
        return total + more

    def add(
        self, cell: Cell, key: Key, when: Truth, amount: Term, at: Term, within: int | None
    ) -> None:
        if amount.is_real() and cell not in self.fractional:
            self.fractional.add(cell)
            return
        self.write(cell, key, both(when, not within or at > -within), self._own(cell) + amount)

    def clear(self, watch: int, key: Key, when: Truth) -> None:
        self._cleared[watch] = both(when, matches(key, self._followed[watch]))

    def after(self, cell: Cell) -> Term:
        zero = self.before[cell].sort().cast(0)
        kept = self._after.get(cell, self.before[cell])
        return choose(self._cleared.get(cell[0], False), zero, kept)

    def _own(self, cell: Cell) -> Term:
        if cell not in self.before:
            sort = z3.RealSort() if cell in self.fractional else z3.IntSort()
            self.before[cell] = self._symbols.fresh(sort)
        return self.before[cell]


class _Change(NamedTuple):
    cell: Cell | None  # None clears all the cells of a watch.
    key: Key
    when: Truth
    value: Term
    at: Term = None


class Written:
    """Keeps every write of a bounded run, and so all its registers."""

    def __init__(self) -> None:
        self._changes: dict[int, list[_Change]] = {}
        self._pending: list[tuple[int, _Change]] = []

    def read(self, cell: Cell, key: Key) -> Term:
        value = z3.IntVal(0)
        for each in self._changes.get(cell[0], ()):
            if each.cell in (cell, None):
                value = choose(both(each.when, matches(each.key, key)), each.value, value)
        return value

    def write(self, cell: Cell, key: Key, when: Truth, value: Term) -> None:
        self._pending.append((cell[0], _Change(cell, key, when, value)))

    def total(self, cell: Cell, key: Key, now: Term, within: int | None) -> Term:
        total, is_kept = z3.IntVal(0), True
        for each in reversed(self._changes.get(cell[0], ())):
            applies = both(each.when, matches(each.key, key))
            if each.cell is None:
                is_kept = both(is_kept, no(applies))
            elif each.cell == cell:
                counts = both(applies, is_kept, not within or each.at > now - within)
                total = total + choose(counts, each.value, 0)
        return total

    def add(
        self, cell: Cell, key: Key, when: Truth, amount: Term, at: Term, within: int | None
    ) -> None:
        self._pending.append((cell[0], _Change(cell, key, when, amount, at)))

    def clear(self, watch: int, key: Key, when: Truth) -> None:
        self._pending.append((watch, _Change(None, key, when, z3.IntVal(0))))

    def end_step(self) -> None:
        for watch, change in self._pending:
            if change.when is not False:
                self._changes.setdefault(watch, []).append(change)
        self._pending = []


def _ids(key: Key) -> Hashable:
    return tuple([each.get_id() for each in key])
