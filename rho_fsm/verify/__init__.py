"""Checks the invariants, by monitoring one run or by exploring every possible run."""

from typing import TYPE_CHECKING

from rho_fsm.base.lazy import lazy_names
from rho_fsm.verify._report import Counterexample, Report
from rho_fsm.verify._verify import verify
from rho_fsm.verify.explorer._expansion import Invariant
from rho_fsm.verify.explorer._scenario import ExploredTool, Scenario
from rho_fsm.verify.explorer._world import Crash
from rho_fsm.verify.monitor._event_monitor import EventMonitor
from rho_fsm.verify.monitor._monitor import Monitor, check_context
from rho_fsm.verify.monitor._violation import EVENT_INVARIANTS, INVARIANTS, Violation, expect

if TYPE_CHECKING:
    from rho_fsm.recordings.check._check import (
        Checker,
        TraceLine,
        TraceReport,
        TraceViolation,
        check_trace,
    )
else:
    __getattr__ = lazy_names(
        "rho_fsm.recordings.check",
        _check=("Checker", "TraceLine", "TraceReport", "TraceViolation", "check_trace"),
    )

__all__ = [
    "EVENT_INVARIANTS",
    "INVARIANTS",
    "Checker",
    "Counterexample",
    "Crash",
    "EventMonitor",
    "ExploredTool",
    "Invariant",
    "Monitor",
    "Report",
    "Scenario",
    "TraceLine",
    "TraceReport",
    "TraceViolation",
    "Violation",
    "check_context",
    "check_trace",
    "expect",
    "verify",
]
