"""Whether a recorded call took effect."""

from rho_fsm import events
from rho_fsm.outcomes import Outcome

_KNOWN_TO_HAVE_HAPPENED = "This call was interrupted, but it is known to have taken effect."
_UNKNOWN = ("outcome is unknown", "outcome unknown")


def outcome_told_by(end: events.ToolExecutionEnd) -> Outcome:
    if end.outcome:
        return end.outcome
    if not end.is_error or end.text == _KNOWN_TO_HAVE_HAPPENED:
        return "took_effect"
    refused_by_rule = isinstance(end.details, dict) and "rule" in end.details
    doubted = not refused_by_rule and any(phrase in end.text for phrase in _UNKNOWN)
    return "unknown" if doubted else "no_effect"
