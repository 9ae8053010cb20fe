"""What `--yes` approves, at the terminal and in a hub."""

from rho_fsm.answers import PendingCall

YES = "--yes"  # The name that its approvals are recorded under.


def yes_answers(call: PendingCall) -> bool:
    """Only a tool's own approval. To overrule a rule, a person has to be shown it."""
    return call.needs == "approval" and call.rule is None
