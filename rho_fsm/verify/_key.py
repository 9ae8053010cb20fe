"""What makes two worlds the same to the explorer.

Every field counts unless its own metadata says otherwise, so a new field is explored by default.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias, get_type_hints

import attrs
from msgspec import Struct

from rho_fsm._key_marks import MARK
from rho_fsm._replace import replace
from rho_fsm.core import effects
from rho_fsm.entries import CustomEntry, MessageEntry
from rho_fsm.verify._world import CALL_ID, World

Shaper: TypeAlias = Callable[[Any], Hashable]

_REMEMBERED = 5_000
_ATOMS = frozenset({int, bool, float, type(None), type})


class Keys:
    """Makes the keys of one search.

    Each distinct part of a world gets a number, so that keys are short. Most of a world is the
    very objects of the world before it, so the numbers of frozen objects are remembered.
    """

    def __init__(self, with_sizes: bool) -> None:
        self._counted = (None, "size") if with_sizes else (None,)
        self._shapers = _Shapers(self._new_shaper)
        self._numbers: dict[Hashable, int] = {}
        self._recent: dict[int, tuple[object, Hashable]] = {}  # It keeps the objects alive.

    def of(self, world: World) -> Hashable:
        left = world.left
        if not (
            world.stepper.running
            or left.runs
            or left.notices
            or left.model_changes
            or left.resolutions
        ):
            return "over"  # Nothing more can happen, and the step that led here has been checked.
        monitor, shape = world.monitor, self.shape
        reply_id, disk, failed_reply = None, [], False
        for entry in reversed(monitor.log):  # Recovery reads no further back than the last reply.
            if isinstance(entry, MessageEntry):
                disk.append(str(entry.message.role))
                if entry.message.role == "assistant":
                    reply_id = entry.id
                    failed_reply = entry.message.failed and bool(entry.message.content)
                    break
            elif not isinstance(entry, CustomEntry):  # What the records say is in the outline.
                disk.append(entry.type)
        unanswered = world.state.outline.open is not None
        ran = [call_id for reply, call_id in monitor.ran if reply == reply_id]
        # A stop supersedes any other effect, whether or not it has started.
        unstarted = {
            each.id for each in world.stepper.unstarted if isinstance(each, effects.RunTool)
        }
        outstanding = [
            (type(effect).__name__, shape(getattr(effect, "call", None)), effect.id in unstarted)
            for effect in monitor.outstanding
        ]
        return (
            shape(world.state),
            shape(monitor),
            frozenset(outstanding),
            (tuple(sorted(disk)), frozenset(map(shape, ran))) if unanswered else None,
            failed_reply,  # The outline leaves it out, and so must the next request.
            left
            if left.runs
            else replace(left, crashes=0),  # With no run left, a crash ends it all.
            world.stepper.pauses,
            tuple([type(posted.input).__name__ for posted in world.stepper.inbox]),
        )

    def shape(self, value: Any) -> Hashable:
        return self._shapers[type(value)](value)

    def _shape_all(self, values: Iterable[Any]) -> Any:
        """An empty value stands for itself by its type, which spares most of the calls."""
        shapers = self._shapers
        return tuple(
            [
                each if (kind := type(each)) in _ATOMS else shapers[kind](each) if each else kind
                for each in values
            ]
        )

    def _new_shaper(self, kind: type) -> Shaper:
        if kind is str:
            return _shape_text
        if issubclass(kind, Mapping):
            return lambda value: frozenset(map(self._shape_all, value.items()))
        if issubclass(kind, frozenset | set):
            return lambda value: frozenset(map(self.shape, value))
        if issubclass(kind, tuple | list):
            return self._shape_all
        if issubclass(kind, Struct):
            hints = get_type_hints(kind, include_extras=True).items()
            marks = {name: getattr(hint, "__metadata__", [{}])[0] for name, hint in hints}
            return self._shaper_of_fields(marks, kind.__struct_config__.frozen)
        if attrs.has(kind):
            marks = {each.name: each.metadata for each in attrs.fields(kind)}
            return self._shaper_of_fields(marks, attrs.inspect(kind).is_frozen)
        return _itself

    def _shaper_of_fields(self, marks: dict[str, Mapping[str, str]], is_frozen: bool) -> Shaper:
        whole = [name for name, mark in marks.items() if mark.get(MARK) in self._counted]
        present = [name for name, mark in marks.items() if mark.get(MARK) == "presence"]
        read = operator.attrgetter("__class__", "__class__", *whole)  # Two make it give a tuple.
        numbers, recent, shape_all = self._numbers, self._recent, self._shape_all

        def shape(value: Any) -> Hashable:
            if known := recent.get(id(value)):
                return known[1]
            parts = shape_all(read(value))
            if present:
                parts = (parts, *[bool(getattr(value, name)) for name in present])
            # The pair cannot be taken for a field that holds a number.
            number = (numbers.setdefault(parts, len(numbers)), None)
            if is_frozen:
                if len(recent) >= _REMEMBERED:
                    recent.clear()
                recent[id(value)] = (value, number)
            return number

        return shape


class _Shapers(dict[type, Shaper]):
    def __init__(self, make: Callable[[type], Shaper]) -> None:
        self._make = make

    def __missing__(self, kind: type) -> Shaper:
        return self.setdefault(kind, self._make(kind))


def _shape_text(text: str) -> str:
    """A call's id becomes its place in the reply."""
    return text.partition("#")[2] if text.startswith(CALL_ID) else text


def _itself(value: Any) -> Hashable:
    return value  # type: ignore[no-any-return]
