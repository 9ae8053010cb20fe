"""How a call ended, for a result that does not say: another program's, or an older release's.

This is the only place that reads a fact from the words of a result.
"""

from rho_fsm.messages import ToolResultMessage
from rho_fsm.outcomes import Cause, Outcome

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
_EDIT_NOTE = "[The user changed this call's arguments to "


def ending_of(
    message: ToolResultMessage, started: bool, noted: Outcome | None = None
) -> tuple[Outcome, Cause]:
    """`started` says whether the call's start was stored, and `noted` is its stored outcome."""
    if message.outcome and message.cause:
        return message.outcome, message.cause
    if not message.is_error:
        return noted or "took_effect", "returned"
    text = message.text
    told = text.partition("]\n")[2] if text.startswith(_EDIT_NOTE) else text
    cause: Cause = next(
        (each for start, each in _CAUSES.items() if told.startswith(start)), "failed"
    )
    if started and cause in ("denied", "blocked", "refused", "invalid"):
        cause = "failed"  # The tool's own words only look like ours.
    return noted or ("unknown" if started and text != _NOT_RUN else "no_effect"), cause


def reports_failure(message: ToolResultMessage) -> bool:
    """Whether another program's result may be a failure, though it is not marked as one."""
    start = message.text[:200].lstrip().lower()
    return start.startswith(("error:", "error ", "exception:", "traceback (", '{"error"'))
