"""Counts the wakes that follow from one request, so that agents cannot wake each other for ever."""

import itertools
from collections.abc import Iterator

from attrs import evolve, field, frozen

from rho_fsm.errors import RefusedError
from rho_fsm.peer import _limits
from rho_fsm.peer._connection import Connection


@frozen
class Chain:
    """The origin of a run: one client's request, and the wakes between agents that followed it."""

    client: Connection
    depth: int = 0
    # All branches share this counter. A limit on depth alone would let wakes multiply.
    wakes: Iterator[int] = field(factory=lambda: itertools.count(1))

    def extended(self) -> "Chain":
        """Return the chain for an agent that this one wakes. Raises if a limit is reached."""
        if self.depth >= _limits.WAKE_DEPTH or next(self.wakes) > _limits.WAKES:
            raise RefusedError(
                "agents have woken each other too often since the user last spoke. "
                "Use the mode notify, and finish your answer."
            )
        return evolve(self, depth=self.depth + 1)

    def joined_by(self, other: "Chain") -> "Chain":
        """Return a running agent's chain after a wake. Only a client's wake resets the count."""
        return self if 0 < other.depth <= self.depth else evolve(other, client=self.client)
