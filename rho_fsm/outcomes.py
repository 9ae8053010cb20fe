"""How a tool call ended, and who or what had a say in it."""

from collections.abc import Sequence
from typing import Final, Literal, TypeAlias

from attrs import field, frozen

# A call had no effect only if that is known: it never started, or its own code said so.
Outcome: TypeAlias = Literal["took_effect", "no_effect", "unknown"]
# Of two accounts of one call, the higher stands.
CERTAINTY: Final[dict[Outcome, int]] = {"unknown": 0, "no_effect": 1, "took_effect": 2}

Cause: TypeAlias = Literal[
    "returned",
    "failed",  # With an error that the tool wrote for the model.
    "raised",
    "timed_out",
    "interrupted",  # By a stop, a crash or a fork.
    "withheld",  # `after_tool_call` failed, or did not get to see the result.
    # A call with one of these causes never started.
    "invalid",
    "blocked",  # By `before_tool_call`.
    "refused",  # By a rule.
    "denied",
    "expired",
    "cancelled",  # The run ended first.
    "unavailable",  # The ledger could not be reached.
]

USER: Final = "user"  # The role of the person in the conversation.
STARTED: Final = frozenset[Cause](
    ["returned", "failed", "raised", "timed_out", "interrupted", "withheld"]
)


def are_others(roles: Sequence[str]) -> bool:
    """Whether there are roles, and none is that of the person in the conversation."""
    return bool(roles) and USER not in roles


@frozen
class Objection:
    """What one rule has against a call."""

    rule: str
    text: str  # For the model: what stands in the way, and what it can do.
    # "unchecked" means that a fact was missing, and "fault" that the rule could not be applied.
    kind: Literal["forbidden", "unchecked", "fault"] = "forbidden"
    values: dict[str, str] = field(factory=dict)  # What the rule looked at, shortened for people.
    certain: bool = True  # False if it rests on a call of unknown outcome.
    asks: bool = False  # A person may overrule it.
    role: str | None = None  # The role that this person needs.
    patience: int | None = None  # How many milliseconds they have.


@frozen
class Approval:
    """One person's consent to a call."""

    by: str | None = None
    role: str | None = None
    rules: tuple[str, ...] = ()  # The rules that they were shown.
    edited: bool = False

    def overrules(self, objection: Objection) -> bool:
        """The user, when asked as such, speaks only for the rules that ask for the user."""
        may = objection.role == self.role or (objection.role is None and self.role != USER)
        return may and objection.asks and objection.rule in self.rules
