"""Rules: small state machines over an agent's tool calls, stated once.

Pass them to `Agent(rules=...)` to enforce them, to `verify(agent, claims=...)` to prove them, and
to `audit` to find where a recorded conversation broke them.
"""

from rho_fsm.core import Rule
from rho_fsm.recordings.audit import audit
from rho_fsm.recordings.breach import Breach
from rho_fsm.rules._forms import at_most, must, never, requires
from rho_fsm.rules._machine import machine

__all__ = ["Breach", "Rule", "at_most", "audit", "machine", "must", "never", "requires"]
