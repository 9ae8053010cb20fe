"""Translates an AG-UI stream into native events, so that it can be read like any other trace.

AG-UI has no turns and does not say when a tool starts, so both are inferred. A reply lasts until a
result, another reply or the end of the run. A call starts just before its result or its sub-agent.
"""

import json
from collections.abc import Iterator
from typing import Any, get_args

from attrs import evolve

from rho_fsm import events
from rho_fsm.entries import MessageEntry
from rho_fsm.errors import FormatError
from rho_fsm.formats.codec import to_json
from rho_fsm.formats.foreign import blocks
from rho_fsm.formats.old_results import reports_failure
from rho_fsm.messages import AssistantMessage, Text, ToolCall, ToolResultMessage
from rho_fsm.outcomes import Cause, Outcome
from rho_fsm.recordings.ag_ui_turns import InferredAgent
from rho_fsm.recordings.ag_ui_wire import Expander, Json
from rho_fsm.recordings.record import Record

_LIMITS: dict[Any, events.EndReason] = {
    name: name for name in ("max_iterations", "cost_cap", "token_cap")
}


class AgUiRecord(Record, gc=False):
    """A record from an AG-UI stream. `wire` is None if the record is only inferred."""

    wire: list[Json] | None = None  # The event's expanded form, which may be zero or more events.
    fault: str | None = None  # For a malformed event, what was expected instead.

    @property
    def foreign(self) -> bool:
        return True


class AgUiReader:
    """Reads a stream's events, and passes each to the thread of the latest `RUN_STARTED`.

    It accepts events in any order, so that a broken stream can still be inspected.
    """

    def __init__(self) -> None:
        self._expander = Expander()
        self._threads: dict[str | None, _Thread] = {}
        self._thread = _Thread(None)

    def read(self, line: int, data: Json, raw: bytes) -> Iterator[Record]:
        try:
            wire, fault = self._expander.expand(data), None
        except FormatError as error:
            wire, fault = [], str(error)
        emitted: list[tuple[InferredAgent, events.Event]] = []
        for event in wire:
            if event["type"] == "RUN_STARTED":
                if (name := event["threadId"]) not in self._threads:
                    self._threads[name] = _Thread(name)
                self._thread = self._threads[name]
            emitted += self._thread.see(event)
        root, stamp = self._thread.root, data.get("timestamp")
        time = {"time": stamp / 1000} if type(stamp) is int and abs(stamp) < 2**53 else {}
        own = emitted.pop()[1] if emitted and emitted[-1][0] is root else None
        for agent, inferred in emitted:
            fields = {"type": inferred.type} if hasattr(inferred, "entry") else to_json(inferred)
            yield AgUiRecord(line, agent.session_id, fields | time, inferred, caller=agent.caller)
        yield AgUiRecord(line, root.session_id, data | time, own, raw=raw, wire=wire, fault=fault)


class _Thread:
    """One AG-UI thread. It routes each event to the root agent or to the sub-agent that owns it."""

    def __init__(self, name: str | None) -> None:
        self.root = InferredAgent(name)
        self._subagents: dict[str, InferredAgent] = {}
        self._owners: dict[str, InferredAgent] = {}  # The agent of each message and call, by id.
        # Unanswered calls, kept even after their batch is replaced.
        self._calls: dict[str, ToolCall] = {}
        self._others: dict[str, list[str]] = {}  # The open messages that are not the assistant's.
        self._touched: list[InferredAgent] = []

    def see(self, event: Json) -> list[tuple[InferredAgent, events.Event]]:
        kind = event["type"]
        subject = event.get("toolCallId") if kind.startswith("TOOL_") else event.get("messageId")
        agent = self._subagents.get(event.get("subagentRunId", ""))
        agent = agent or self._owners.get(str(subject)) or self.root
        self._touched = []
        if kind.startswith(("TEXT_MESSAGE_", "REASONING_MESSAGE_")):
            self._see_text(agent, event)
        elif kind == "TOOL_CALL_RESULT":
            self._see_result(agent, event)
        elif kind.startswith("TOOL_CALL_"):
            self._see_call(agent, event)
        elif kind == "MESSAGES_SNAPSHOT":
            self._see_messages(event["messages"], replaces=True)
        elif kind.startswith("SUBAGENT_"):
            self._see_subagent(event)
        elif kind.startswith("RUN_"):
            self._see_run(event)
        emitted = []
        for each in (*self._touched, agent, self.root):
            emitted += [(each, inferred) for inferred in each.out]
            each.out = []
        return emitted

    def _see_run(self, event: Json) -> None:
        root = self.root
        if event["type"] == "RUN_STARTED" or not root.running:
            root.start_run()
            root.prompt = ""  # The stream may not include the message that began the run.
        if event["type"] == "RUN_STARTED":
            self._see_messages((event.get("input") or {}).get("messages", []), replaces=False)
        else:
            root.end_run(*_ending(event))

    def _see_subagent(self, event: Json) -> None:
        name = event["subagentRunId"]
        if event["type"] != "SUBAGENT_STARTED":
            if (child := self._subagents.get(name)) and child.running:
                child.end_run(*_ending(event))
            return
        call_id, caller = event.get("parentToolCallId", ""), None
        if (parent := self._owners.get(call_id)) and (call := self._find(parent, call_id)):
            parent.start_call(call)
            self._touched.append(parent)
            caller = parent.session_id, call_id
        child = self._subagent(name)
        child.caller = caller
        child.start_run()
        self._touched.append(child)

    def _subagent(self, name: str) -> InferredAgent:
        if name not in self._subagents:
            self._subagents[name] = InferredAgent(f"{self.root.session_id}/{name}")
        return self._subagents[name]

    def _see_text(self, agent: InferredAgent, event: Json) -> None:
        kind, message_id = event["type"], event["messageId"]
        part: Any = "text" if kind.startswith("TEXT") else "thinking"
        if kind == "TEXT_MESSAGE_START" and event.get("role", "assistant") != "assistant":
            self._others[message_id] = [event["role"]]
        elif part == "text" and message_id in self._others:
            self._others[message_id].append(event.get("delta", ""))
            if kind.endswith("_END"):
                role, *pieces = self._others.pop(message_id)
                if role == "user":
                    agent.end_reply()
                    agent.prompt = "".join(pieces)
        elif kind.endswith("_START"):
            self._owners[message_id] = agent
            agent.current_reply(message_id if part == "text" else None, is_new=True).open_parts += 1
        elif kind.endswith("_CONTENT"):
            agent.current_reply().parts[part].append(event["delta"])
            agent.out.append(events.MessageUpdate(part, event["delta"]))
        elif agent.reply:
            agent.reply.open_parts = max(agent.reply.open_parts - 1, 0)

    def _see_call(self, agent: InferredAgent, event: Json) -> None:
        call_id, reply = event["toolCallId"], agent.reply
        if event["type"] == "TOOL_CALL_START":
            self._owners[call_id] = agent
            parent_id = event.get("parentMessageId")
            reply = agent.current_reply(
                parent_id, is_new=bool(parent_id and reply and not reply.calls)
            )
            reply.calls[call_id] = event["toolCallName"], []
            reply.open_parts += 1
        elif reply and call_id in reply.calls:
            name, pieces = reply.calls[call_id]
            if event["type"] == "TOOL_CALL_ARGS":
                pieces.append(event["delta"])
            else:
                reply.open_parts = max(reply.open_parts - 1, 0)
                self._calls[call_id] = blocks.call(call_id, name, "".join(pieces))

    def _see_result(self, agent: InferredAgent, event: Json) -> None:
        if (call := self._find(agent, event["toolCallId"])) is None or call.id in agent.results:
            return
        facts, text = event.get("metadata", {}), _text(event["content"])
        details = {"rule": facts["rule"]} if isinstance(facts.get("rule"), str) else None
        took = facts["durationMs"] if type(facts.get("durationMs")) is int else None
        failed = facts.get("isError") is True
        end = events.ToolExecutionEnd(call.id, call.name, text, failed, details, took)
        # The protocol cannot mark a failure. Only our own server's metadata does.
        if facts.get("outcome") in get_args(Outcome) and facts.get("cause") in get_args(Cause):
            end = evolve(end, outcome=facts["outcome"], cause=facts["cause"])
        elif not facts and reports_failure(ToolResultMessage(call.id, call.name, (Text(text),))):
            end = evolve(end, outcome="unknown", cause="failed")
        agent.start_call(call)
        agent.out.append(end)
        agent.results[call.id] = end
        self._calls.pop(call.id, None)

    def _find(self, agent: InferredAgent, call_id: str) -> ToolCall | None:
        """Find a call, and end or re-announce its reply unless the call is in an older batch."""
        if agent.reply and call_id in agent.reply.calls:
            agent.end_reply()
        if call_id not in agent.batch or agent.reply:
            return self._calls.get(call_id)
        agent.announce()
        return agent.batch[call_id]

    def _see_messages(self, messages: list[Json], replaces: bool) -> None:
        listed = {message["id"] for message in messages}
        listed |= {call["id"] for message in messages for call in message.get("toolCalls", ())}
        for agent in (self.root, *self._subagents.values()) if replaces else ():
            reply = agent.reply
            if reply and not reply.open_parts and listed.isdisjoint([reply.id, *reply.calls]):
                agent.discard()
                self._touched.append(agent)
        answered = {str(m.get("toolCallId")) for m in messages if m["role"] == "tool"}
        for message in messages:
            tag = message.get("subagentRunId")
            agent = self.root if tag is None else self._subagent(tag)
            if message["role"] == "user" and agent.prompt is not None:
                agent.prompt = _text(message.get("content"))
            calls = list(map(_call, message.get("toolCalls", ())))
            if unanswered := [call for call in calls if call.id not in answered]:
                self._take_calls(agent, message["id"], unanswered)

    def _take_calls(self, agent: InferredAgent, message_id: str, calls: list[ToolCall]) -> None:
        """Record the calls in a message list: those of an earlier response, with any edits."""
        if not (agent.reply or agent.announced or any(call.id in agent.batch for call in calls)):
            reply = AssistantMessage(tuple(calls), "toolUse")
            agent.take_batch(MessageEntry(message_id, None, 0, reply))
        for call in calls:
            self._owners[call.id], self._calls[call.id] = agent, call
            if call.id in agent.batch:
                agent.batch[call.id] = call
            if agent.reply and not agent.reply.open_parts and call.id in agent.reply.calls:
                agent.reply.calls[call.id] = call.name, [json.dumps(call.arguments)]


def _ending(event: Json) -> tuple[events.EndReason, str | None, set[str] | None]:
    """Return a run's end reason, its error, and the ids of the calls that wait for approval."""
    if event["type"].endswith("_ERROR"):
        code = event.get("code")
        limit = _LIMITS.get(code) if isinstance(code, str) else None
        return limit or "error", None if limit else event["message"] or "failed", None
    outcome = event.get("outcome") or {}
    asked = {str(each.get("toolCallId")) for each in outcome.get("interrupts", ())}
    if outcome.get("type") in ("interrupt", "suspended"):
        return "paused", None, asked
    if outcome.get("pendingToolCallIds"):
        return "paused", None, None
    return "stopped" if outcome.get("type") == "cancelled" else "done", None, None


def _call(data: Json) -> ToolCall:
    return blocks.call(data["id"], data["function"]["name"], data["function"]["arguments"])


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
