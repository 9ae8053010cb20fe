"""Infers from a trace whether a call took effect."""

from rho_fsm import events
from rho_fsm.core import CallOutcome

# A trace records the outcome only in the result's text, so these phrases are matched.
_KNOWN_TO_HAVE_HAPPENED = "This call was interrupted, but it is known to have taken effect."
_UNKNOWN = ("outcome is unknown", "outcome unknown")


def outcome_told_by(end: events.ToolExecutionEnd) -> CallOutcome:
    """Infer the outcome. A trace shows exceptions as error results, so both count as no effect."""
    if not end.is_error or end.text == _KNOWN_TO_HAVE_HAPPENED:
        return "happened"
    refused_by_rule = isinstance(end.details, dict) and "rule" in end.details
    doubted = not refused_by_rule and any(phrase in end.text for phrase in _UNKNOWN)
    return "unknown" if doubted else "not_happened"
