"""The one seam through which tracing, journals and monitors see more than events."""

import contextlib
from collections.abc import Sequence
from typing import Protocol

from rho_fsm.core import State, Step, effects, inputs
from rho_fsm.entries import Entry
from rho_fsm.model import Request


class SessionView(Protocol):
    """What an instrument may read of the agent that it is attached to."""

    @property
    def session_id(self) -> str: ...

    @property
    def log(self) -> Sequence[Entry]: ...

    def request_for(self, effect: effects.CallModel) -> Request:
        """The request for a model call, before `transform_context` has seen it."""


class Instrument:
    """Override the methods that you need, and pass the object to `Agent.instrument`.

    An instrument is given the agent's own values, and not copies as a subscriber is, so it must
    change nothing. An exception from `stepped` or `starting` is logged, and the run goes on.
    """

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        """A step has been stored, and its events are about to be told. `now` is in Unix seconds."""

    def starting(self, effect: effects.Effect) -> None:
        """The effect is about to start."""

    def around(
        self, session: SessionView, effect: effects.Effect
    ) -> contextlib.AbstractContextManager[object]:
        """A block that is entered inside the effect's task, such as a tracing span."""
        return contextlib.nullcontext()

    def for_child(self) -> "Instrument | None":
        """The instrument for the copy of the agent that answers a task or a side question."""
        return None
