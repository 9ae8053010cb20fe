"""Checks `approval-first`, from the requests that were shown and the answers that people gave."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from rho_fsm import events
from rho_fsm.answers import Decision
from rho_fsm.base.replace import replace
from rho_fsm.base.times import to_milliseconds
from rho_fsm.core import ToolInfo
from rho_fsm.formats import records
from rho_fsm.outcomes import Approval
from rho_fsm.rules.rule import Rule
from rho_fsm.verify.monitor._history import Arguments
from rho_fsm.verify.monitor._violation import expect


class Check(Struct, frozen=True):
    """What a call's validation and its hook said."""

    tool: ToolInfo
    written: Arguments
    received: Arguments
    needs_approval: bool


class Consent(Struct, frozen=True):
    """The last request about one call, and the approvals that still stand."""

    asked: bool = False  # It runs only if approved, whatever its tool says.
    shown: Arguments | None = None  # None if they have been edited since.
    rules: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()
    expires: int | None = None
    edit: Arguments | None = None
    approvals: tuple[Approval, ...] = ()
    answered: bool = False  # One of the approvals came after the last request.

    @property
    def is_given(self) -> bool:
        return self.answered and set(self.roles) <= {each.role for each in self.approvals}

    def requested(
        self, shown: Arguments | None, rules: Sequence[str], roles: Sequence[str], until: int | None
    ) -> "Consent":
        kept = self.approvals if self.shown in (None, shown) else ()
        return Consent(True, shown, tuple(rules), tuple(roles), until, self.edit, kept)

    def told(self, event: events.ToolApprovalRequest, rules: Iterable[Rule], now: int) -> "Consent":
        until = to_milliseconds(event.expires) if event.expires else None
        for rule in rules:
            if rule.expires and rule.name in event.rules and not self.asked:
                in_time = until is not None and until <= now + rule.expires
                expect(in_time, "approval-first", f'the request to have "{rule.name}"\'s deadline')
        return self.requested(event.arguments, event.rules, event.roles, until)

    def decided(self, decision: Decision | records.Decided, now: int) -> "Consent":
        if not decision.approved:
            return replace(self, asked=True, approvals=(), answered=False)
        if self.expires is not None and now >= self.expires:
            return self
        approval, edit = Approval(role=decision.role, rules=self.rules), decision.arguments
        if edit is None:
            return replace(self, approvals=(*self.approvals, approval), answered=True)
        return replace(self, shown=None, edit=edit, approvals=(approval,), answered=True)

    def after(self, record: records.Asked | records.Decided, at: int) -> "Consent":
        """For a log that the monitor did not see being written."""
        if isinstance(record, records.Decided):
            return self.decided(record, at)
        rules = record.rules if record.rule is None else (record.rule,)
        return self.requested(record.arguments, rules, record.roles, record.expires)

    def expect_real(self, claimed: Iterable[Approval]) -> None:
        """A tool, a ledger and a parent are told who approved, and rely on it."""
        given = [(each.role, each.rules) for each in self.approvals]
        real = all((each.role, each.rules) in given for each in claimed)
        expect(real, "approval-first", "only approvals that still stand to be passed on")


def overrules(approvals: Iterable[Approval], rule: str, role: str | None) -> bool:
    return any(rule in each.rules and role in (None, each.role) for each in approvals)


def expect_approved(call_id: str, consent: Consent, check: Check | None) -> None:
    needed = consent.asked or (check is not None and check.needs_approval)
    allowed = consent.is_given or not needed
    expect(allowed, "approval-first", f"call {call_id!r} to be approved before it runs")
    as_edited = check is None or consent.edit in (None, check.written)
    expect(as_edited, "approval-first", f"call {call_id!r} to run with the edited arguments")


def expect_as_checked(
    call_id: str, consent: Consent, check: Check | None, received: Arguments
) -> None:
    fresh = check is not None and check.received == received
    expect(fresh, "approval-first", f"call {call_id!r} to be checked as it runs, after any wait")
    as_shown = consent.shown in (None, received)
    expect(as_shown, "approval-first", f"call {call_id!r} to run with the arguments shown")
