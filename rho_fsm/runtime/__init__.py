"""The asyncio driver, and `Agent` on top of it."""

from rho_fsm._driving.result import Result, RunError
from rho_fsm.runtime._agent import Agent
from rho_fsm.runtime._journal import replay
from rho_fsm.runtime._runs import EventStream

__all__ = ["Agent", "EventStream", "Result", "RunError", "replay"]
