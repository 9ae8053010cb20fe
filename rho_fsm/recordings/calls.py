"""What the fold makes of a recording: calls, and the steps in which things happened."""

from collections.abc import Hashable
from typing import Any, Final, Literal, TypeAlias

from attrs import define, field
from msgspec import Struct

from rho_fsm import events
from rho_fsm.answers import Decision
from rho_fsm.formats import old_results
from rho_fsm.messages import ToolResultMessage
from rho_fsm.outcomes import STARTED, Approval, Cause, Objection, Outcome

Status: TypeAlias = Literal[
    "not started",
    "waiting",
    "unfinished",
    "done",
    "failed",
    "timed out",
    "interrupted",
    "withheld",
    "not run",
    "refused",
    "denied",
    "expired",
    "answered",  # A sub-agent's call in an older session, which did not store how that ended.
]
_STATUSES: Final[dict[Cause, Status]] = {
    "returned": "done",
    "failed": "failed",
    "raised": "failed",
    "timed_out": "timed out",
    "interrupted": "interrupted",
    "withheld": "withheld",
    "refused": "refused",
    "denied": "denied",
    "expired": "expired",
}


@define(eq=False)
class Call:
    """One tool call. The fold fills it in as records arrive, even long after it has ended."""

    id: str  # For a sub-agent's call, the ids that lead to it, joined by slashes.
    name: str
    line: int
    proposed: dict[str, Any]  # The model's arguments.
    arguments: dict[str, Any]  # As the tool received them, as far as that was recorded.
    edit: dict[str, Any] | None = None  # A person's arguments.
    amounts: dict[str, int | str] = field(factory=dict)  # What the rules' `of=` functions gave.
    parent: "Call | None" = None  # For a sub-agent's call at any depth, the top agent's call.
    children: "list[Call]" = field(factory=list)

    waiting: bool = False
    needs: str | None = None  # "approval" or "result", if it ever waited.
    waits_inside: bool = False  # Whether a call of its nested agent has waited.
    # The rules that asked for approval. None if the recording has the request, and not its rules.
    asked_by: tuple[str, ...] | None = ()
    roles: tuple[str, ...] = ()  # Those that the latest request needed.
    decision: Decision | None = None
    approvals: tuple[Approval, ...] = ()

    started: bool = False  # In a trace a call that is refused starts too, so see `ran`.
    has_stored_start: bool = False  # A fork closes an open call without one.
    started_at: float | None = None  # These two are Unix seconds.
    ended_at: float | None = None
    duration_ms: float | None = None
    end: events.ToolExecutionEnd | None = None
    message: ToolResultMessage | None = None
    outcome: Outcome = "no_effect"  # The latest that is known. It is "unknown" while it runs.
    cause: Cause | None = None
    # The same in each copy of a stored call, as in a fork and its origin.
    identity: Hashable = None
    resolved: bool = False  # Whether the outcome was found out after the call had ended.

    @property
    def status(self) -> Status:
        if self.cause == "returned" and self.end and self.end.is_error:
            return "failed"
        if self.cause:
            return _STATUSES.get(self.cause, "not run")
        if self.parent and self.parent.cause and not self.started:
            left_waiting = self.waiting and self.parent.status != "done"
            return "not run" if left_waiting else "answered"
        if self.waiting or (self.waits_inside and any(each.waiting for each in self.children)):
            return "waiting"
        if self.started:
            return "unfinished"
        return "answered" if self.parent and self.decision else "not started"

    @property
    def ran(self) -> bool:
        """Whether its tool was called, or may have been."""
        return self.cause in STARTED if self.cause else self.started

    @property
    def result(self) -> str | None:
        """The result as rules read it."""
        return old_results.result_of(self.message) if self.message else None

    @property
    def objections(self) -> tuple[Objection, ...]:
        """Why it was refused. An older recording has only the rule's name."""
        if self.end is None or self.cause != "refused":
            return ()
        return self.end.objections or old_results.objections_in(self.end.details)

    @property
    def rule(self) -> str | None:
        """The rules that refused it, or else those that asked for approval, in one text."""
        return "; ".join([each.rule for each in self.objections] or self.asked_by or ()) or None

    def is_overruled(self, objection: Objection) -> bool:
        if self.asked_by is None:
            return objection.asks and self.decision is not None and self.decision.approved
        return any(each.overrules(objection) for each in self.approvals)

    @property
    def edited(self) -> bool:
        return self.edit is not None

    @property
    def waits_for(self) -> str:
        """What a waiting call waits for, as a phrase."""
        if not self.waiting:
            return "its sub-agent"
        if self.needs == "result":
            return "a result"
        return "approval" + (f" by {' and '.join(self.roles)}" if self.roles else "")

    @property
    def verdict(self) -> str | None:
        """The people's decision in a phrase."""
        if (decision := self.decision) is None:
            return None
        people = [_person(each) for each in self.approvals if decision.approved] or [decision.by]
        said = "approved" if decision.approved else "denied"
        said += f" by {by}" if (by := " and ".join(filter(None, people))) else ""
        said += ", with edited arguments" if self.edited else ""
        return f"{said}: {decision.reason}" if decision.reason else said

    @property
    def effect(self) -> str | None:
        """The outcome in a phrase, if the status does not tell it."""
        if self.cause is None or not (self.resolved or self.status != "done"):
            return None
        lead = "it was later found that it" if self.resolved else "it"
        if self.outcome == "no_effect":
            is_plain = not self.ran or (self.status == "failed" and not self.resolved)
            return None if is_plain else f"{lead} had no effect"
        return f"{lead} {'may have taken' if self.outcome == 'unknown' else 'took'} effect"


def _person(approval: Approval) -> str | None:
    if approval.by and approval.role:
        return f"{approval.by} as {approval.role}"
    return approval.by or approval.role


class Step(Struct, frozen=True, eq=False):
    row: int  # The place of its record among those of the session, from 0.
    line: int
    time: float | None  # The latest time that the recording had given by then.


class Prompt(Step, frozen=True):
    text: str


class Start(Step, frozen=True):
    """A call's turn came. It may have been refused there and then."""

    call: Call


class End(Step, frozen=True):
    """A call ended, or the host found out what had become of it."""

    call: Call
    outcome: Outcome  # As it was known then.


class Done(Step, frozen=True):
    """A run ended because the model had finished."""
