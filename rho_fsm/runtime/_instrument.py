"""The interface through which tracing, journals and monitors observe steps and effects."""

import contextlib
from collections.abc import Sequence
from typing import Protocol

from rho_fsm.core import ModelInfo, State, Step, effects, inputs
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

    def url_for(self, model: ModelInfo) -> str | None:
        """The address of the model's server, if its provider tells."""


class Instrument:
    """Override the methods that you need, and pass the object to `Agent.instrument`.

    A subscriber gets copies, but an instrument gets the agent's own values and must not change
    them. An exception from `stepped` or `starting` is logged, and the run goes on.
    """

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        """Called after a step is stored and before subscribers see it. `now` is Unix seconds."""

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
