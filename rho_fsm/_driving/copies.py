"""Copies for subscribers, hooks and callers, so that nothing they change can reach the session.

Almost everything is frozen, and is shared. Only arguments, details and lists are copied.
"""

import copy
from typing import Any, TypeVar

from attrs import evolve

from rho_fsm import events
from rho_fsm._text import plain
from rho_fsm.entries import CustomEntry, Entry, MessageEntry, OtherEntry
from rho_fsm.messages import AssistantMessage, Message, ToolCall, ToolResultMessage

C = TypeVar("C", bound=ToolCall)
E = TypeVar("E", bound=Entry)


def copy_call(call: C) -> C:
    return evolve(call, arguments=plain(call.arguments))


def copy_message(message: Message) -> Message:
    if isinstance(message, AssistantMessage) and message.calls:
        blocks = [copy_call(b) if isinstance(b, ToolCall) else b for b in message.content]
        return evolve(message, content=tuple(blocks))
    if isinstance(message, ToolResultMessage) and message.details is not None:
        return evolve(message, details=copy.deepcopy(message.details))
    return message


def copy_entry(entry: E) -> E:
    if isinstance(entry, MessageEntry):
        message = copy_message(entry.message)
        return entry if message is entry.message else _changed(entry, message=message)
    if isinstance(entry, CustomEntry):
        return _changed(entry, data=copy.deepcopy(entry.data))
    if isinstance(entry, OtherEntry):
        return _changed(entry, fields=copy.deepcopy(entry.fields))
    return entry


def copy_event(event: events.Event) -> events.Event:
    match event.type:
        case "message_start" | "message_end":
            entry = copy_entry(event.entry)
            return event if entry is event.entry else type(event)(entry)
        case "tool_approval_request" | "tool_result_request" | "tool_execution_start":
            return type(event)(event.id, event.name, plain(event.arguments))
        case "turn_end":
            reply = event.entry and copy_entry(event.entry)
            return evolve(
                event, entry=reply, tool_results=list(map(copy_entry, event.tool_results))
            )
        case "queue":
            return events.Queue(list(event.steering), list(event.follow_up))
        case "agent_end":
            return events.AgentEnd(event.reason, list(event.unsent))
    return event


def _changed(entry: E, **changes: Any) -> E:
    """`evolve`, but it keeps the fields of the stored line that we do not know."""
    changed = evolve(entry, **changes)
    object.__setattr__(changed, "source", entry.source)
    return changed
