"""What a run goes back to: one client's request, then perhaps agents that woke each other."""

import itertools
from collections.abc import Iterator

from attrs import evolve, field, frozen

from rho_fsm.errors import RefusedError
from rho_fsm.peer import _limits
from rho_fsm.peer._connection import Connection


@frozen
class Chain:
    client: Connection
    depth: int = 0
    # Shared by every branch, since depth alone would let wakes multiply.
    wakes: Iterator[int] = field(factory=lambda: itertools.count(1))

    def extended(self) -> "Chain":
        """The chain of an agent that this one wakes."""
        if self.depth >= _limits.WAKE_DEPTH or next(self.wakes) > _limits.WAKES:
            raise RefusedError(
                "agents have woken each other too often since the user last spoke. "
                "Use the mode notify, and finish your answer."
            )
        return evolve(self, depth=self.depth + 1)

    def joined_by(self, other: "Chain") -> "Chain":
        """The chain of a run that a wake extends. Only a client's wake starts the count afresh."""
        return self if 0 < other.depth <= self.depth else evolve(other, client=self.client)
