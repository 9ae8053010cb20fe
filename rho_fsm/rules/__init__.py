"""Rules about an agent's tool calls, stated once.

Pass them to `Agent(rules=...)` to enforce them, to `verify(agent, claims=...)` to prove them, and
to `audit` to find where a recorded conversation broke them.
"""

from typing import TYPE_CHECKING

from rho_fsm.base.lazy import lazy_names
from rho_fsm.rules.rule import Rule

if TYPE_CHECKING:
    from rho_fsm.recordings.audit import audit
    from rho_fsm.recordings.breach import Breach
    from rho_fsm.rules._facts import DEPS, NOW, SAID, history, label, latest
    from rho_fsm.rules._forms import at_most, must, never, only_if, requires
    from rho_fsm.rules._machine import machine
    from rho_fsm.rules._options import ask
else:
    __getattr__ = lazy_names(
        "rho_fsm",
        **{
            "recordings.audit": ("audit",),
            "recordings.breach": ("Breach",),
            "rules._facts": ("DEPS", "NOW", "SAID", "history", "label", "latest"),
            "rules._forms": ("at_most", "must", "never", "only_if", "requires"),
            "rules._machine": ("machine",),
            "rules._options": ("ask",),
        },
    )

__all__ = [
    "DEPS",
    "NOW",
    "SAID",
    "Breach",
    "Rule",
    "ask",
    "at_most",
    "audit",
    "history",
    "label",
    "latest",
    "machine",
    "must",
    "never",
    "only_if",
    "requires",
]
