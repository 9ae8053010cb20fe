"""The asyncio driver, and `Agent` on top of it."""

from rho_fsm._driving.job import EventStream
from rho_fsm._driving.result import Result, RunError
from rho_fsm.runtime._agent import Agent
from rho_fsm.runtime._instrument import Instrument, SessionView
from rho_fsm.runtime._journal import replay

__all__ = ["Agent", "EventStream", "Instrument", "Result", "RunError", "SessionView", "replay"]
