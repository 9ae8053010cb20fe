"""What the tasks that carry out effects need of their driver."""

from collections.abc import Awaitable
from typing import Protocol

from rho_fsm.core import Conversation, State, inputs
from rho_fsm.runtime._instrument import Instrument, SessionView
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.job import Job


class Host(SessionView, Protocol):
    adapters: Adapters
    conversation: Conversation
    instruments: tuple[Instrument, ...]
    job: Job | None
    uplink: object

    @property
    def state(self) -> State: ...

    @property
    def has_listeners(self) -> bool: ...

    @property
    def backlogged(self) -> bool: ...

    def reader_behind(self) -> Awaitable[None] | None: ...

    def post(self, input: inputs.Input) -> None: ...

    def loop_is_closing(self) -> None: ...
