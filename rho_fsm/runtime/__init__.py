"""The asyncio driver, and `Agent` on top of it."""

from rho_fsm.runtime._agent import Agent
from rho_fsm.runtime._result import Result, RunError
from rho_fsm.runtime._runs import EventStream

__all__ = ["Agent", "EventStream", "Result", "RunError"]
