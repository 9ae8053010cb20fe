"""What makes two worlds the same to the explorer.

Every field counts unless it is named here, so a field added to the state is explored by default.
"""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from rho_fsm.entries import MessageEntry
from rho_fsm.verify._world import World

# Names, which the core only compares and copies; times and totals, which it only reports; and
# what is constant in a scenario.
_DROPPED = {
    "State": {"last_effect"},
    "Setup": {"policy", "toolset", "fallback", "summarizer"},
    "ModelInfo": {"id", "provider", "api", "price", "context_window"},
    "Outline": {"leaf", "next_id", "call_ids"},
    "Item": {"id", "call_ids"},
    "Run": {"usage"},
    "Call": {"started_at"},
    "MessageEntry": {"id", "parent_id", "timestamp", "source"},
    "AssistantMessage": {"usage", "api", "provider", "model", "error", "prompt_hash"},
    "ToolResultMessage": {"content"},
    "ToolCall": {"arguments", "signature"},
    "EventMonitor": {"open_id"},
    "Monitor": {"policy", "toolsets", "log", "ran", "outstanding"},  # The last three are below.
}
_EFFECT_IDS = {"awaiting", "effect"}  # Only whether there is one.
_SIZES = {"items", "item_tokens", "summary_tokens", "measured"}  # Only compaction reads these.
_ATOMS = frozenset({int, bool, float, type(None)})


def key_of(world: World) -> Hashable:
    monitor, shape = world.monitor, _shaper(world.scenario.compacts)
    reply_id, disk, failed_reply = None, [], False
    for entry in reversed(monitor.log):  # Recovery reads no further back than the last reply.
        disk.append(entry.message.role if isinstance(entry, MessageEntry) else entry.type)
        if isinstance(entry, MessageEntry) and entry.message.role == "assistant":
            reply_id = entry.id
            failed_reply = entry.message.failed and bool(entry.message.content)
            break
    unanswered = world.state.outline.open is not None
    ran = [call_id for reply, call_id in monitor.ran if reply == reply_id]
    outstanding = [
        (type(effect), shape(getattr(effect, "call", None))) for effect in monitor.outstanding
    ]
    return (
        shape(world.state),
        shape(monitor),
        frozenset(outstanding),
        (tuple(sorted(disk)), frozenset(map(shape, ran))) if unanswered else None,
        failed_reply,  # The outline leaves it out, and so must the next request.
        world.left,
    )


@functools.cache
def _shaper(with_sizes: bool) -> Callable[[Any], Hashable]:
    @functools.cache
    def readers(kind: type) -> list[Callable[[Any], Any]]:
        dropped = _DROPPED.get(kind.__name__, set()) | (set() if with_sizes else _SIZES)
        return [
            (lambda owner, name=field.name: getattr(owner, name) is None)  # type: ignore[misc]
            if field.name in _EFFECT_IDS
            else operator.attrgetter(field.name)
            for field in attrs.fields(kind)
            if field.name not in dropped
        ]

    def shape(value: Any) -> Hashable:
        kind: type = type(value)
        if kind is str:
            return str(value.rpartition("#")[2])  # A call's id becomes its place in the reply.
        if kind in _ATOMS:
            return value  # type: ignore[no-any-return]
        if kind is dict:
            value = value.items()
        elif kind is not tuple:
            value = [read(value) for read in readers(kind)]
        return tuple([item if type(item) in _ATOMS else shape(item) for item in value])

    return shape
