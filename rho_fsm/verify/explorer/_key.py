"""Computes the key by which the explorer recognises two worlds as the same.

Every field is part of the key unless its metadata says otherwise, so a new field is explored by
default.
"""

import functools
import hashlib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, Literal, TypeAlias, Union, get_args, get_origin, get_type_hints

import attrs
import msgspec

from rho_fsm import core
from rho_fsm.base.key_marks import MARK
from rho_fsm.base.replace import replace
from rho_fsm.core import effects
from rho_fsm.entries import CustomEntry, MessageEntry
from rho_fsm.rules.engine import Memory
from rho_fsm.verify.explorer._scenario import Scenario
from rho_fsm.verify.explorer._world import CALL_ID, World

Key: TypeAlias = str
Shaper: TypeAlias = Callable[[Any], Any]  # Turns a value into JSON data.

_CACHE_SIZE = 5_000
_LONGEST_PART = 500  # Bytes. A longer one is replaced by its digest.
_ATOMS = frozenset({int, bool, float, type(None)})
_EMPTY = ()  # The empty tuple is a singleton, and many fields hold it.
_encode = msgspec.json.Encoder().encode


class Keys:
    """Makes the keys of one search. They are the same in every process.

    A key is the digest of a world's shape, which is the JSON of its relevant fields. A world shares
    most of its objects with the previous world, so the shapes of frozen objects are cached.
    """

    def __init__(self, scenario: Scenario) -> None:
        self._counted = (None, "size") if scenario.compacts else (None,)
        # Only `Resolve` and late results read the list of unresolved calls. What such a call means
        # to a rule is in the rule's registers, which always count.
        self._unread = () if scenario.resolves else ((Memory, "unresolved"),)
        # These look a call up by its id after its batch, when its place no longer identifies it.
        # The ids that later calls will get do not count: it matters only that they are new.
        self._whole_ids = scenario.resolves or scenario.has_ledger or bool(scenario.facts)
        self._shaper_of: Callable[[type], Shaper] = functools.cache(self._new_shaper)
        # Keyed by id(). It holds each object, so that the id is not reused.
        self._recent: dict[int, tuple[object, Any]] = {}

    def of(self, world: World) -> Key:
        left = world.left
        if not (
            world.stepper.running
            or left.runs
            or left.notices
            or left.model_changes
            or left.resolutions
            or (world.scenario.late_results and world.state.outline.memory.unresolved)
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
            elif not isinstance(entry, CustomEntry):  # The outline already covers custom entries.
                disk.append(entry.type)
        unanswered = world.state.outline.open is not None
        ran = [call_id for reply, call_id in monitor.ran if reply == reply_id]
        # A stop supersedes any other effect, whether or not it has started.
        unstarted = {
            each.id for each in world.stepper.unstarted if isinstance(each, effects.RunTool)
        }
        outstanding = [
            (self._effect(effect), effect.id in unstarted) for effect in monitor.outstanding
        ]
        hosts = {child.effect: child.host for child in world.outside.children}
        for_children = [
            shape(
                (hosts.get(each.host), each.ticket, each.objections, each.unavailable, each.again)
            )
            for each in world.stepper.unstarted
            if isinstance(each, effects.AnswerChild)
        ]
        parts = (
            shape(world.state),
            shape(monitor),
            _as_set(outstanding),
            shape(world.outside),
            for_children,
            self._paused_children(world),
            (sorted(disk), _as_set(map(shape, ran))) if unanswered else None,
            # The outline omits a failed reply, and the next request must omit it too.
            failed_reply,
            # With no runs left, a crash would only end the path, so the crashes left do not matter.
            left if left.runs else replace(left, crashes=0),
            world.stepper.pauses,
            [type(posted.input).__name__ for posted in world.stepper.inbox],
        )
        return _digest(_encode(parts))

    def _effect(self, effect: effects.Effect) -> Any:
        """The state has the rest of what an effect says, except for what a ledger is told."""
        if isinstance(effect, effects.Reserve | effects.Settle):
            return self.shape(replace(effect, id=0))
        return type(effect).__name__, self.shape(getattr(effect, "call", None))

    def _paused_children(self, world: World) -> list[Any]:
        """A nested agent is resumed from its own log, which its parent's outline leaves out."""
        open = world.state.outline.open
        calls = [call for call in open.calls if call.id in open.suspended] if open else []
        return [
            self.shape(core.outline_of(core.child_log(world.monitor.log, call.id)))
            for call in calls
            if world.scenario.tool(call.name).child
        ]

    def shape(self, value: Any) -> Any:
        return self._shaper_of(type(value))(value)

    def _shape_all(self, values: Iterable[Any]) -> list[Any]:
        shaper_of = self._shaper_of
        return [
            each if (kind := type(each)) in _ATOMS or each is _EMPTY else shaper_of(kind)(each)
            for each in values
        ]

    def _new_shaper(self, kind: type) -> Shaper:
        if kind is str:
            return _itself if self._whole_ids else _shape_text
        if issubclass(kind, Mapping):
            return lambda value: (
                {"items": _as_set(map(self._shape_all, value.items()))} if value else {}
            )
        if issubclass(kind, frozenset | set):
            return lambda value: _as_set(map(self.shape, value)) if value else ()
        if issubclass(kind, tuple | list):
            return self._shape_all
        if issubclass(kind, msgspec.Struct):
            hints = get_type_hints(kind, include_extras=True).items()
            marks = {name: getattr(hint, "__metadata__", [{}])[0] for name, hint in hints}
            return self._shaper_of_fields(kind, marks, kind.__struct_config__.frozen)
        if attrs.has(kind):
            marks = {each.name: each.metadata for each in attrs.fields(kind)}
            return self._shaper_of_fields(kind, marks, attrs.inspect(kind).is_frozen)
        return _itself if kind in _ATOMS else repr

    def _shaper_of_fields(
        self, kind: type, marks: dict[str, Mapping[str, str]], is_frozen: bool
    ) -> Shaper:
        hints = get_type_hints(kind)
        marks = {name: mark for name, mark in marks.items() if (kind, name) not in self._unread}
        whole = [name for name, mark in marks.items() if mark.get(MARK) in self._counted]
        plain = _reader([name for name in whole if _is_plain(hints[name])])
        nested = _reader([name for name in whole if not _is_plain(hints[name])])
        present = _reader([name for name, mark in marks.items() if mark.get(MARK) == "presence"])
        recent, shape_all, name = self._recent, self._shape_all, kind.__name__

        def shape(value: Any) -> Any:
            if known := recent.get(id(value)):
                return known[1]
            data = _encode(
                (name, plain(value), shape_all(nested(value)), *map(bool, present(value)))
            )
            made = msgspec.Raw(data) if len(data) <= _LONGEST_PART else _digest(data)
            if is_frozen:
                if len(recent) >= _CACHE_SIZE:
                    recent.clear()
                recent[id(value)] = (value, made)
            return made

        return shape


def _shape_text(text: str) -> str:
    """Reduce a call's id to its position in the reply."""
    return text.partition("#")[2] if text.startswith(CALL_ID) else text


def _itself(value: Any) -> Any:
    return value


def _is_plain(hint: Any) -> bool:
    """Whether its values are JSON data already, and can hold no call's id."""
    origin, parts = get_origin(hint), [each for each in get_args(hint) if each is not ...]
    return (
        hint in _ATOMS
        or origin is Literal
        or (origin in (Union, UnionType, tuple) and all(map(_is_plain, parts)))
    )


def _reader(names: list[str]) -> Callable[[Any], Sequence[Any]]:
    if len(names) > 1:  # Only then does `attrgetter` give a tuple.
        return operator.attrgetter(*names)
    return (lambda value: (getattr(value, names[0]),)) if names else (lambda value: ())


def _as_set(shapes: Iterable[Any]) -> list[bytes]:
    return sorted(set(map(_encode, shapes)))


def _digest(data: bytes) -> Key:
    """With 128 bits, the chance that two of a billion worlds share a key is below 1 in 10**20."""
    return hashlib.blake2b(data, digest_size=16).hexdigest()
