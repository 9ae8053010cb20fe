"""Whether a call took effect, as far as a trace can say."""

from rho_fsm import events
from rho_fsm.core import CallOutcome

# A trace has only the words of the core and of the tools to go by.
_KNOWN_TO_HAVE_HAPPENED = "This call was interrupted, but it is known to have taken effect."
_UNKNOWN = ("outcome is unknown", "outcome unknown")


def outcome_told_by(end: events.ToolExecutionEnd) -> CallOutcome:
    """A trace cannot tell an exception from an error result, so both count as no effect."""
    if not end.is_error or end.text == _KNOWN_TO_HAVE_HAPPENED:
        return "happened"
    refused_by_rule = isinstance(end.details, dict) and "rule" in end.details
    doubted = not refused_by_rule and any(phrase in end.text for phrase in _UNKNOWN)
    return "unknown" if doubted else "not_happened"
