"""The asyncio driver, and `Agent` on top of it."""

from rho_fsm.runtime._agent import Agent
from rho_fsm.runtime._instrument import Instrument, SessionView
from rho_fsm.runtime._journal import replay
from rho_fsm.runtime.driving.job import EventStream
from rho_fsm.runtime.driving.result import Result, RunError

__all__ = ["Agent", "EventStream", "Instrument", "Result", "RunError", "SessionView", "replay"]
