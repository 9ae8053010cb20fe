"""Checks what passes between an agent and its ledger or parent, and between it and its children."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated

from msgspec import Struct

from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.core import effects, inputs
from rho_fsm.outcomes import Approval, Objection, Outcome
from rho_fsm.verify.monitor._approval_monitor import overrules
from rho_fsm.verify.monitor._history import Arguments, Past
from rho_fsm.verify.monitor._violation import expect


class Visit(Struct, frozen=True):
    """A sub-agent's question that has no answer yet."""

    id: str
    arguments: Arguments
    approvals: tuple[Approval, ...]
    hold: bool
    # The host effect and the ticket. They only pair the question with its answer.
    address: Annotated[tuple[int, int], NOT_IN_KEY]

    @classmethod
    def of(cls, host: effects.RunTool, question: inputs.ChildAsks) -> "Visit":
        call, request = question.call, question.request
        address = host.id, request.ticket
        return cls(
            f"{host.call.id}/{call.id}", call.arguments, request.approvals, request.hold, address
        )

    def expect_recorded(self, answer: effects.AnswerChild, started: Collection[str]) -> None:
        goes = self.hold and lets_go(answer, self.approvals)
        expected = f"the sub-agent's call {self.id!r} to be judged and stored before it may run"
        expect(self.id in started or not goes, "rules-hold", expected)


def lets_go(answer: inputs.Reserved | effects.AnswerChild, approvals: Iterable[Approval]) -> bool:
    is_verdict = answer.unavailable is None and not answer.again
    return is_verdict and _all_overruled(answer.objections, approvals)


def may_hold_a_place(request: effects.Reserve, answer: inputs.Reserved) -> bool:
    """Without a verdict, the place may have been taken all the same."""
    held = request.request.hold and not answer.again
    return held and _all_overruled(answer.objections, request.request.approvals)


def expect_reserved(
    call: Past,
    approvals: Iterable[Approval],
    request: effects.Effect | None,
    answer: inputs.Input,
) -> None:
    """`answer` is the input of the step in which the call starts, and `request` what it answers."""
    granted = (
        isinstance(request, effects.Reserve)
        and isinstance(answer, inputs.Reserved)
        and (request.call.id, request.call.arguments) == (call.id, call.arguments)
        and request.request.hold
        and lets_go(answer, approvals)
    )
    expect(granted, "reserved-first", f"call {call.id!r} to start on a granted reservation")


def expect_settled(
    ended: Iterable[str], settles: Iterable[effects.Settle], stated: Mapping[str, Outcome]
) -> None:
    """`ended` has the calls that had started on a reservation, and ended in this step."""
    told = {each.call.id: each.message.outcome for each in settles}
    for call_id in ended:
        expect(call_id in told, "reserved-first", f"call {call_id!r} to be settled as it ends")
    for call_id, outcome in told.items():
        true = stated.get(call_id, "no_effect")
        expected = f"call {call_id!r} to be settled as {true}, not {outcome}"
        expect(outcome == true, "reserved-first", expected)


def _all_overruled(objections: Iterable[Objection], approvals: Iterable[Approval]) -> bool:
    return all(each.asks and overrules(approvals, each.rule, each.role) for each in objections)
