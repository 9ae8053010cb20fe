"""The registers of one rule or fact by key, and the calls whose arguments name no key.

Such a call may find its key in its result, or may be about any key.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from rho_fsm.base.hash_trie import HashTrie
from rho_fsm.base.replace import replace
from rho_fsm.rules.registers import Machine, Mark, Register, blank_register
from rho_fsm.rules.rule import Fact, Rule


class Touch(NamedTuple):
    """A register that a call changes."""

    watch: int  # An index into `Rulebook.watches`.
    column: int
    key: str | None  # None if the arguments do not say what the call is about.
    values: tuple[Any, ...] = ()


class Registers(HashTrie[Register]):
    __slots__ = ()


class Keyed(Struct, frozen=True):
    """Registers that no call has changed are left out."""

    registers: Registers = Registers()
    owing: Registers = Registers()  # Those that do not let a run end, so that no turn scans all.
    keyless: tuple[Mark, ...] = ()  # Calls in doubt that may be about any key.
    # The id of a running call whose result will give its key, and the key of a later call.
    overtaken: tuple[tuple[str, str | None], ...] = ()

    def added(self, watch: Rule | Fact, touch: Touch, mark: Mark) -> "Keyed":
        if touch.key is not None:
            register: Any = self.registers.get(touch.key) or blank_register(watch, touch.values)
            return self._put(watch, touch.key, register.added(watch, mark))
        if reaches_every_key(watch, touch.column):
            return replace(self, keyless=(*self.keyless, mark))
        return self

    def settled(self, watch: Rule | Fact, key: str, call_id: str, mark: Mark | None) -> "Keyed":
        old: Any = self.registers.get(key)
        return self if old is None else self._put(watch, key, old.settled(watch, call_id, mark))

    def overtaking(self, call_ids: Iterable[str], key: str | None) -> "Keyed":
        """A call about `key`, or about any if that is None, comes after these running ones."""
        return replace(self, overtaken=(*self.overtaken, *[(each, key) for each in call_ids]))

    def ended_keyless(
        self, watch: Rule | Fact, touch: Touch, call_id: str, mark: Mark | None, is_late: bool
    ) -> "Keyed":
        """`touch` has the key that the call's result gave, if it gave one."""
        was_listed = any(each.id == call_id for each in self.keyless)
        later_keys = {key for each, key in self.overtaken if each == call_id}
        keyed = replace(
            self,
            keyless=tuple([each for each in self.keyless if each.id != call_id]),
            overtaken=tuple([each for each in self.overtaken if each[0] != call_id]),
        )
        if isinstance(watch, Rule) and not watch.takes_key_from_result(touch.column):
            doubts = [replace(mark, in_doubt=True, lacks_key=True)] if mark else []
            return replace(keyed, keyless=(*keyed.keyless, *doubts))
        everywhere, is_far_reaching = None, reaches_every_key(watch, touch.column)
        if mark and touch.key is None and is_far_reaching:
            if isinstance(watch, Fact) and watch.kind == "history":
                return keyed.added(watch, touch, mark) if mark.in_doubt else keyed
            everywhere = replace(mark, result=None)
        if is_far_reaching and not was_listed:  # It is being resolved.
            keyed = keyed._each(watch, lambda old: old.settled(watch, call_id, everywhere))
        elif everywhere and not everywhere.in_doubt:
            keyed = Keyed(keyless=keyed.keyless, overtaken=keyed.overtaken)
        elif everywhere:
            keyed = keyed._each(watch, lambda old: old.added(watch, everywhere))
        if mark and touch.key is not None and (is_late or later_keys & {None, touch.key}):
            mark = _out_of_order(watch, mark, keyed.registers.get(touch.key) is not None)
        return keyed.added(watch, touch, mark) if mark and touch.key is not None else keyed

    def _each(self, watch: Rule | Fact, change: Callable[[Any], Register]) -> "Keyed":
        keyed = self
        for key, old in self.registers.items():
            keyed = keyed._put(watch, key, change(old))
        return keyed

    def _put(self, watch: Rule | Fact, key: str, register: Register) -> "Keyed":
        owing = self.owing
        if isinstance(watch, Rule) and watch.can_owe and isinstance(register, Machine):
            owing = owing.changed(key, None if register.may_end(watch) else register)
        kept = None if register.is_blank else register
        return Keyed(self.registers.changed(key, kept), owing, self.keyless, self.overtaken)


def reaches_every_key(watch: Rule | Fact, column: int) -> bool:
    """Whether a call that does not say what it is about casts doubt on everything."""
    if isinstance(watch, Fact) and (watch.kind == "history" or column in watch.updating):
        return True
    return column in watch.undoing


def _out_of_order(watch: Rule | Fact, mark: Mark, key_is_used: bool) -> Mark | None:
    """Only its result says what the call was about, and later calls may have overtaken it."""
    if isinstance(watch, Rule):
        may_be_undone = watch.undoing or watch.scope == "prompt"
        return None if may_be_undone and mark.column not in watch.undoing else mark
    is_newest = watch.kind == "history" or not (key_is_used or watch.undoing or watch.updating)
    return mark if is_newest else replace(mark, result=None)
