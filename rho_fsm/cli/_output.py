"""Shows a run, either as JSON Lines for a program or as live text for a person."""

import json
import sys
import textwrap
from typing import Any, NamedTuple, TextIO

from rho_fsm import events
from rho_fsm.base.text import text_of
from rho_fsm.cli._terminal import print_err, print_out
from rho_fsm.entries import MessageEntry
from rho_fsm.formats.codec import to_json
from rho_fsm.messages import AssistantMessage, Usage
from rho_fsm.outcomes import STARTED, Objection
from rho_fsm.recordings.nested import carried_by
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.summary import counted
from rho_fsm.runtime import Result

_ONE_LINE_CHARS = 100


def print_json(
    session_id: str, time: float, event: events.Event, file: TextIO | None = None
) -> None:
    # The line is ASCII, so that no character in it can control a terminal or end the line early.
    line = json.dumps({**to_json(event), "session_id": session_id, "time": round(time, 3)})
    print(line + "\n", end="", file=file or sys.stdout, flush=True)


def one_line(value: object) -> str:
    """Return the start of a value, on one line."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    line = " ".join(text[: 4 * _ONE_LINE_CHARS].split())
    return line if len(line) <= _ONE_LINE_CHARS else line[:_ONE_LINE_CHARS] + "..."


class Note(NamedTuple):
    """A line about the run, as opposed to the model's own words."""

    text: str
    colour: str | None = "yellow"


def inner_event(event: events.Event) -> events.Event | None:
    """Return the sub-agent's event that `event` wraps or reports, or None."""
    if isinstance(event, events.ToolExecutionUpdate) and (call := event.child):
        if (end := call.result) is None:
            return events.ToolExecutionStart(call.id, call.name, call.arguments)
        facts = end.outcome, end.cause, end.objections
        return events.ToolExecutionEnd(call.id, call.name, end.text, end.is_error, None, 0, *facts)
    record = carried_by(Record(0, None, {}, event))
    return record.event if record else None


def note_of(event: events.Event, showed_text: bool = False) -> Note | None:
    """Describe a notable event. `showed_text` is whether a reply is partly shown."""
    discarded = "; the text above is discarded" if showed_text else ""
    match event:
        case events.ToolExecutionStart(_, name, arguments):
            return Note(f"> {name} {one_line(arguments)}", "cyan")
        case events.ToolExecutionUpdate() if inner := inner_event(event):
            note = note_of(inner)
            return note and Note(textwrap.indent(note.text, "  "), note.colour)
        case events.ToolExecutionEnd(name=name, cause="refused", objections=(objection, *_)):
            lead = f'< {name} refused by the rule "{objection.rule}"'
            return Note("\n".join([lead, *why_refused(objection)]), "red")
        case events.ToolExecutionEnd(_, name, text, False, _, None):
            return Note(f"< {name} has its result: {one_line(text)}", "green")
        case events.ToolExecutionEnd(_, name, text, is_error):
            ending = "failed" if is_error else "done"
            if event.outcome == "unknown":
                ending = "may have taken effect"
            elif event.cause and event.cause not in STARTED:
                ending = "not run"
            return Note(f"< {name} {ending}: {one_line(text)}", "red" if is_error else "green")
        case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
            return Note("\n".join(lines), "cyan") if (lines := hosted_lines(reply)) else None
        case events.Retry(attempt, most, delay_ms, error):
            return Note(f"retry {attempt}/{most} in {delay_ms / 1000:.1f} s: {error}{discarded}")
        case events.ModelChange(model):
            return Note(f"model: {model}")
        case events.CompactionStart(reason, tokens):
            return Note(f"compacting about {tokens:,} tokens ({reason}){discarded}")
        case events.Compaction(_, summarized, kept):
            return Note(f"summarised {summarized} messages, kept {kept}")
        case events.CompactionSkipped(_, why):
            return Note(f"compaction skipped: {why}")
    return None


def hosted_lines(reply: AssistantMessage) -> list[str]:
    """Return a line for each call that the vendor ran, and for each source that it cited."""
    calls = [f"> {c.name} {one_line(c.arguments)} (at the vendor)" for c in reply.hosted_calls]
    return calls + [f"source: {one_line(url)}" for url in {c.url: None for c in reply.citations}]


def why_refused(objection: Objection) -> list[str]:
    """Return indented lines with what the model was told, and the values that the rule read."""
    values = [f"{name} = {value}" for name, value in objection.values.items()]
    return [f"    {' '.join(line.split())}" for line in [objection.text, *values]]


def typed_result(result: Result[Any]) -> str | None:
    """Return the run's typed result as text, or None if there is none or the reply showed it."""
    if result.output is None or (isinstance(result.output, str) and result.output == result.text):
        return None
    return text_of(result.output)


def usage_text(usage: Usage) -> str:
    cost = "cost unknown" if usage.cost is None else f"${usage.cost:.4f}"
    return f"{usage.total - usage.output:,} tokens in, {usage.output:,} out, {cost}"


def run_summary(result: Result[Any], turns: int) -> str:
    ending = "failed" if result.reason == "error" else result.reason
    return f"{ending}: {counted(turns, 'turn')}, {usage_text(result.usage)}"


class TextPrinter:
    """Streams the answer to standard output, and everything else to standard error.

    A delta may leave a line open. That line is ended before output of another kind is written.
    """

    def __init__(self) -> None:
        self.turns = 0
        self._open_line: str | None = None  # The kind of delta that has left a line unfinished.
        self._showed_text = False

    def see(self, event: events.Event) -> None:
        match event:
            case events.MessageUpdate(kind, delta):
                self._stream(kind, delta)
            case events.MessageStart() | events.MessageEnd():
                self._end_line()
                self._showed_text = False
                if note := note_of(event):
                    print_err(note.text, fg=note.colour or "reset")
            case events.TurnStart(turn):
                self.turns = turn
            case events.ToolExecutionUpdate(_, _, partial) if not inner_event(event):
                self._stream("progress", partial if isinstance(partial, str) else f"{partial}\n")
            case _ if note := note_of(event, self._showed_text):
                self._end_line()
                print_err(note.text, fg=note.colour or "reset")

    def close(self, result: Result[Any]) -> None:
        self._end_line()
        if (output := typed_result(result)) is not None:
            print_out(output)
        print_err(run_summary(result, self.turns), dim=True)

    def _stream(self, kind: str, text: str) -> None:
        if self._open_line != kind:
            self._end_line()
        if kind == "text":
            print_out(text, end="")
            self._showed_text = True
        else:
            print_err(text, end="", dim=True)
        self._open_line = None if text.endswith("\n") else kind

    def _end_line(self) -> None:
        if self._open_line:
            (print_out if self._open_line == "text" else print_err)()
        self._open_line = None
