"""Pictures: the lifecycle, one run as a sequence diagram, and a trace as a page."""

from rho_fsm.draw._graphviz import render
from rho_fsm.draw._lifecycle import lifecycle
from rho_fsm.draw._page import page
from rho_fsm.draw._sequence import sequence

__all__ = ["lifecycle", "page", "render", "sequence"]
