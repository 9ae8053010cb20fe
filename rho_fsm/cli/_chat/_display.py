"""What the chat shows of the agent: its events, its status, its rules and its earlier messages."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rho_fsm import events
from rho_fsm.base.text import text_of
from rho_fsm.cli._chat._screen import DIM, Screen
from rho_fsm.cli._output import (
    Note,
    inner_event,
    note_of,
    one_line,
    run_summary,
    typed_result,
    usage_text,
    why_refused,
)
from rho_fsm.core import State, Step, branch, inputs
from rho_fsm.entries import MessageEntry, NoticeEntry
from rho_fsm.formats import records
from rho_fsm.messages import NO_USAGE, AssistantMessage, Message, ToolResultMessage, UserMessage
from rho_fsm.outcomes import Objection
from rho_fsm.recordings.summary import attachments, counted
from rho_fsm.runtime import Agent, Instrument, Result, SessionView

_RECAP_MESSAGES = 6
_TAIL = 60  # Characters of thinking or progress in the status line.
_MACHINES = 20  # The most machines shown for one rule.


def messages_of(agent: Agent[Any]) -> list[Message]:
    return [entry.message for entry in branch(agent.entries) if isinstance(entry, MessageEntry)]


def _latest_refusals(agent: Agent[Any]) -> dict[str, tuple[str, Objection]]:
    """By rule name: the tool of the last call that it refused, and why."""
    refusals: dict[str, tuple[str, Objection]] = {}
    for entry in branch(agent.entries):
        record = records.record_in(entry)
        holder = record if isinstance(record, records.ChildEnd | records.ToolResult) else entry
        if isinstance(result := getattr(holder, "message", None), ToolResultMessage):
            refusals |= {each.rule: (result.name, each) for each in result.objections}
    return refusals


class Display(Instrument):
    """Shows the agent's events on the screen.

    During a run, it tracks that run's turns and usage. `finish` ends the run and adds its usage to
    the chat's total.
    """

    def __init__(self, agent: Agent[Any], screen: Screen) -> None:
        self._agent, self._screen = agent, screen
        self._total = self._running = NO_USAGE
        self._turns = self._queued = 0
        self._activity = ""  # The latest characters of the thinking, or of a tool's progress.
        self._showed_text = False

    def status(self) -> str:
        usage = self._total + self._running
        parts = [
            self._agent.phase,
            f"{counted(self._queued, 'message')} queued" if self._queued else "",
            self._agent.model,
            usage_text(usage) if usage.total else "",
            " ".join(self._activity.split()),
        ]
        return " | ".join(filter(None, parts))

    def recap(self, messages: Sequence[Message]) -> None:
        said = [m for m in messages if isinstance(m, UserMessage | AssistantMessage) and m.text]
        if len(said) > _RECAP_MESSAGES:
            earlier = counted(len(said) - _RECAP_MESSAGES, "earlier message")
            self._screen.note(Note(f"({earlier}: `rho-fsm show` prints them)", DIM))
        for message in said[-_RECAP_MESSAGES:]:
            if isinstance(message, UserMessage):
                self._show_prompt(message)
            else:
                self._screen.markdown(message.text)

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        if step.state.phase != "idle":
            self._running = step.state.run.usage
        for event in step.events:
            self._on_event(event)
        self._screen.refresh()

    def finish(self, result: Result[Any]) -> None:
        screen = self._screen
        self._total, self._running, self._queued = self._total + result.usage, NO_USAGE, 0
        if (output := typed_result(result)) is not None:
            screen.note(Note(output, None))
        if result.error:
            screen.note(Note(f"error: {result.error}", "red"))
        if result.truncated:
            screen.note(Note("the reply is cut off: it reached the model's limit on output"))
        screen.note(Note(run_summary(result, self._turns), DIM))

    def rules(self) -> Iterator[Note]:
        if not self._agent.setup.rules:
            yield Note("This agent has no rules.", DIM)
        refusals = _latest_refusals(self._agent)
        shared = {rule.name for rule in self._agent.setup.rules if rule.scope == "shared"}
        for name, machines in self._agent.rule_states.items():
            yield Note(name, None)
            if name in shared:
                yield Note("  counted in the ledger, across sessions", DIM)
            for machine in machines[:_MACHINES]:
                values = f"{json.dumps(machine.values, ensure_ascii=False)[1:-1]}: "
                states = " or ".join(machine.states)
                yield Note(
                    f"  {values if machine.values else ''}{states}",
                    DIM if machine.may_end else "yellow",
                )
            if len(machines) > _MACHINES:
                yield Note(f"  and {len(machines) - _MACHINES:,} more", DIM)
            if name in refusals:
                tool, objection = refusals[name]
                yield Note("\n".join([f"  last refused {tool}:", *why_refused(objection)]), "red")

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.MessageUpdate("text", delta):
                self._activity, self._showed_text = "", True
                self._screen.stream(delta)
            case events.MessageUpdate(_, delta):
                self._activity = (self._activity + delta)[-_TAIL:]
            case events.ToolExecutionUpdate(_, _, partial) if not inner_event(event):
                self._activity = (self._activity + text_of(partial))[-_TAIL:]
            case events.TurnStart(turn):
                self._turns = turn
            case events.Queue(steering, follow_up):
                self._queued = len(steering) + len(follow_up)
            case events.MessageEnd(MessageEntry(message=UserMessage() as message)):
                self._show_prompt(message)
            case events.MessageEnd(NoticeEntry() as notice):
                self._screen.note(Note(f"notice: {one_line(notice.text)}"))
            case events.MessageEnd() | events.TurnEnd():
                self._end_reply()
                if note := note_of(event):
                    self._screen.note(note)
            case _ if note := note_of(event, self._showed_text):
                self._end_reply()
                self._screen.note(note)

    def _end_reply(self) -> None:
        self._activity, self._showed_text = "", False
        self._screen.end_reply()

    def _show_prompt(self, message: UserMessage) -> None:
        text = "\n".join([message.text, *attachments(message.content)])
        self._screen.note(Note("you> " + text.replace("\n", "\n     "), "magenta"))
