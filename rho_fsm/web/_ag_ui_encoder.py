"""Encodes the changes to a conversation as AG-UI 1.0 events."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rho_fsm.base.text import text_of
from rho_fsm.entries import Entry
from rho_fsm.events import EndReason, Event
from rho_fsm.web._errors import RUN_FAILURES
from rho_fsm.web._items import Call, Encoder, Json, Prompt, Reply, TextKind
from rho_fsm.web._session_transcript import SessionTranscript
from rho_fsm.web._transcript import Transcript

APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
    "additionalProperties": False,
}


def to_ag_ui(
    events: Iterable[Event], *, thread_id: str = "thread", history: Sequence[Entry] = ()
) -> list[Json]:
    """Translate one session's events, from any number of runs, into AG-UI events.

    `history` is the session's entries from before the first event. A snapshot replaces everything
    that a page shows, so without `history` it would erase the earlier messages.
    """
    transcript = SessionTranscript()
    transcript.restore(history)
    transcript.encoder = AgUiEncoder(transcript, thread_id)
    return transcript.translate(events)


class AgUiEncoder(Encoder):
    """Encodes AG-UI events, and tracks what the page has.

    `_page_has` lists the page's messages. `_open` holds the reasoning, text and calls that have had
    a start event but no end event. The end of a reply closes those that belong to it.
    """

    def __init__(
        self,
        transcript: Transcript,
        thread_id: str,
        run_id: str | None = None,
        page_has: Iterable[str] = (),
    ) -> None:
        super().__init__()
        self.expected: list[Prompt] = []  # The page's messages that the model has yet to get.
        self._transcript, self._thread_id, self._run_id = transcript, thread_id, run_id
        self._page_has = dict.fromkeys(page_has)  # Message ids in order, without tool results.
        self._runs = 0
        self._open: set[str] = set()
        self._subagents: dict[Call, str] = {}  # Each call's `subagentRunId` in this run.
        self._subagent_runs = 0

    def run_started(self) -> None:
        self._runs += 1
        self._subagents.clear()
        self._send("RUN_STARTED", **self._run(), protocolVersion="1.0")

    def prompted(self, prompt: Prompt, opens_run: bool) -> None:
        if sent := next((each for each in self.expected if each.id == prompt.id), None):
            self.expected.remove(sent)
            if not prompt.text.endswith(sent.text):  # `check_input` has changed it.
                self.snapshot()
        # Without a request, as in `to_ag_ui`, assume that the page has the run's opening prompt.
        elif not opens_run or self._run_id:
            self._page_has[prompt.id] = None
            self._send("TEXT_MESSAGE_START", messageId=prompt.id, role="user")
            if prompt.text:
                self._send("TEXT_MESSAGE_CONTENT", messageId=prompt.id, delta=prompt.text)
            self._send("TEXT_MESSAGE_END", messageId=prompt.id)

    def text_added(self, reply: Reply, kind: TextKind, delta: str) -> None:
        if kind == "thinking":
            message_id = _reasoning_id(reply)
            if self._opens(message_id):
                self._send("REASONING_START", reply, messageId=message_id)
                self._send("REASONING_MESSAGE_START", reply, messageId=message_id, role="reasoning")
            self._send("REASONING_MESSAGE_CONTENT", reply, messageId=message_id, delta=delta)
        else:
            self._close_reasoning(reply)
            message_id = reply.id
            if self._opens(message_id):
                self._send("TEXT_MESSAGE_START", reply, messageId=message_id, role="assistant")
            self._send("TEXT_MESSAGE_CONTENT", reply, messageId=message_id, delta=delta)
        self._page_has[message_id] = None

    def arguments_added(self, call: Call, delta: str) -> None:
        reply = call.reply
        if self._opens(call.id):
            self._close_reasoning(reply)
            self._page_has[reply.id] = None
            names = {"toolCallId": call.id, "toolCallName": call.name, "parentMessageId": reply.id}
            self._send("TOOL_CALL_START", reply, **names)
        self._send("TOOL_CALL_ARGS", reply, toolCallId=call.id, delta=delta)

    def reply_ended(self, reply: Reply) -> None:
        self._close(reply)
        for call in reply.calls:
            if not call.pieces:
                self.arguments_added(call, text_of(call.arguments))
                self._close_call(call)
        if reply.sources:
            value = {"messageId": reply.id, "sources": [*reply.sources]}
            self._send("CUSTOM", reply, name="sources", value=value)

    def reply_discarded(self, reply: Reply) -> None:
        self._close(reply)
        self.snapshot()

    def call_edited(self, call: Call) -> None:
        self.snapshot()

    def call_progressed(self, call: Call, progress: Any) -> None:
        value = {"toolCallId": call.id, "progress": progress}
        self._send("CUSTOM", call.reply, name="tool_progress", value=value)

    def call_ended(self, call: Call) -> None:
        message = _result(call)
        message.pop("error", None)  # Messages have this field, but the event does not.
        self._send("TOOL_CALL_RESULT", call.reply, messageId=message.pop("id"), **message)

    def subagent_started(self, call: Call) -> None:
        again = call in self._subagents  # The sub-agent paused, and was answered within this run.
        self._subagent_runs += again
        self._subagents[call] = f"{call.id}#{self._subagent_runs}" if again else call.id
        parent = self._subagents.get(call.reply.caller) if call.reply.caller else None
        self._send(
            "SUBAGENT_STARTED",
            subagentRunId=self._subagents[call],
            name=call.name,
            parentToolCallId=call.id,
            parentMessageId=call.reply.id,
            **({"parentSubagentRunId": parent} if parent else {}),
        )
        if again:
            self.snapshot()  # This moves the sub-agent's earlier messages to the new id.

    def subagent_ended(self, call: Call, reason: EndReason) -> None:
        run_id = self._subagents[call]
        if reason in ("done", "paused"):
            outcome = {"type": "success" if reason == "done" else "suspended"}
            self._send("SUBAGENT_FINISHED", subagentRunId=run_id, outcome=outcome)
        else:
            message = RUN_FAILURES.get(reason, "The agent was stopped.")
            self._send("SUBAGENT_ERROR", subagentRunId=run_id, message=message, code=reason)

    def lines_restored(self, replies: list[Reply]) -> None:
        self.snapshot()

    def run_ended(self, reason: EndReason) -> None:
        if reason in RUN_FAILURES:
            return self._send("RUN_ERROR", message=RUN_FAILURES[reason], code=reason)
        waiting = self._transcript.waiting if reason == "paused" else []
        outcome: Json = {"type": "cancelled" if reason == "stopped" else "success"}
        if asked := [self._interrupt(call) for call in waiting if call.needs == "approval"]:
            outcome = {"type": "interrupt", "interrupts": asked}
        elif waiting:
            outcome["pendingToolCallIds"] = [call.id for call in waiting]
        result = self._transcript.result if reason == "done" else None
        typed = {} if result is None else {"result": result}
        self._send("RUN_FINISHED", **self._run(), outcome=outcome, **typed)

    def messages(self) -> list[Json]:
        messages: list[Json] = []
        for item in [*self._transcript.items, *self.expected]:
            if isinstance(item, Prompt):
                messages.append({"id": item.id, "role": "user", "content": item.text})
            elif item.caller is None:
                messages += _messages_of(item)
            else:
                messages += [each | self._owner(item) for each in _messages_of(item)]
        return messages

    def snapshot(self) -> None:
        """Make the page show exactly the transcript, working around how clients merge snapshots."""
        messages = self.messages()
        if all(message["role"] != "reasoning" for message in messages):
            # A client keeps its own reasoning unless the snapshot has some, so blank it instead.
            stale = [each for each in self._page_has if each.endswith("-reasoning")]
            messages += [{"id": each, "role": "reasoning", "content": ""} for each in stale]
        ids = [message["id"] for message in messages if message["role"] != "tool"]
        wanted = set(ids)
        kept = [each for each in self._page_has if each in wanted]
        # A client appends messages that are new to it, so clear the page to get the right order.
        if kept != ids[: len(kept)]:
            self._send("MESSAGES_SNAPSHOT", messages=[])
        self._send("MESSAGES_SNAPSHOT", messages=messages)
        self._page_has = dict.fromkeys(ids)

    def _interrupt(self, call: Call) -> Json:
        terms = call.terms
        return {
            "id": call.request_id,
            "reason": "tool_call",
            "toolCallId": call.id,
            "message": call.question,
            "responseSchema": APPROVAL_SCHEMA,
            "metadata": {"name": call.name, "arguments": call.arguments, **terms},
            **({"expiresAt": terms["expires"]} if "expires" in terms else {}),
        } | self._owner(call.reply)

    def _opens(self, bracket: str) -> bool:
        is_new = bracket not in self._open
        self._open.add(bracket)
        return is_new

    def _closes(self, bracket: str) -> bool:
        was_open = bracket in self._open
        self._open.discard(bracket)
        return was_open

    def _close(self, reply: Reply) -> None:
        self._close_reasoning(reply)
        if self._closes(reply.id):
            self._send("TEXT_MESSAGE_END", reply, messageId=reply.id)
        for call in reply.calls:
            self._close_call(call)

    def _close_reasoning(self, reply: Reply) -> None:
        if self._closes(message_id := _reasoning_id(reply)):
            self._send("REASONING_MESSAGE_END", reply, messageId=message_id)
            self._send("REASONING_END", reply, messageId=message_id)

    def _close_call(self, call: Call) -> None:
        if self._closes(call.id):
            self._send("TOOL_CALL_END", call.reply, toolCallId=call.id)

    def _run(self) -> Json:
        return {"threadId": self._thread_id, "runId": self._run_id or f"run-{self._runs}"}

    def _owner(self, reply: Reply | None) -> Json:
        if reply is None or reply.caller is None:
            return {}
        return {"subagentRunId": self._subagents.get(reply.caller, reply.caller.id)}

    def _send(self, kind: str, reply: Reply | None = None, /, **fields: Any) -> None:
        self.out.append({"type": kind, **fields, **self._owner(reply)})


def result_id(call: Call) -> str:
    return f"{call.id}-result"


def _reasoning_id(reply: Reply) -> str:
    return f"{reply.id}-reasoning"


def _messages_of(reply: Reply) -> Iterator[Json]:
    if thinking := reply.joined("thinking"):
        yield {"id": _reasoning_id(reply), "role": "reasoning", "content": thinking}
    message: Json = {"content": text} if (text := reply.joined("text")) else {}
    if reply.calls:
        message["toolCalls"] = [_tool_call(call) for call in reply.calls]
    if message:
        yield {"id": reply.id, "role": "assistant", **message}
    yield from (_result(call) for call in reply.calls if call.outcome)


def _tool_call(call: Call) -> Json:
    arguments = text_of(call.arguments) if call.call_id else "".join(call.pieces)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _result(call: Call) -> Json:
    outcome = call.outcome
    assert outcome is not None
    message = {"id": result_id(call), "role": "tool", "toolCallId": call.id}
    if not outcome.is_error:
        return {**message, "content": outcome.text}
    facts: Json = {"isError": True, "outcome": outcome.effect, "cause": outcome.cause}
    facts |= {"rule": outcome.rule, "durationMs": outcome.duration_ms}
    metadata = {name: value for name, value in facts.items() if value is not None}
    return {**message, "content": outcome.text, "error": outcome.text, "metadata": metadata}
