"""Calls that wait, and what a person can say about them beyond `True` and `False`."""

from datetime import datetime
from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from rho_fsm.messages import ToolOutput

Need: TypeAlias = Literal["approval", "result"]


@frozen
class Approve:
    """Let the call run, with edited `arguments` if they are given. `by` is stored with it.

    `shown` is the request that the person saw. The approval is refused if that is out of date.
    """

    arguments: dict[str, Any] | None = None
    by: str | None = None
    role: str | None = None
    shown: "PendingCall | None" = field(default=None, kw_only=True)


@frozen
class Deny:
    """Do not let the call run. The model is told the `reason`, and `by` is stored with it."""

    reason: str = ""
    by: str | None = None


@frozen
class PendingCall:
    """A call that waits for a person's approval, or for its result from outside."""

    id: str
    name: str
    arguments: dict[str, Any] = field(factory=dict)  # As the tool would receive them.
    needs: Need = field(default="approval", kw_only=True)
    rules: tuple[str, ...] = field(default=(), kw_only=True)  # Those that approving would overrule.
    roles: tuple[str, ...] = field(default=(), kw_only=True)  # Those that have yet to approve.
    since: datetime | None = field(default=None, kw_only=True, eq=False)
    expires: datetime | None = field(default=None, kw_only=True)
    # For a nested agent's call: the parent's call, and the tools that lead to that agent.
    parent: str | None = field(default=None, kw_only=True)
    via: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def rule(self) -> str | None:
        """The names of `rules` in one text."""
        return "; ".join(self.rules) or None


@frozen
class Decision:
    """The answer to a pending call: an approval, a denial, or a result from outside."""

    call_id: str
    approved: bool = True
    arguments: dict[str, Any] | None = None  # Edited arguments, which replace the model's.
    reason: str = ""
    by: str | None = None
    result: ToolOutput | None = None
    nobody_to_ask: bool = False  # It was denied because no person could be reached.
    role: str | None = None
    shown: PendingCall | None = None

    @property
    def answers(self) -> Need:
        return "approval" if self.result is None else "result"
