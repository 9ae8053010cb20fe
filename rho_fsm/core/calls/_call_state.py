"""The state of the tool calls of one reply."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, get_args

from msgspec import Struct

from rho_fsm.answers import Decision, PendingCall
from rho_fsm.base.key_marks import NOT_IN_KEY, PRESENCE_IN_KEY
from rho_fsm.base.replace import replace
from rho_fsm.core.calls._call_life import CallStatus, Trigger, next_status
from rho_fsm.core.log._call_fold import attempt_of
from rho_fsm.core.log._open_calls import Answer
from rho_fsm.messages import ToolCall
from rho_fsm.outcomes import Approval, Cause, Objection, Outcome
from rho_fsm.rules.amounts import Number
from rho_fsm.rules.engine import Attempt
from rho_fsm.rules.judge import Question
from rho_fsm.rules.keyed import Touch


class Ruling(Struct, frozen=True):
    """All that the rules say of a call."""

    objections: tuple[Objection, ...] = ()
    amounts: dict[str, Number] = {}
    unavailable: str | None = None  # Why the ledger or the parent gave no verdict.


class Guest(Struct, frozen=True):
    """What a sub-agent says about one of its calls when it asks to run it."""

    via: tuple[str, ...] = ()  # The tools that lead to its agent.
    approvals: tuple[Approval, ...] = ()
    hold: bool = True  # It will run the call if it may. Otherwise it only wants the verdict.
    read_only: bool = False
    lasting: bool = False  # The call is external, or runs an agent, so no other guest waits for it.
    perishable: bool = False  # If it has to wait, its own rules must judge it again afterwards.
    has_waited: bool = False
    ticket: Annotated[int, NOT_IN_KEY] = 0  # Names this request in the answer.
    attempt: int = 1  # A driver that starts the sub-agent again, for one effect, counts up.


class CallState(Struct, frozen=True):
    """One call of the turn's reply, or of a sub-agent. `CALL_LIFE` says how it may change."""

    call: ToolCall  # With a person's edited arguments, if there are any.
    status: CallStatus = "new"
    effect: Annotated[int | None, PRESENCE_IN_KEY] = None  # The effect that it waits for.
    started_at: Annotated[int, NOT_IN_KEY] = 0
    started_before: bool = False  # It was interrupted or suspended after it had started.
    answer: Answer | None = None
    recorded: bool = False  # The answer is in the log.
    needs_approval: bool = False
    decision: Decision | None = None
    requests: tuple[PendingCall, ...] = ()  # Its own request, or those of its nested agent.
    given: tuple[Decision, ...] = ()  # The answers that let a suspended call continue.
    start_told: bool = False
    outcome: Outcome | None = None
    cause: Cause | None = None
    received: dict[str, Any] | None = None  # The arguments as the tool gets them, if they differ.
    touches: Annotated[tuple[Touch, ...] | None, NOT_IN_KEY] = None  # Worked out once, for speed.
    questions: tuple[Question, ...] = ()  # Those that were last put to the rules' functions.
    ruling: Ruling | None = None  # While it is reserving: what this agent's own rules said.
    reserved: bool = False  # The ledger or the parent may be holding a place for it.
    guest: Guest | None = None

    @property
    def attempt(self) -> Attempt:
        return attempt_of(self.call, self.received)

    @property
    def arguments(self) -> dict[str, Any]:
        return self.call.arguments if self.received is None else self.received

    @property
    def has_begun(self) -> bool:
        """Whether other calls must reckon with it, wherever it stands in the reply."""
        return self.status in ("running", "reserving") or (self.started_before and not self.answer)

    @property
    def unanswered(self) -> list[PendingCall]:
        """The requests that wait for an answer now."""
        if self.status in ("checking", "checked", "judging", "reserving"):  # It may ask again.
            return []
        answered = {decision.call_id for decision in self.given}
        return [request for request in self.requests if request.id not in answered]

    def moved(self, trigger: Trigger, /, effect: int | None = None, **changes: Any) -> "CallState":
        return replace(self, status=next_status(self.status, trigger), effect=effect, **changes)


class Calls(tuple[CallState, ...]):
    """A turn's calls, with lookup tables so that a step need not scan a large batch."""

    # The defaults are the lookup tables of an empty batch.
    statuses: dict[CallStatus, int] = dict.fromkeys(get_args(CallStatus), 0)
    by_effect: Mapping[
        int, int
    ] = {}  # From an effect's id to the index of the call that awaits it.
    begun = frozenset[int]()
    unrecorded = frozenset[int]()  # The indexes of the calls whose answers are not yet stored.
    first_unfinished = 0

    def __new__(cls, calls: Iterable[CallState] = ()) -> "Calls":
        made = super().__new__(cls, calls)
        made._index(made, cls.statuses.copy(), {}, dict(enumerate(made)))
        return made

    def replaced(self, changes: Mapping[int, CallState]) -> "Calls":
        if not changes:
            return self
        calls, statuses, by_effect = list(self), self.statuses.copy(), {**self.by_effect}
        for place, call in changes.items():
            statuses[calls[place].status] -= 1
            by_effect.pop(calls[place].effect or 0, None)
            calls[place] = call
        made = tuple.__new__(Calls, calls)
        made._index(self, statuses, by_effect, changes)
        return made

    @property
    def all_done(self) -> bool:
        return self.first_unfinished == len(self)

    def _index(
        self,
        old: "Calls",
        statuses: dict[CallStatus, int],
        by_effect: dict[int, int],
        changes: Mapping[int, CallState],
    ) -> None:
        begun, unrecorded = [], []
        for place, call in changes.items():
            statuses[call.status] += 1
            if call.effect is not None:
                by_effect[call.effect] = place
            if call.has_begun:
                begun.append(place)
            if call.answer and not call.recorded:
                unrecorded.append(place)
        self.statuses, self.by_effect = statuses, by_effect
        if begun or old.begun:
            self.begun = old.begun.difference(changes).union(begun)
        if unrecorded or old.unrecorded:
            self.unrecorded = old.unrecorded.difference(changes).union(unrecorded)
        first = old.first_unfinished
        while first < len(self) and self[first].status == "done":
            first += 1
        self.first_unfinished = first
