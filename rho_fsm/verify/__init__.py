"""The invariants, as a monitor for any run and as an exploration of every run."""

from rho_fsm.verify._check import TraceLine, TraceReport, TraceViolation, check_trace
from rho_fsm.verify._event_monitor import EventMonitor
from rho_fsm.verify._explore import Counterexample, Invariant, Report, verify
from rho_fsm.verify._scenario import Scenario
from rho_fsm.verify._violation import EVENT_INVARIANTS, INVARIANTS, Violation
from rho_fsm.verify._world import Crash

__all__ = [
    "EVENT_INVARIANTS",
    "INVARIANTS",
    "Counterexample",
    "Crash",
    "EventMonitor",
    "Invariant",
    "Report",
    "Scenario",
    "TraceLine",
    "TraceReport",
    "TraceViolation",
    "Violation",
    "check_trace",
    "verify",
]
