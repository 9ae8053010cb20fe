"""The rules engine's memory: which registers a call touches, and how its life changes them.

It is pure and stores nothing. The core, the ledger, the audit, the viewer and the prover each keep
a `Memory`, and pass every call through `started` and `ended`. `rules.judge` gives the verdicts.

A call that has started is a call of unknown outcome until it ends. So a batch, a crash and another
process need no cases of their own.
"""

import hashlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.base.trail import Trail
from rho_fsm.errors import ConfigError
from rho_fsm.outcomes import Outcome
from rho_fsm.rules.amounts import UNMEASURED, Number, exact
from rho_fsm.rules.keyed import Keyed, Touch, reaches_every_key
from rho_fsm.rules.registers import RUNNING, Machine, Mark, blank_register
from rho_fsm.rules.rule import ANY, Fact, Label, Rule, key_of


class Attempt(Struct, frozen=True):
    """A call as rules see it."""

    id: str
    name: str
    arguments: dict[str, Any]  # As the tool receives them, in JSON.
    written: dict[str, Any] | None = None  # What they were made from, if that differs.
    amounts: dict[str, Number] = {}  # What the rules' `of=` functions gave, by their digests.
    lacks: tuple[str, ...] = ()  # Arguments that its tool has come to require since it was made.


class Ending(Struct, frozen=True):
    outcome: Outcome
    at: int = 0
    ran: bool = True  # False if its start was stored, and the tool was never called.
    result: str | None = None  # The text that facts read.
    lost: bool = False  # It had a result that was too large to keep.
    abandoned: bool = False  # Nobody saw its tool end, as after a timeout or a stop.

    def left_open(self) -> "Ending":
        """For a call that others carry out, which may yet act if it was closed without a result."""
        return replace(self, at=RUNNING) if self.outcome == "unknown" else self


class Unresolved(Struct, frozen=True):
    call: Attempt
    at: Annotated[int, NOT_IN_KEY]


class Memory(Struct, frozen=True):
    """What the calls so far mean to one rulebook."""

    watched: tuple[Keyed, ...] = ()  # One for each watch, or none before the first call.
    running: dict[str, Attempt] = {}
    unresolved: dict[str, Unresolved] = {}
    said: Trail[str] = Trail()
    rules: Annotated[str | None, NOT_IN_KEY] = None  # The digest of the rulebook that made it.

    def of(self, watch: int) -> Keyed:
        return self.watched[watch] if self.watched else _UNUSED


_UNUSED = Keyed()


class Rulebook:
    """Some rules, with the facts that they read. `watches` has the rules first, in their order.

    A session's book remembers all but the shared rules. A `shared` one, a ledger's, has only those.
    """

    def __init__(
        self, rules: Sequence[Rule], labels: Mapping[str, Label] | None = None, shared: bool = False
    ) -> None:
        self.rules, self.labels, self._shared = tuple(rules), labels or {}, shared
        read = [fact for rule in rules for fact in rule.facts]
        facts = [fact for fact in dict.fromkeys(read) if fact.tools]
        self.watches: tuple[Rule | Fact, ...] = (*rules, *facts)
        self.reads_said = any(fact.kind == "said" for fact in read)
        self._index = {fact: index for index, fact in enumerate(facts, len(self.rules))}
        # For each function, the index of each fact that it reads, or None for one with no calls.
        self.facts_of = {
            each.id: [(fact, self._index.get(fact)) for fact in each.facts]
            for rule in rules
            for each in rule.functions
        }
        self._columns: dict[str, list[tuple[int, int, tuple[str, ...]]]] = {}

    @cached_property
    def digest(self) -> str:
        names = "\n".join(rule.name for rule in self.rules)
        return hashlib.sha256(names.encode(errors="replace")).hexdigest()[:16]

    def labelled(self, labels: Mapping[str, Label]) -> "Rulebook":
        """The same book, for the calls of a session with these labels."""
        if not any(rule.labels for rule in self.rules):
            return self
        book = object.__new__(Rulebook)  # A ledger does this for each call, and `copy` is slow.
        vars(book).update(vars(self), labels=labels)
        return book

    def check(self, memory: Memory) -> None:
        if memory.rules is not None and memory.rules != self.digest:
            raise ConfigError(
                "this outline was made for other rules, so the rules' states would be wrong: "
                "write outline_of(log, setup.rules)"
            )

    # What a call touches

    def columns(self, tool: str) -> list[tuple[int, int, tuple[str, ...]]]:
        """Each watch that follows the tool, with its column and the arguments that it compares."""
        if (found := self._columns.get(tool)) is None:
            found = []
            for index, watch in enumerate(self.watches):
                if (column := watch.column(tool)) is None:
                    continue
                if isinstance(watch, Fact):
                    found.append((index, column, watch.compared(tool)))
                else:
                    found.append((index, column, watch.same[column] if watch.same else ()))
            self._columns[tool] = found
        return found

    def touches(self, call: Attempt, only: Container[int] | None = None) -> tuple[Touch, ...]:
        found, arguments = [], call.arguments
        for index, column, names in self.columns(call.name):
            if only is not None and index not in only:
                continue
            watch = self.watches[index]
            if names == (ANY,):
                values: tuple[Any, ...] = (call.name, arguments)
            elif all(name in arguments for name in names):
                values = tuple([arguments[name] for name in names])
            elif isinstance(watch, Fact) or watch.takes_key_from_result(column):
                found.append(Touch(index, column, None))
                continue
            elif watch.tools[column] == ANY:
                continue
            elif any(name in call.lacks for name in names):
                found.append(Touch(index, column, None))
                continue
            else:
                values = tuple([arguments.get(name) for name in names])
            found.append(Touch(index, column, self._key(watch, values), values))
        return tuple(found)

    def touch_by_result(self, touch: Touch, call: Attempt, result: str | None) -> Touch:
        """A touch without a key gets one from the call's result, if that has the fields."""
        watch = self.watches[touch.watch]
        names = watch.compared(call.name) if isinstance(watch, Fact) else watch.same[touch.column]
        fields = _fields_in(result)
        values = tuple([call.arguments.get(name, fields.get(name)) for name in names])
        # An optional argument that was left out is a value too, for a call that only unlocks.
        if None in values and (isinstance(watch, Fact) or touch.column in watch.undoing):
            return touch
        return Touch(touch.watch, touch.column, self._key(watch, values), values)

    def reads_result(self, tool: str) -> bool:
        """Whether the tool's result must be kept whole."""
        for index, column, names in self.columns(tool):
            watch = self.watches[index]
            if isinstance(watch, Fact) or (names and watch.takes_key_from_result(column)):
                return True
        return False

    def is_perishable(self, tool: str) -> bool:
        """Whether time alone can change what an agent's own core finds about a call."""
        for rule in self._rules_about(tool):
            if rule.within and rule.scope != "shared":
                return True
            if any(fact.within or fact.kind in ("now", "deps") for fact in rule.facts):
                return True
        return False

    def shares(self, tool: str) -> bool:
        """Whether a shared rule follows the tool."""
        return any(rule.scope == "shared" for rule in self._rules_about(tool))

    def _rules_about(self, tool: str) -> list[Rule]:
        return [self.rules[at] for at, _, _ in self.columns(tool) if at < len(self.rules)]

    def _key(self, watch: Rule | Fact, values: tuple[Any, ...]) -> str:
        if isinstance(watch, Fact):
            return key_of(values)
        if watch.scope == "shared":
            values = (*values, *[self.labels.get(name) for name in watch.labels])
        return watch.key(values)

    # A call's life

    def started(self, memory: Memory, call: Attempt) -> Memory:
        """A call that starts again after a crash is still one call."""
        if call.id in memory.running:
            return memory
        watched = self._watched(memory)
        for touch in self.touches(call, self.remembered):
            watch, keyed = self.watches[touch.watch], watched[touch.watch]
            mark = self.mark(touch, call, None)
            assert mark is not None
            can_overtake = isinstance(watch, Fact) or touch.column in watch.undoing
            if memory.running and can_overtake and not _is_blind_look_up(watch, touch):
                earlier = self._keyless_among(memory.running.values(), touch.watch)
                keyed = keyed.overtaking(earlier, touch.key)
            watched[touch.watch] = keyed.added(watch, touch, mark)
        running = memory.running | {call.id: call}
        return Memory(tuple(watched), running, memory.unresolved, memory.said, self.digest)

    def ended(self, memory: Memory, call_id: str, ending: Ending) -> Memory:
        """End a running call, or resolve one of unknown outcome, which keeps its time.

        One that ended at `RUNNING` may act at any later time, so it takes that of its resolution.
        """
        running, unresolved = dict(memory.running), memory.unresolved
        is_late = call_id not in running
        if (call := running.pop(call_id, None)) is None:
            if call_id not in unresolved:
                return memory
            unresolved = dict(unresolved)
            earlier = unresolved.pop(call_id)
            call = earlier.call
            ending = ending if earlier.at == RUNNING else replace(ending, at=earlier.at)
        if ending.outcome == "unknown":
            unresolved = unresolved | {call_id: Unresolved(call, ending.at)}
        watched = self._watched(memory)
        for touch in self.touches(call, self.remembered):
            watch, keyed = self.watches[touch.watch], watched[touch.watch]
            mark = self.mark(touch, call, ending)
            if touch.key is not None:
                watched[touch.watch] = keyed.settled(watch, touch.key, call_id, mark)
                continue
            found = touch
            if ending.outcome == "took_effect":
                found = self.touch_by_result(touch, call, ending.result)
            if _is_blind_look_up(watch, touch) and ending.outcome != "no_effect" and not is_late:
                before = takewhile(lambda each: each is not call, memory.running.values())
                keyed = keyed.overtaking(self._keyless_among(before, touch.watch), found.key)
            watched[touch.watch] = keyed.ended_keyless(watch, found, call_id, mark, is_late)
        return Memory(tuple(watched), running, unresolved, memory.said, memory.rules)

    def passed(
        self, memory: Memory, call: Attempt, ending: Ending, touches: Sequence[Touch]
    ) -> Memory:
        """`started` and `ended` in one quicker step, for a call that will not be resolved later."""
        watched = self._watched(memory)
        for touch in touches:
            if touch.watch not in self.remembered:
                continue
            if touch.key is None:
                return self.ended(self.started(memory, call), call.id, ending)
            if mark := self.mark(touch, call, ending):
                watch, keyed = self.watches[touch.watch], watched[touch.watch]
                watched[touch.watch] = keyed.added(watch, touch, mark)
        return replace(memory, watched=tuple(watched), rules=self.digest)

    def prompted(self, memory: Memory, text: str) -> Memory:
        """The user has sent a message."""
        pairs = zip(self.watches, memory.watched, strict=False)
        watched = [_UNUSED if isinstance(w, Rule) and w.scope == "prompt" else k for w, k in pairs]
        said = memory.said.appended(text) if self.reads_said else memory.said
        return replace(memory, watched=tuple(watched), said=said, rules=self.digest)

    def mark(self, touch: Touch, call: Attempt, ending: Ending | None) -> Mark | None:
        """What the call leaves in a register, while it runs (no `ending`) or once it has ended."""
        watch, column = self.watches[touch.watch], touch.column
        outcome, at = (ending.outcome, ending.at) if ending else ("unknown", RUNNING)
        if isinstance(watch, Rule):
            if ending and ending.ran and column in watch.reading:
                outcome = "took_effect"
            if outcome == "no_effect":
                return None
            at, amount = at if watch.within else 0, _amount(watch, call)
            return Mark(call.id, call.name, column, outcome == "unknown", at, amount)
        is_source = watch.kind == "latest" and column not in watch.updating | watch.undoing
        if ending and outcome == "no_effect" and not (is_source and ending.ran):
            return None
        if ending is None or outcome != "took_effect" or column in watch.undoing:
            return Mark(call.id, call.name, column, outcome == "unknown", at)
        arguments = call.arguments if call.written is None else call.written
        return Mark(call.id, call.name, column, False, at, 1, arguments, ending.result, ending.lost)

    def _keyless_among(self, calls: Iterable[Attempt], watch: int) -> list[str]:
        touched = ((call.id, self.touches(call, [watch])) for call in calls)
        return [call_id for call_id, found in touched if found and found[0].key is None]

    def _watched(self, memory: Memory) -> list[Keyed]:
        return list(memory.watched) or [_UNUSED] * len(self.watches)

    @cached_property
    def remembered(self) -> set[int]:
        """A ledger keeps the registers of shared rules, and `only_if` needs none."""
        if self._shared:
            return {index for index, rule in enumerate(self.rules) if rule.scope == "shared"}
        return {
            index
            for index, watch in enumerate(self.watches)
            if isinstance(watch, Fact) or (watch.scope != "shared" and (watch.form != "only_if"))
        }

    # Reading the memory

    def register(self, memory: Memory, watch: int, key: str, values: Sequence[Any] = ()) -> Any:
        keyed, watcher = memory.of(watch), self.watches[watch]
        register: Any = keyed.registers.get(key) or blank_register(watcher, values)
        for mark in keyed.keyless:
            register = register.added(watcher, mark)
        return register

    def debts(self, memory: Memory) -> Iterator[tuple[Rule, Machine]]:
        """The machines that do not allow a run to be done."""
        for index, rule in enumerate(self.rules):
            if rule.can_owe:
                keys = sorted(memory.of(index).owing) if rule.same else [""]
                for machine in (self.register(memory, index, key) for key in keys):
                    if not machine.may_end(rule):
                        yield rule, machine

    def hides(self, memory: Memory, tool: str) -> bool:
        """Whether a rule with `hide` would refuse the tool, so that it is not to be offered."""
        for index, column, _ in self.columns(tool):
            if isinstance(rule := self.watches[index], Rule) and rule.hide:
                states = self.register(memory, index, "").states(rule, 0)
                if not all(rule.allows(state, column) for state in states):
                    return True
        return False


def _is_blind_look_up(watch: Rule | Fact, touch: Touch) -> bool:
    """It changes only the key that its result will name, so it overtakes nothing until it ends."""
    is_keyless = isinstance(watch, Fact) and touch.key is None
    return is_keyless and not reaches_every_key(watch, touch.column)


def _amount(rule: Rule, call: Attempt) -> Number:
    if rule.amount_by:
        return call.amounts.get(rule.amount_by.digest, UNMEASURED)
    # Only a call from before the rule can have an amount that the rule refuses.
    amount = exact(call.arguments.get(rule.of)) if rule.of else 1
    return UNMEASURED if amount is None else max(amount, 0)


def _fields_in(result: str | None) -> dict[str, Any]:
    try:
        data = msgspec.json.decode(result or "")
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}
