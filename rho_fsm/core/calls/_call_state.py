"""The state of the tool calls of one reply."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, get_args

from msgspec import Struct

from rho_fsm.base.key_marks import NOT_IN_KEY, PRESENCE_IN_KEY
from rho_fsm.core._records import CallOutcome, Decision, PendingCall
from rho_fsm.core.calls._call_life import CallStatus
from rho_fsm.core.log._open_calls import Answer
from rho_fsm.messages import ToolCall


class Call(Struct, frozen=True):
    """One call of the turn's reply. `CALL_LIFE` says how its status may change."""

    call: ToolCall  # With a person's edited arguments, if there are any.
    status: CallStatus = "new"
    # The id of the `CheckCall` or `RunTool` effect that the call is waiting for.
    effect: Annotated[int | None, PRESENCE_IN_KEY] = None
    started_at: Annotated[int, NOT_IN_KEY] = 0
    started_before: bool = False  # It was interrupted or suspended after it had started.
    answer: Answer | None = None
    recorded: bool = False  # The answer is in the log.
    needs_approval: bool = False
    decision: Decision | None = None
    requests: tuple[PendingCall, ...] = ()  # Its own request, or those of its nested agent.
    given: tuple[Decision, ...] = ()  # The answers that let a suspended call continue.
    start_told: bool = False
    outcome: CallOutcome | None = None
    received: dict[str, Any] | None = None  # The arguments as the tool gets them.
    machines: tuple[tuple[int, int, str], ...] = ()  # See `machines_of`.

    @property
    def as_received(self) -> ToolCall:
        arguments = self.call.arguments if self.received is None else self.received
        return ToolCall(self.call.id, self.call.name, arguments)

    @property
    def unanswered(self) -> list[PendingCall]:
        """The requests that wait for an answer now."""
        if self.status == "asking" and not self.requests:  # In a state stored at revision 1.
            return [PendingCall(self.call.id, self.call.name, self.call.arguments)]
        if self.status in ("checking", "checked"):  # A recovery turn has yet to ask again.
            return []
        answered = {decision.call_id for decision in self.given}
        return [request for request in self.requests if request.id not in answered]


class Calls(tuple[Call, ...]):
    """A turn's calls, with lookup tables so that a step need not scan a large batch."""

    # The defaults are the lookup tables of an empty batch.
    _statuses = b""  # For each call, the index of its status in `CallStatus`.
    # Maps an effect's id to the index of the call that awaits it.
    by_effect: Mapping[int, int] = {}
    begun = frozenset[int]()  # The indexes of the calls that have started and not ended.
    unrecorded = frozenset[int]()  # The indexes of the calls whose answers are not yet stored.

    def __new__(cls, calls: Iterable[Call] = ()) -> "Calls":
        made = super().__new__(cls, calls)
        made._index(made, bytearray(len(made)), {}, dict(enumerate(made)))
        return made

    def replaced(self, changes: Mapping[int, Call]) -> "Calls":
        if not changes:
            return self
        calls, by_effect = list(self), {**self.by_effect}
        for place, call in changes.items():
            by_effect.pop(calls[place].effect or 0, None)
            calls[place] = call
        made = tuple.__new__(Calls, calls)
        made._index(self, bytearray(self._statuses), by_effect, changes)
        return made

    def number(self, status: CallStatus) -> int:
        return self._statuses.count(_CODES[status])

    def last(self, status: CallStatus) -> int:
        """The index of the last call with this status, or -1."""
        return self._statuses.rfind(_CODES[status])

    def unfinished(self) -> Iterator[int]:
        return map(re.Match.start, _UNFINISHED.finditer(self._statuses))

    def _index(
        self,
        old: "Calls",
        statuses: bytearray,
        by_effect: dict[int, int],
        changes: Mapping[int, Call],
    ) -> None:
        begun, unrecorded = [], []
        for place, call in changes.items():
            statuses[place] = _CODES[call.status]
            if call.effect is not None:
                by_effect[call.effect] = place
            if call.status == "running" or (call.started_before and call.status != "done"):
                begun.append(place)
            if call.answer and not call.recorded:
                unrecorded.append(place)
        self._statuses, self.by_effect = bytes(statuses), by_effect
        if begun or old.begun:
            self.begun = old.begun.difference(changes).union(begun)
        if unrecorded or old.unrecorded:
            self.unrecorded = old.unrecorded.difference(changes).union(unrecorded)


_CODES = {status: code for code, status in enumerate(get_args(CallStatus))}
_UNFINISHED = re.compile(b"[^%c]" % _CODES["done"])
