"""What a rule or a fact remembers about one key: a machine's state, a total, or results.

A call is added when it starts, as a mark in doubt. When it ends, or the host finds out what became
of it, the mark is settled: replaced by a certain one, or removed if the call had no effect.
"""

from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Final, NamedTuple, TypeAlias

from msgspec import Struct

from rho_fsm.base.replace import replace
from rho_fsm.base.trail import Trail
from rho_fsm.rules.amounts import Number
from rho_fsm.rules.rule import Fact, Rule

RUNNING: Final = 2**60  # The time of a call that has not ended, which is inside every window.
_UNTOUCHED: Final = -1  # Like state 0, but no call has had this key, so nothing is owed for it.
_time = attrgetter("at")


class Mark(Struct, frozen=True):
    """One call, as far as a register needs it."""

    id: str
    tool: str
    column: int
    in_doubt: bool
    at: int = 0  # When it ended. It is 0 for a rule without a window.
    amount: Number = 1
    # The next three are only for facts.
    arguments: dict[str, Any] | None = None  # As the model wrote them, or a person edited them.
    result: str | None = None
    lost: bool = False  # Its result was too large to keep.
    lacks_key: bool = False  # It was made before its tool had an argument that the rule compares.


class Place(NamedTuple):
    state: int
    at: int = 0  # Under a window, the time of the call that led here.


class Machine(Struct, frozen=True):
    """The places that one machine may be in.

    There are several only after a mark in doubt. The marks since then are kept, with the place
    before them, so that the places can be worked out again once that mark is settled.
    """

    values: tuple[Any, ...] = ()
    places: tuple[Place, ...] = (Place(_UNTOUCHED),)
    origin: Place = Place(_UNTOUCHED)
    since: tuple[Mark, ...] = ()

    @property
    def doubts(self) -> Sequence[Mark]:
        return [mark for mark in self.since if mark.in_doubt]

    @property
    def is_blank(self) -> bool:
        return self.places[-1].state == _UNTOUCHED

    def added(self, rule: Rule, mark: Mark) -> "Machine":
        moved = tuple([_moved(rule, place, mark) for place in self.places])
        if moved == self.places:
            return self
        places = {*moved, *self.places} if mark.in_doubt else {*moved}
        if Place(0) in places and rule.may_end(0):
            places.discard(Place(_UNTOUCHED))
        if len(places) == 1:
            return Machine(self.values, tuple(places))
        origin = self.origin if self.since else self.places[0]
        return Machine(self.values, tuple(sorted(places)), origin, (*self.since, mark))

    def settled(self, rule: Rule, call_id: str, mark: Mark | None) -> "Machine":
        if not _has(self.since, call_id):
            return self
        machine = Machine(self.values, (self.origin,))
        for each in _swapped(self.since, call_id, mark):
            machine = machine.added(rule, each)
        return machine

    def states(self, rule: Rule, now: int) -> tuple[int, ...]:
        """Under a window, a machine falls back to its start once its last move is too old."""
        oldest = now - rule.within if rule.within else -1
        return tuple(sorted({max(state, 0) if at > oldest else 0 for state, at in self.places}))

    def may_end(self, rule: Rule) -> bool:
        return all(
            rule.may_end(max(state, 0)) or (state == _UNTOUCHED and bool(rule.same))
            for state, _ in self.places
        )


def _moved(rule: Rule, place: Place, mark: Mark) -> Place:
    target = rule.after(max(place.state, 0), mark.column)
    if target == 0 and place.state == _UNTOUCHED and rule.may_end(0):
        return place
    if not rule.within or target == 0:
        return Place(target)
    # A call renews the window if it would have led here from the start.
    renews = rule.after(0, mark.column) == target
    return Place(target, max(place.at, mark.at) if renews else place.at)


class Step(NamedTuple):
    at: int
    before: Number  # The total of all the calls before this one.


class Total(Struct, frozen=True):
    """A count or a sum. Under a window, `steps` finds the total since any time by bisection."""

    values: tuple[Any, ...] = ()
    total: Number = 0
    steps: Trail[Step] = Trail()
    doubts: tuple[Mark, ...] = ()

    @property
    def is_blank(self) -> bool:
        return not (self.total or self.doubts)

    def added(self, rule: Rule, mark: Mark) -> "Total":
        if mark.in_doubt:
            return replace(self, doubts=(*self.doubts, mark))
        steps = self.steps
        if rule.within and steps and mark.at < steps[-1].at:
            at = bisect_right(steps, mark.at, key=_time)
            later = [Step(each.at, each.before + mark.amount) for each in steps[at:]]
            steps = Trail([*steps[:at], Step(mark.at, steps[at].before), *later])
        elif rule.within:
            too_old = bisect_right(steps, mark.at - rule.within, key=_time)
            steps = steps.without_first(too_old).appended(Step(mark.at, self.total))
        return replace(self, total=self.total + mark.amount, steps=steps)

    def settled(self, rule: Rule, call_id: str, mark: Mark | None) -> "Total":
        if not _has(self.doubts, call_id):
            return self
        in_doubt = mark if mark and mark.in_doubt else None  # It keeps its place among them.
        rest = replace(self, doubts=_swapped(self.doubts, call_id, in_doubt))
        return rest.added(rule, mark) if mark and not in_doubt else rest

    def used(self, rule: Rule, now: int) -> tuple[Number, Number]:
        """The least and the most that the calls may have added up to."""
        least, doubts = self.total, self.doubts
        if rule.within:
            first = bisect_right(self.steps, now - rule.within, key=_time)
            least = self.total - self.steps[first].before if first < len(self.steps) else 0
            doubts = tuple([mark for mark in doubts if mark.at > now - rule.within])
        return least, least + sum([mark.amount for mark in doubts])

    def frees_at(self, rule: Rule, now: int, room: Number) -> int | None:
        """The first time at which no more than `room` is used, if time alone brings it."""
        if not (within := rule.within):
            return None

        def fits(at: int) -> bool:
            return self.used(rule, at + within)[1] <= room

        first = bisect_right(self.steps, False, key=lambda step: fits(step.at))
        ends = [each.at for each in (*self.steps[first : first + 1], *self.doubts)]
        return min((at + within for at in ends if at < RUNNING and fits(at)), default=None)


class Latest(Struct, frozen=True):
    """The last certain mark, and the marks in doubt after it. A mark without a result undoes."""

    values: tuple[Any, ...] = ()
    marks: tuple[Mark, ...] = ()

    @property
    def doubts(self) -> Sequence[Mark]:
        return [mark for mark in self.marks if mark.in_doubt]

    @property
    def is_blank(self) -> bool:
        return not self.marks

    def added(self, fact: Fact, mark: Mark) -> "Latest":
        return Latest(self.values, (*self.marks, mark) if mark.in_doubt else (mark,))

    def settled(self, fact: Fact, call_id: str, mark: Mark | None) -> "Latest":
        marks = _swapped(self.marks, call_id, mark)
        last = max((at for at, each in enumerate(marks) if not each.in_doubt), default=0)
        return Latest(self.values, marks[last:])

    def known(self, fact: Fact, now: int) -> Sequence[Mark] | None:
        if not self.marks or (last := self.marks[-1]).in_doubt or last.result is None:
            return None
        return None if fact.within and last.at <= now - fact.within else self.marks


class History(Struct, frozen=True):
    """The calls that took effect, in order of time."""

    values: tuple[Any, ...] = ()
    marks: Trail[Mark] = Trail()
    doubts: tuple[Mark, ...] = ()

    @property
    def is_blank(self) -> bool:
        return not (self.marks or self.doubts)

    def added(self, fact: Fact, mark: Mark) -> "History":
        if mark.in_doubt:
            return replace(self, doubts=(*self.doubts, mark))
        if self.marks and mark.at < self.marks[-1].at:
            return replace(self, marks=Trail(sorted([*self.marks, mark], key=_time)))
        too_old = self._count_too_old(fact, mark.at)
        return replace(self, marks=self.marks.without_first(too_old).appended(mark))

    def settled(self, fact: Fact, call_id: str, mark: Mark | None) -> "History":
        if not _has(self.doubts, call_id):
            return self
        rest = replace(self, doubts=_swapped(self.doubts, call_id, None))
        return rest.added(fact, mark) if mark else rest

    def known(self, fact: Fact, now: int) -> Sequence[Mark] | None:
        if any(not fact.within or mark.at > now - fact.within for mark in self.doubts):
            return None
        return self.marks[self._count_too_old(fact, now) :]  # type: ignore[no-any-return]

    def _count_too_old(self, fact: Fact, now: int) -> int:
        return bisect_right(self.marks, now - fact.within, key=_time) if fact.within else 0


Register: TypeAlias = Machine | Total | Latest | History


def blank_register(watch: Rule | Fact, values: Sequence[Any] = ()) -> Any:
    if isinstance(watch, Fact):
        return (Latest if watch.kind == "latest" else History)(tuple(values))
    return (Total if watch.form == "at_most" else Machine)(tuple(values))


def _has(marks: Sequence[Mark], call_id: str) -> bool:
    return any(mark.id == call_id and mark.in_doubt for mark in marks)


def _swapped(marks: Sequence[Mark], call_id: str, new: Mark | None) -> tuple[Mark, ...]:
    swapped = [new if mark.id == call_id and mark.in_doubt else mark for mark in marks]
    return tuple([mark for mark in swapped if mark])
