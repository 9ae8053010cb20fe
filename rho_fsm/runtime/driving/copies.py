"""Copies for subscribers, hooks and callers, so that nothing they change can reach the session.

Almost everything is frozen, and is shared. Only arguments, details and lists are copied.
"""

import copy
import operator
from typing import TypeVar, cast

from attrs import evolve, fields

from rho_fsm import events
from rho_fsm.answers import PendingCall
from rho_fsm.base.text import copy_json, plain
from rho_fsm.entries import CustomEntry, Entry, MessageEntry, OtherEntry
from rho_fsm.messages import AssistantMessage, Message, ToolCall, ToolResultMessage

C = TypeVar("C", ToolCall, PendingCall)
E = TypeVar("E", bound=Entry)

# Each reply is copied twice for each listener, and `evolve` is too slow for that.
_ALL_BUT_CONTENT = operator.attrgetter(*[each.name for each in fields(AssistantMessage)[1:]])


def copy_call(call: C) -> C:
    return evolve(call, arguments=plain(call.arguments))


def copy_message(message: Message) -> Message:
    if isinstance(message, AssistantMessage) and message.calls:
        blocks = [
            ToolCall(b.id, b.name, plain(b.arguments), b.signature, b.malformed)
            if isinstance(b, ToolCall)
            else b
            for b in message.content
        ]
        return AssistantMessage(tuple(blocks), *_ALL_BUT_CONTENT(message))
    if isinstance(message, ToolResultMessage) and message.details is not None:
        return evolve(message, details=copy.deepcopy(message.details))
    return message


def copy_entry(entry: E) -> E:
    if isinstance(entry, MessageEntry):
        message = copy_message(entry.message)
        if message is entry.message:
            return entry
        return _with_source(
            entry, MessageEntry(entry.id, entry.parent_id, entry.timestamp, message)
        )
    if isinstance(entry, CustomEntry):
        return _with_source(entry, evolve(entry, data=copy_json(entry.data)))
    if isinstance(entry, OtherEntry):
        return _with_source(entry, evolve(entry, fields=copy.deepcopy(entry.fields)))
    return entry


def copy_event(event: events.Event) -> events.Event:
    match event.type:
        case "message_start" | "message_end":
            entry = copy_entry(event.entry)
            return event if entry is event.entry else type(event)(entry, event.again)
        case "tool_result_request" | "tool_execution_start":
            return type(event)(event.id, event.name, plain(event.arguments), event.approvals)
        case "tool_approval_request":
            return evolve(event, arguments=plain(event.arguments))
        case "turn_end":
            reply = event.entry and copy_entry(event.entry)
            results = list(map(copy_entry, event.tool_results))
            return events.TurnEnd(event.turn, reply, results, event.error)
        case "queue":
            return events.Queue(list(event.steering), list(event.follow_up))
        case "agent_end":
            return events.AgentEnd(event.reason, list(event.unsent))
    return event


def _with_source(original: E, copied: Entry) -> E:
    """Give the copy the original's stored JSON, so that unknown fields are preserved."""
    if original.source is not None:
        object.__setattr__(copied, "source", original.source)
    return cast(E, copied)
