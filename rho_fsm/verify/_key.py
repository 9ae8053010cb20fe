"""What makes two worlds the same to the explorer.

Every field counts unless its own metadata says otherwise, so a new field is explored by default.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import attrs

from rho_fsm._key_marks import MARK
from rho_fsm.core import effects
from rho_fsm.entries import CustomEntry, MessageEntry
from rho_fsm.verify._world import CALL_ID, World

_ATOMS = frozenset({int, bool, float, type(None)})


def key_of(world: World) -> Hashable:
    left = world.left
    if not (
        world.stepper.running or left.runs or left.notices or left.model_changes or left.resolutions
    ):
        return "over"  # Nothing more can happen, and the step that led here has been checked.
    monitor, shape = world.monitor, _shaper(world.scenario.compacts)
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
    unstarted = {each.id for each in world.stepper.unstarted if isinstance(each, effects.RunTool)}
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
        left if left.runs else left._replace(crashes=0),  # With no run left, a crash ends it all.
        world.stepper.pauses,
        tuple([type(posted.input).__name__ for posted in world.stepper.inbox]),
    )


@functools.cache
def _shaper(with_sizes: bool) -> Callable[[Any], Hashable]:
    counted = (None, "size") if with_sizes else (None,)

    def shape(value: Any) -> Hashable:
        kind: type = type(value)
        if kind in _ATOMS:
            return value  # type: ignore[no-any-return]
        return (shapers.get(kind) or shapers.setdefault(kind, shaper_for(kind)))(value)

    def shape_all(values: Any) -> Hashable:
        return tuple([each if type(each) in _ATOMS else shape(each) for each in values])

    def shape_text(text: str) -> str:
        """A call's id becomes its place in the reply."""
        return text.partition("#")[2] if text.startswith(CALL_ID) else text

    def shaper_for(kind: type) -> Callable[[Any], Hashable]:
        if issubclass(kind, Mapping):
            return lambda value: frozenset(map(shape_all, value.items()))
        if issubclass(kind, frozenset | set):
            return lambda value: frozenset(map(shape, value))
        if issubclass(kind, tuple | list):
            return shape_all
        if not attrs.has(kind):
            return lambda value: value
        marks = {each.name: each.metadata.get(MARK) for each in attrs.fields(kind)}
        whole = [operator.attrgetter(name) for name, mark in marks.items() if mark in counted]
        present = [operator.attrgetter(name) for name, mark in marks.items() if mark == "presence"]
        return lambda value: shape_all(
            [read(value) for read in whole] + [bool(read(value)) for read in present]
        )

    shapers: dict[type, Callable[[Any], Hashable]] = {str: shape_text}
    return shape
