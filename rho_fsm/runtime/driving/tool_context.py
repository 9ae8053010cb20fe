"""The `ToolContext` of a call or a hook, and the ways in which a nested agent's call can end."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, overload

from attrs import Factory, define, field

from rho_fsm.answers import Decision, PendingCall
from rho_fsm.core import context_of, message_of
from rho_fsm.entries import Entry
from rho_fsm.messages import Message, Usage
from rho_fsm.runtime.driving.copies import copy_message
from rho_fsm.runtime.driving.gates import Gate
from rho_fsm.runtime.driving.lifting import Sharing
from rho_fsm.runtime.driving.outside_values import valid_usage
from rho_fsm.tools import ToolContext


class MessagesSoFar(Sequence[Message]):
    """Copies of the messages in the model's context, made lazily because few tools read them."""

    def __init__(self, log: Sequence[Entry]) -> None:
        self._log, self._length = log, len(log)  # The log may grow before they are read.

    @cached_property
    def _messages(self) -> list[Message]:
        messages = filter(None, map(message_of, context_of(self._log[: self._length])))
        return [copy_message(m) for m in messages if m.role != "assistant" or not m.failed]

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | Sequence[Message]:
        return self._messages[index]

    def __len__(self) -> int:
        return len(self._messages)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._messages == list(other)

    def __repr__(self) -> str:
        return repr(self._messages)


class Address(NamedTuple):
    session_id: str
    call_id: str


@define(kw_only=True)
class CallContext(ToolContext[Any]):
    """What a running tool is given. The fields beyond `ToolContext`'s are for sub-agents."""

    # The ids within the agent that makes the call. The public ones are the top session's.
    local: Address = field(
        default=Factory(lambda self: Address(self.session_id, self.call_id), takes_self=True),
        repr=False,
    )
    log: Sequence[Entry] = field(default=(), repr=False)
    tokens_left: int | None = field(default=None, repr=False)
    given: tuple[Decision, ...] = field(default=(), repr=False)
    gate: Gate | None = field(default=None, repr=False)  # The way to this run, for a sub-agent.
    bypass: "Bypass | None" = field(default=None, repr=False)
    sharing: Sharing = field(default=Sharing(), repr=False)
    # By call id, the nested agents that have paused since the caller last read its log: the driver
    # that was made a tool, and its copy that ran.
    paused_children: dict[str, tuple[Any, Any]] = field(factory=dict, repr=False)
    # What the session of the call's nested agent has gained.
    child_entries: Sequence[Entry] = field(default=(), repr=False)
    on_stop: list[Callable[[], None]] = field(factory=list, repr=False)

    def stop(self) -> None:
        """Tell the tool to stop."""
        was_stopping, self.stopping = self.stopping, True
        for callback in () if was_stopping else list(self.on_stop):
            callback()

    def report_spending_to(self, report: Callable[[Usage], None]) -> None:
        """Set `spend` to deduct from this context's limits at once, and then call `report`."""
        held = weakref.ref(self)  # A cycle would keep each ended call until the next collection.

        def spend(given: Usage) -> None:
            usage = valid_usage(given)
            if context := held():
                context._deduct(usage)
            report(usage)

        self.spend = spend

    def _deduct(self, usage: Usage) -> None:
        if self.budget is not None:
            self.budget = max(self.budget - (usage.cost or 0.0), 0.0)
        if self.tokens_left is not None:
            self.tokens_left = max(self.tokens_left - usage.total, 0)

    def limit_to(self, budget: float | None, tokens_left: int | None) -> None:
        """Lower the limits to what the run has left, which reflects other calls' spending too."""
        if budget is not None and self.budget is not None:
            self.budget = min(budget, self.budget)
        if tokens_left is not None and self.tokens_left is not None:
            self.tokens_left = min(tokens_left, self.tokens_left)


class Bypass(NamedTuple):
    """For a call that a nested agent makes: the way by which its updates can go past that agent."""

    uplink: Any
    tool_name: str
    replaces: object  # The context's own `update`. One that a wrapper has put there is not skipped.


class ChildPausedError(Exception):
    """A nested agent waits for answers."""

    def __init__(self, pending: Sequence[PendingCall]) -> None:
        super().__init__("the nested agent has paused")
        self.pending = pending
