"""Showing a run: as JSON Lines for a program, or as it happens for a person."""

import json
import sys
from typing import Any

from rho_fsm import events
from rho_fsm.cli._terminal import complain, say
from rho_fsm.codec import to_json
from rho_fsm.runtime import Result

_GLIMPSE = 100


def print_json(session_id: str, time: float, event: events.Event) -> None:
    # ASCII, so that no text in it means anything to a terminal or to a reader of lines.
    line = json.dumps({**to_json(event), "session_id": session_id, "time": round(time, 3)})
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def glimpse(value: object) -> str:
    """The start of a value, on one line."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    line = " ".join(text[: 4 * _GLIMPSE].split())
    return line if len(line) <= _GLIMPSE else line[:_GLIMPSE] + "..."


class Narrator:
    """The answer goes to standard output as it comes, and the rest to standard error."""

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
            case events.TurnStart(turn):
                self.turns = turn
            case events.ToolExecutionStart(_, name, arguments):
                self._note(f"> {name} {glimpse(arguments)}", fg="cyan")
            case events.ToolExecutionUpdate(_, _, partial):
                self._stream("progress", partial if isinstance(partial, str) else f"{partial}\n")
            case events.ToolExecutionEnd(_, name, text, False, _, None):
                self._note(f"< {name} was done in an earlier run: {glimpse(text)}", fg="green")
            case events.ToolExecutionEnd(_, name, text, is_error):
                outcome = f"{'failed' if is_error else 'done'}: {glimpse(text)}"
                self._note(f"< {name} {outcome}", fg="red" if is_error else "green")
            case events.Retry(attempt, most, delay_ms, error):
                void = "; the text above is discarded" if self._showed_text else ""
                self._note(f"retry {attempt}/{most} in {delay_ms / 1000:.1f} s: {error}{void}")
            case events.ModelChange(model):
                self._note(f"model: {model}")
            case events.CompactionStart(reason, tokens):
                self._note(f"compacting about {tokens:,} tokens ({reason})")
            case events.Compaction(_, summarized, kept):
                self._note(f"summarised {summarized} messages, kept {kept}")
            case events.CompactionSkipped(_, why):
                self._note(f"compaction skipped: {why}")

    def close(self, result: Result[Any]) -> None:
        usage = result.usage
        cost = "cost unknown" if usage.cost is None else f"${usage.cost:.4f}"
        tokens = f"{usage.total - usage.output:,} tokens in, {usage.output:,} out"
        turns = f"{self.turns} turn{'' if self.turns == 1 else 's'}"
        self._end_line()
        ending = "failed" if result.reason == "error" else result.reason
        complain(f"{ending}: {turns}, {tokens}, {cost}", dim=True)

    def _stream(self, kind: str, text: str) -> None:
        if self._open_line != kind:
            self._end_line()
        if kind == "text":
            say(text, end="")
            self._showed_text = True
        else:
            complain(text, end="", dim=True)
        self._open_line = None if text.endswith("\n") else kind

    def _note(self, text: str, fg: str = "yellow") -> None:
        self._end_line()
        complain(text, fg=fg)

    def _end_line(self) -> None:
        if self._open_line:
            (say if self._open_line == "text" else complain)()
        self._open_line = None
