"""A transcript that starts from a session's entries, and can follow the session as it grows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from attrs import evolve

from rho_fsm import core, events
from rho_fsm.answers import PendingCall
from rho_fsm.base import recent
from rho_fsm.entries import CustomEntry, Entry, MessageEntry, last_reply_at
from rho_fsm.formats import records
from rho_fsm.formats.old_results import without_edit_note
from rho_fsm.messages import AssistantMessage, ToolResultMessage
from rho_fsm.recordings.fold import Fold
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.session_events import entry_reader
from rho_fsm.rules.engine import Rulebook
from rho_fsm.runtime._child_logs import recent_child_log
from rho_fsm.runtime.asking import RequestIds
from rho_fsm.tools import Tool
from rho_fsm.web._errors import outcome_of
from rho_fsm.web._items import TEXT_KINDS, Call, Encoder, Prompt, Reply, TextKind
from rho_fsm.web._receipts import answer_ids, is_receipt, message_ids, queued_ids
from rho_fsm.web._transcript import AgentState, Transcript, shown_text


class _Reading:
    """How far one agent's branch has been read."""

    def __init__(self, agent: AgentState) -> None:
        self.agent, self.fold, self.records_of = agent, Fold(), entry_reader()
        self.count, self.queued = 0, core.Outline().queued
        self.receipt: str | None = None  # The id of the latest.
        self.batch: list[Entry] = []  # The latest reply, and the entries since.
        # In order, the calls whose agents' logs are yet to be read.
        self.unread: dict[str, None] = {}

    @property
    def open(self) -> core.OpenCalls | None:
        return core.Outline().extended(self.batch, Rulebook(())).open


class SessionTranscript(Transcript):
    def __init__(self, terms: object = None, **options: Any) -> None:
        """Transcripts with equal `terms` have options that show a session alike."""
        super().__init__(**options)
        self._terms = terms
        self._branch: list[Entry] = []
        self._reading = _Reading(self._root)
        self._answer_ids: dict[str, str] = {}

    def restore(self, log: Sequence[Entry]) -> bool:
        """Read what the session's last branch has gained. False if it is another branch by now."""
        branch, count = core.branch(log), len(self._branch)
        if [entry.id for entry in branch[count - 1 : count]] != [e.id for e in self._branch[-1:]]:
            return False
        self._branch = branch
        ids = message_ids(branch)
        if not count:
            self._read_settled(self._reading, branch, ids)
        self._read(self._reading, branch, ids)
        self.prompt_ids, self._request_ids = queued_ids(branch, ids), RequestIds(log)
        self._answer_ids = answer_ids(branch)
        return True

    def wait_for(self, pending: Sequence[PendingCall]) -> None:
        """Mark which of the restored calls are pending."""
        for each in pending:
            if call := self._waiting_call(each.id, each.name, each.arguments):
                call.needs, call.arguments = each.needs, each.arguments
                call.request, call.request_id = each, self._request_ids.of(each)

    def show_interrupted(self, tools: Sequence[Tool]) -> None:
        """End the calls that a dead process left running. Only for when no run is under way.

        This changes what is shown. The session gets their results from its next run.
        """
        if (open := self._reading.open) is None:
            return
        harmless = {tool.name for tool in tools if tool.read_only}
        for call in open.calls:
            if call.id in open.started and call.id not in open.suspended:
                outcome = "no_effect" if call.name in harmless else open.outcomes.get(call.id)
                end = events.ToolExecutionEnd(
                    call.id, call.name, "", True, outcome=outcome or "unknown", cause="interrupted"
                )
                self._on_event(self._root, end)  # A call that has its result keeps it.

    @property
    def latest_receipt(self) -> str | None:
        return self._reading.receipt

    @property
    def has_open_calls(self) -> bool:
        """Whether the latest reply's calls still lack any of their results in the session."""
        return self._reading.open is not None

    @property
    def queued(self) -> list[Prompt]:
        """The page's messages that wait behind calls."""
        unsent = zip(self.prompt_ids, self._reading.queued.prompt, strict=False)
        return [Prompt(page_id, shown_text(message)) for page_id, message in unsent]

    def answer_id(self, prompt_id: str) -> str:
        """An id for all the replies to a message. It changes when they are regenerated."""
        return f"answer-{self._answer_ids.get(prompt_id, prompt_id)}"

    def mirror(self, running: Transcript) -> None:
        """Show the reply that streams in a run's own transcript, if it is the next one here."""
        if (reply := running._root.reply) and reply.id == self._reply_id(self._root):
            texts = {kind: reply.joined(kind) for kind in TEXT_KINDS}
            self._discard_unless_start_of(texts)
            own = self._streaming(self._root)
            for kind, text in texts.items():
                self._add_text(own, kind, text[len(own.joined(kind)) :])

    def _discard_unless_start_of(self, texts: dict[TextKind, str]) -> None:
        """What was mirrored may be of an attempt that has since been retried."""
        own = self._root.reply
        if own and not all(text.startswith(own.joined(kind)) for kind, text in texts.items()):
            self._discard(self._root)

    def _read_settled(self, reading: _Reading, branch: list[Entry], ids: dict[str, str]) -> None:
        """Read what comes before the last reply. No later entry changes those items, so they are
        shared with the thread's next request.
        """
        agent = reading.agent
        end = last_reply_at(branch) or 0
        if found := recent.noted("transcript", branch[:end], self._terms):
            reading.count, (items, agent.latest_entry, reading.receipt, reading.queued) = found
            self.items = [*_copies_under(agent.caller, items)] if agent.caller else list(items)
        self._read(reading, branch[:end], ids)
        settled = tuple(self.items), agent.latest_entry, reading.receipt, reading.queued
        if reading.open is None:  # Another program may have left some without a result.
            recent.note("transcript", branch[:end], self._terms, settled)

    def _read(self, reading: _Reading, branch: list[Entry], ids: dict[str, str]) -> None:
        for entry in branch[reading.count :]:
            if isinstance(entry, MessageEntry) and isinstance(entry.message, AssistantMessage):
                reading.batch = []
                if reading is self._reading:
                    texts: dict[TextKind, str] = {"text": entry.message.text}
                    self._discard_unless_start_of(texts | {"thinking": entry.message.thinking})
            reading.batch.append(entry)
            if _is_of_a_guest(entry, reading.agent):
                continue
            for record in reading.records_of(entry):
                self._see(reading, record, ids)
        reading.count = len(branch)
        for call_id in [*reading.unread]:
            self._read_child(reading, call_id, recent_child_log)

    def _see(self, reading: _Reading, record: Record, ids: dict[str, str]) -> None:
        agent, known, entry = reading.agent, reading.fold.see(record), record.entry
        call = agent.calls.get(known.id) if known else None
        if known and call and known.edit is not None:
            self._edit(call, known.edit)
        match record.event:
            case events.MessageEnd() as event:
                self.prompt_ids = [ids[event.entry.id]] if event.entry.id in ids else []
                self._on_event(agent, event)
            case events.ToolExecutionStart() if entry and call:
                self._start_call(call)
            case events.ToolExecutionEnd() as event if known and known.message:
                self._close_child(reading, event.id)
                # An older release's error states no outcome, and its text is not for the page.
                text, outcome = without_edit_note(event.text), known.message.outcome
                self._on_event(agent, evolve(event, text=text, outcome=outcome))
            case None if entry and is_receipt(entry):
                agent.latest_entry = reading.receipt = entry.id
            case None:
                match records.record_in(entry):
                    case records.ChildLog(call_id) | records.ChildLines(call_id):
                        reading.unread[call_id] = None
                    case records.Queued() | records.Dequeued() as change:
                        reading.queued = reading.queued.with_record(change)

    # Nested agents

    def _read_child(
        self, reading: _Reading, call_id: str, log_of: Callable[..., list[Entry]]
    ) -> list[Reply]:
        """Show a nested agent's lines as far as they are stored, and return them."""
        reading.unread.pop(call_id, None)
        call = reading.agent.calls.get(call_id)
        if call is None or self._is_withheld(call.name):
            return []
        child = reading.agent.children[call_id] = AgentState(call)
        items, encoder, self.items, self.encoder = self.items, self.encoder, [], Encoder()
        inner, log = _Reading(child), log_of(reading.batch, call_id, to_the_end=True)
        self._read_settled(inner, log, {})
        self._read(inner, log, {})
        lines = [item for item in self.items if isinstance(item, Reply)]
        self.items, self.encoder = items, encoder
        if reading is self._reading:
            self._put_lines(call, lines)
        else:
            self.items += lines
        return lines

    def _close_child(self, reading: _Reading, call_id: str) -> None:
        """Give a paused agent's calls their results, in case the rest of its run was not stored."""
        if call_id not in reading.unread and call_id not in reading.agent.children:
            return
        stored = map(records.record_in, self._reading.batch)
        ends = {e.message.call_id: e.message for e in stored if isinstance(e, records.ChildEnd)}
        for line in self._read_child(reading, call_id, core.child_log):
            for call in line.calls:
                if call.outcome is None and call.call_id in ends:
                    call.outcome = outcome_of(_as_event(ends[call.call_id]))
                    self.encoder.lines_restored([line])
        reading.agent.children.pop(call_id, None)

    def _put_lines(self, call: Call, lines: list[Reply]) -> None:
        """Replace the lines of the nested agent that `call` runs. They follow the call's reply."""
        start = next(at for at in reversed(range(len(self.items))) if self.items[at] is call.reply)
        later = [item for item in self.items[start + 1 :] if _root_call(item) is not call]
        at = next((at for at, item in enumerate(later) if _root_call(item) is None), len(later))
        self.items[start + 1 :] = [*later[:at], *lines, *later[at:]]
        self.encoder.lines_restored(lines)


def _is_of_a_guest(entry: Entry, agent: AgentState) -> bool:
    """Whether it is a record of a sub-agent's call. A page gets those from that agent's own log."""
    if not (isinstance(entry, CustomEntry) and isinstance(entry.data, dict)):
        return False
    if entry.custom_type in (records.Asked.kind, records.Decided.kind):
        return entry.data.get("toolCallId") not in agent.calls
    return entry.custom_type in (records.ChildStart.kind, records.ChildEnd.kind)


def _copies_under(caller: Call, lines: Iterable[Reply]) -> Iterator[Reply]:
    """Copy a nested agent's lines from another transcript, which has its own `caller`."""
    copied: dict[Call | None, Call] = {}
    for line in lines:
        copy = evolve(line, caller=copied.get(line.caller, caller))
        copy.calls = [evolve(call, reply=copy) for call in line.calls]
        copied.update(zip(line.calls, copy.calls, strict=True))
        yield copy


def _root_call(item: Prompt | Reply) -> Call | None:
    """The top agent's call that led to a nested agent's reply."""
    call = item.caller if isinstance(item, Reply) else None
    while call and call.reply.caller:
        call = call.reply.caller
    return call


def _as_event(result: ToolResultMessage) -> events.ToolExecutionEnd:
    told = without_edit_note(result.text), result.is_error, None, None
    return events.ToolExecutionEnd(
        result.call_id, result.name, *told, result.outcome, result.cause, result.objections
    )
