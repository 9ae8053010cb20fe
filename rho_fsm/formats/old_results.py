"""How a call ended, for a result that does not say: another program's, or an older release's.

This is the only place that reads a fact from the words of a result.
"""

import re

from rho_fsm.events import ToolExecutionEnd
from rho_fsm.messages import ToolResultMessage
from rho_fsm.outcomes import STARTED, Cause, Objection, Outcome

MOST_REMINDERS = 3  # An older release then ended the run with an error.

_NOT_RUN = "This call was not run: the run ended first."
_CAUSES: dict[str, Cause] = {
    "This call was interrupted": "interrupted",
    "No result was recorded": "interrupted",
    "This call timed out": "timed_out",
    "This call's result came, but was withheld": "withheld",
    "The tool ran, but its result was withheld": "withheld",
    "The user denied this call": "denied",
    "This call was denied": "denied",
    "This call was blocked": "blocked",
    _NOT_RUN: "cancelled",
    "This call was not run, because of the rule": "refused",
    "This result was not accepted. ": "refused",
    "This result was not accepted": "invalid",
    "This call was not run": "invalid",
    "Invalid arguments": "invalid",
    "Unknown tool": "invalid",
}
_KNOWN: dict[str, Outcome] = {
    "This call was interrupted, but it is known to have taken effect.": "took_effect",
    "This call was interrupted, and it is known not to have taken effect.": "no_effect",
}
_FAILURE = re.compile(
    r"""\s*(error[: ]|exception:|traceback \(|\{\s*["']error["'](?!:\s*(null|none|false)))"""
    r"|an error occurred while |tool execution was not approved"  # OpenAI's Agents SDK.
    r"|(.*\n){0,3}(exit code:|process exited with code) -?[1-9]",  # Codex.
    re.IGNORECASE,
)
_EDIT_NOTES = tuple(
    f"[{who} changed this call's arguments to " for who in ("The user", "A reviewer")
)


def ending_of(
    message: ToolResultMessage, started: bool, noted: Outcome | None = None
) -> tuple[Outcome, Cause]:
    """`started` says whether the call's start was stored, and `noted` is its stored outcome."""
    if message.outcome and message.cause:
        return message.outcome, message.cause
    if not message.is_error:
        return noted or "took_effect", "returned"
    text = message.text
    cause = _cause_in(without_edit_note(text))
    if started and cause in ("denied", "blocked", "refused", "invalid"):
        cause = "failed"  # The tool's own words only look like ours.
    return noted or ("unknown" if started and text != _NOT_RUN else "no_effect"), cause


def ending_told_by(end: ToolExecutionEnd, may_lack_duration: bool) -> tuple[Outcome, Cause]:
    """As `ending_of`, for a trace. In our own, only a call that ran has a duration."""
    if end.outcome and end.cause:
        return end.outcome, end.cause
    if not end.is_error:
        return "took_effect", "returned"
    cause = _cause_in(end.text)
    if end.duration_ms is None and objections_in(end.details):
        return "no_effect", "refused"
    if end.duration_ms is not None and cause not in STARTED and end.text != _NOT_RUN:
        cause = "failed"
    elif end.duration_ms is None and cause == "failed" and not may_lack_duration:
        cause = "blocked"
    doubted = "outcome is unknown" in end.text or "outcome unknown" in end.text
    in_doubt = cause in STARTED and (doubted or cause != "failed")
    return _KNOWN.get(end.text, "unknown" if in_doubt else "no_effect"), cause


def objections_in(details: object) -> tuple[Objection, ...]:
    """A refusal had the name of its rule in its details."""
    rule = details.get("rule") if isinstance(details, dict) else None
    return (Objection(rule, ""),) if isinstance(rule, str) and rule else ()


def result_of(message: ToolResultMessage) -> str | None:
    """As `message.result`. The note of an edit was once part of the result."""
    result = message.result
    return result if result is None or message.outcome else without_edit_note(result)


def without_edit_note(text: str) -> str:
    return text.partition("]\n")[2] if text.startswith(_EDIT_NOTES) else text


def is_reminder(notice: str) -> bool:
    """Whether a notice sent the model back to work, before `Owed` recorded that."""
    return notice.startswith("You cannot finish yet.")


def _cause_in(text: str) -> Cause:
    return next((each for start, each in _CAUSES.items() if text.startswith(start)), "failed")


def reports_failure(message: ToolResultMessage) -> bool:
    """Whether another program's result may be a failure, though it is not marked as one."""
    return _FAILURE.match(message.text[:200]) is not None
