"""Turns the events of an agent and its sub-agents into the items that a page shows."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from attrs import define, field

from rho_fsm import events
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import AssistantMessage, HostedCall, ToolCall, UserMessage
from rho_fsm.recordings.nested import carried_by, with_nested
from rho_fsm.recordings.record import Record, is_recovery
from rho_fsm.recordings.summary import attachments
from rho_fsm.runtime.asking import RequestIds
from rho_fsm.web._errors import outcome_of
from rho_fsm.web._items import Call, Encoder, Json, Outcome, Prompt, Reply, TextKind

OUTPUT_TOOL = "final_result"
_WITHHELD = "The result is withheld."
_WEB_SCHEMES = ("https://", "http://")


@define(eq=False)
class AgentState:
    """The state of the root agent, or of the sub-agent that the call `caller` runs."""

    caller: Call | None = None
    running: bool = False
    # The entry that the next reply follows. A reply has no id while it streams, so the page's id
    # for it is made from this one, which the log can supply again after a reload.
    latest_entry: str | None = None
    reply: Reply | None = None  # The reply that is streaming.
    recovering: bool = False
    calls: dict[str, Call] = field(factory=dict)  # The calls of the latest reply.
    children: "dict[str, AgentState]" = field(factory=dict)  # By the id of their call.


class Transcript:
    """The conversation so far. It reports each change to `encoder` as it makes it.

    A reply joins `items` at its first delta, and is removed if it is discarded. A sub-agent's
    events may stop at any point, so whatever it has open is closed when its call or the run ends.

    Of a tool that `is_withheld` names, no progress is shown, and so nothing of its sub-agents. The
    exception is a sub-agent's call that waits for an answer, which is lifted into its own reply.
    """

    def __init__(
        self,
        *,
        ids_by_place: bool = False,
        read_result: Callable[[Json], Any] = lambda x: x,
        is_withheld: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.encoder = Encoder()
        self.items: list[Prompt | Reply] = []
        self.prompt_ids: list[str] = []  # The page's own ids for the messages that are to come.
        self._ids_by_place, self._read_result = ids_by_place, read_result
        self._is_withheld = is_withheld
        self._root = AgentState()
        self._request_ids = RequestIds()
        self._lifted: dict[str, Call] = {}  # By `call_id`.
        self._has_replied = False  # Whether a reply has begun in this run.

    @property
    def open_calls(self) -> list[Call]:
        """The calls of the latest reply and of its sub-agents' latest replies, ended or not."""
        agents = [self._root]
        for agent in agents:
            agents += agent.children.values()
        return [
            *(call for agent in agents for call in agent.calls.values()),
            *self._lifted.values(),
        ]

    @property
    def waiting(self) -> list[Call]:
        return [call for call in self.open_calls if call.needs]

    @property
    def result(self) -> Any:
        """The typed result, if the latest reply gave one that was accepted."""
        return self.result_of(self._root.calls.values())

    def result_of(self, calls: Iterable[Call]) -> Any:
        for call in calls:
            if call.name == OUTPUT_TOOL and call.outcome and not call.outcome.is_error:
                return self._read_result(call.arguments)
        return None

    def translate(self, stream: Iterable[events.Event]) -> list[Json]:
        for event in stream:
            self._on_event(self._root, event)
        return self.encoder.take()

    def _on_event(self, agent: AgentState, event: events.Event) -> None:
        match event:
            case events.MessageUpdate(kind, delta):
                self._add_text(self._streaming(agent), kind, delta)
            case events.ToolCallUpdate():
                self._add_arguments(self._streaming(agent), event)
            case events.MessageStart(MessageEntry(message=AssistantMessage() as reply) as entry):
                agent.recovering = is_recovery(reply)
                agent.latest_entry = agent.latest_entry or entry.parent_id
            case events.MessageEnd(MessageEntry() as entry):
                self._end_message(agent, entry)
            case events.Retry() | events.CompactionStart():
                self._discard(agent)
            case events.ToolApprovalRequest():
                self._wait(agent, event, "approval")
            case events.ToolResultRequest():
                self._wait(agent, event, "result")
            case events.ToolExecutionStart() if call := agent.calls.get(event.id):
                call.needs = None
                self._edit(call, event.arguments)
                self._start_call(call)
            case events.ToolExecutionUpdate() if call := agent.calls.get(event.id):
                self._progress(agent, call, event)
            case events.ToolExecutionEnd() if call := agent.calls.get(event.id):
                self._end_call(agent, call, event)
            case events.AgentStart() if agent.caller is None:
                agent.running, self._has_replied = True, False
                self.encoder.run_started()
            case events.AgentEnd(reason):
                self._end_run(agent, reason)

    # Messages

    def _reply_id(self, agent: AgentState) -> str:
        prefix = f"{agent.caller.id}/" if agent.caller else ""
        return f"{prefix}reply-{agent.latest_entry or 0}"

    def _streaming(self, agent: AgentState) -> Reply:
        if agent.reply is None:
            agent.reply = Reply(self._reply_id(agent), agent.caller)
            self.items.append(agent.reply)
            self._has_replied = True
        return agent.reply

    def _add_text(self, reply: Reply, kind: TextKind, delta: str) -> None:
        if delta:
            reply.pieces.setdefault(kind, []).append(delta)
            self.encoder.text_added(reply, kind, delta)

    def _add_arguments(self, reply: Reply, update: events.ToolCallUpdate) -> None:
        if update.index == len(reply.calls):
            reply.calls.append(Call(f"{reply.id}-call-{update.index}", update.name, reply))
        if update.delta and 0 <= update.index < len(reply.calls):
            reply.calls[update.index].pieces.append(update.delta)
            self.encoder.arguments_added(reply.calls[update.index], update.delta)

    def _discard(self, agent: AgentState) -> None:
        reply, agent.reply = agent.reply, None
        if reply:
            self.items.remove(reply)
            self.encoder.reply_discarded(reply)

    def _end_message(self, agent: AgentState, entry: MessageEntry) -> None:
        message, recovering, agent.recovering = entry.message, agent.recovering, False
        if isinstance(message, UserMessage) and agent.caller is None:
            page_id = self.prompt_ids.pop(0) if self.prompt_ids else entry.id
            prompt = Prompt(page_id, shown_text(message))
            self.items.append(prompt)
            self.encoder.prompted(prompt, opens_run=not self._has_replied)
        elif isinstance(message, AssistantMessage):
            if message.calls and [call.id for call in message.calls] == [*agent.calls]:
                unfinished = any(call.outcome is None for call in agent.calls.values())
                if recovering or (unfinished and agent.reply is None):
                    return  # A later run announces the reply again, to continue its calls.
            # If an earlier run showed this reply, send only its calls again.
            self._end_reply(agent, AssistantMessage(message.calls) if recovering else message)
        agent.latest_entry = entry.id

    def _end_reply(self, agent: AgentState, message: AssistantMessage) -> None:
        agent.calls, agent.children = {}, {}
        if agent.caller is None:
            self._lifted = {}
        calls = () if message.failed else message.calls
        hosted = () if message.failed else message.hosted_calls
        failed = message.stop_reason == "error"
        if failed or (agent.reply and not _streamed_as(agent.reply, calls)):
            self._discard(agent)
        if failed or not (agent.reply or message.text or message.thinking or calls or hosted):
            return
        reply = self._streaming(agent)
        self._add_text(reply, "thinking", message.thinking[len(reply.joined("thinking")) :])
        self._add_text(reply, "text", message.text[len(reply.joined("text")) :])
        caller = agent.caller
        for index, made in enumerate(calls):
            if index == len(reply.calls):
                own_id = f"{caller.id}/{made.id}" if caller else made.id
                page_id = f"{reply.id}-call-{index}" if self._ids_by_place else own_id
                reply.calls.append(Call(page_id, made.name, reply))
            call = agent.calls[made.id] = reply.calls[index]
            call.call_id = f"{caller.call_id}/{made.id}" if caller else made.id
            call.arguments = made.arguments
        ended = [self._hosted(reply, each, index) for index, each in enumerate(hosted)]
        reply.calls += ended
        # A page makes links of these, so no other scheme may pass.
        titles = {c.url: c.title for c in message.citations if c.url.startswith(_WEB_SCHEMES)}
        reply.sources = tuple({"url": url, "title": title} for url, title in titles.items())
        agent.reply = None
        self.encoder.reply_ended(reply)
        for call in ended:
            self.encoder.call_ended(call)

    def _hosted(self, reply: Reply, made: HostedCall, index: int) -> Call:
        """A call that the vendor has already run."""
        page_id = f"{reply.id}-hosted-{index}"
        text = _WITHHELD if self._is_withheld(made.name) else made.result
        outcome = Outcome(text, False) if made.completed else Outcome("No result came.", True)
        return Call(page_id, made.name, reply, page_id, made.arguments, outcome=outcome)

    # Calls

    def _wait(
        self,
        agent: AgentState,
        request: events.ToolApprovalRequest | events.ToolResultRequest,
        needs: str,
    ) -> None:
        """Mark a call as pending. Only the root agent's requests count, as only they can be
        answered.
        """
        if agent.caller is not None:
            return
        if call := self._waiting_call(request.id, request.name, request.arguments):
            self._edit(call, request.arguments)
            call.needs = needs
            if isinstance(request, events.ToolApprovalRequest):
                call.request, call.request_id = request, self._request_ids.of(request)
            self.encoder.call_waits(call)

    def _waiting_call(self, call_id: str, name: str, arguments: Json) -> Call | None:
        shown = self._root.calls.get(call_id)
        if shown := shown or next((c for c in self.open_calls if c.call_id == call_id), None):
            return shown
        for caller in self._root.calls.values():
            if call_id.startswith(f"{caller.call_id}/"):
                page_id = caller.id + call_id.removeprefix(caller.call_id)
                reply = Reply(f"{page_id}-reply", None)
                call = self._lifted[call_id] = Call(page_id, name, reply, call_id, arguments)
                reply.calls.append(call)
                self.items.append(reply)
                self.encoder.reply_ended(reply)
                return call
        return None

    def _follow_lifted(self, update: events.ToolExecutionUpdate) -> None:
        """From withheld progress, take only that a lifted call has ended, and whether it failed."""
        *carriers, last = [record.event for record in with_nested([Record(0, None, {}, update)])]
        if isinstance(last, events.ToolExecutionEnd):
            path = [each.id for each in carriers if isinstance(each, events.ToolExecutionUpdate)]
            if call := self._lifted.get("/".join([*path, last.id])):
                self._end_lifted(call, last.is_error)

    def _end_lifted(self, call: Call, is_error: bool) -> None:
        if call.outcome is None:
            call.needs, call.outcome = None, Outcome(_WITHHELD, is_error)
            self.encoder.call_ended(call)

    def _start_call(self, call: Call) -> None:
        if call.outcome is None:
            call.has_started = True
            self.encoder.call_started(call)

    def _edit(self, call: Call, arguments: Json) -> None:
        if call.outcome is None and arguments != call.arguments:
            call.arguments = arguments
            self.encoder.call_edited(call)

    def _progress(self, agent: AgentState, call: Call, update: events.ToolExecutionUpdate) -> None:
        if agent.caller is None and self._is_withheld(call.name):
            return self._follow_lifted(update)
        inner = carried_by(Record(0, None, {}, update))
        if update.child:
            return None  # A sub-agent that is not nested shows only its text.
        if inner is None or inner.event is None:
            return self.encoder.call_progressed(call, update.partial)
        child = agent.children.setdefault(update.id, AgentState(call))
        if not child.running:
            child.running = True
            self.encoder.subagent_started(call)
        self._on_event(child, inner.event)

    def _end_call(self, agent: AgentState, call: Call, end: events.ToolExecutionEnd) -> None:
        if call.outcome is not None:
            return  # A recovery repeats the events of calls that had already ended.
        if child := agent.children.get(end.id):
            self._end_run(child, "stopped")
            for inner_id, inner in child.calls.items():
                cut_short = events.ToolExecutionEnd(
                    inner_id, "", "", True, outcome="unknown", cause="interrupted"
                )
                self._end_call(child, inner, cut_short)
        for lifted in self._lifted.values():
            if lifted.call_id.startswith(f"{call.call_id}/"):
                self._end_lifted(lifted, is_error=True)
        call.needs, call.outcome = None, outcome_of(end)
        self.encoder.call_ended(call)

    def _end_run(self, agent: AgentState, reason: events.EndReason) -> None:
        if not agent.running:
            return
        for child in agent.children.values():
            self._end_run(child, "stopped")
        self._discard(agent)
        agent.running = False
        if agent.caller:
            self.encoder.subagent_ended(agent.caller, reason)
        else:
            self.encoder.run_ended(reason)


def shown_text(message: UserMessage) -> str:
    """Return a message's text with its attachments only named, since snapshots are limited to 10
    MB.
    """
    return "\n".join([*attachments(message.content), message.text])


def _streamed_as(reply: Reply, calls: Sequence[ToolCall]) -> bool:
    """Whether the arguments that the page was given add up to these calls."""
    try:
        streamed = [(call.name, json.loads("".join(call.pieces) or "{}")) for call in reply.calls]
    except (ValueError, RecursionError):
        return False
    return streamed == [(call.name, call.arguments) for call in calls[: len(streamed)]]
