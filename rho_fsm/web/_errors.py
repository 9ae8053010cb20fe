"""What a page is told of a failure. Exceptions and providers' messages are for the operator."""

from rho_fsm.events import EndReason, ToolExecutionEnd
from rho_fsm.formats.old_results import ending_of
from rho_fsm.messages import Text, ToolResultMessage
from rho_fsm.outcomes import Cause
from rho_fsm.web._items import Outcome

RUN_FAILURES: dict[EndReason, str] = {
    "error": "The agent could not finish its reply.",
    "max_iterations": "The agent reached its limit on steps.",
    "cost_cap": "The agent reached its limit on cost.",
    "token_cap": "The agent reached its limit on tokens.",
}

_IN_PLACE_OF_ITS_TEXT: dict[Cause, str] = {
    "timed_out": "The tool timed out.",
    "interrupted": "This call was interrupted.",
    "withheld": "The tool ran, but its result was withheld.",
    "invalid": "This call was not run: it was invalid.",
    "blocked": "This call was blocked.",
    "refused": "This call was not run, because a rule could not be checked.",
    "unavailable": "This call was not run, because the rules could not be checked.",
}


def outcome_of(end: ToolExecutionEnd) -> Outcome:
    """How a call ended, as the page may be told it."""
    if not end.is_error:
        return Outcome(end.text, False, duration_ms=end.duration_ms)
    result = ToolResultMessage(
        end.id, end.name, (Text(end.text),), True, outcome=end.outcome, cause=end.cause
    )
    outcome, cause = ending_of(result, started=end.duration_ms is not None)
    match cause:
        case "denied" | "expired" | "cancelled":
            is_shown = True
        case "refused":
            is_shown = all(each.kind != "fault" for each in end.objections)
        # An older release quoted exceptions in these. An error of unknown outcome may be another
        # program's exception, as from an MCP server or a shell.
        case "failed" | "blocked":
            is_shown = end.outcome == "no_effect"
        case _:
            is_shown = False
    text = end.text if is_shown else _IN_PLACE_OF_ITS_TEXT.get(cause, "The tool failed.")
    if end.outcome == "unknown":
        text += " Its outcome is unknown."
    rule = end.details.get("rule") if cause == "refused" and isinstance(end.details, dict) else None
    return Outcome(text, True, outcome, cause, rule, end.duration_ms)
