"""Diagrams of an agent, the lifecycle, a tool call and a trace's runs, and the HTML viewer."""

from rho_fsm.draw._agent import agent
from rho_fsm.draw._aggregate import aggregate
from rho_fsm.draw._call_life import calls
from rho_fsm.draw._graphviz import render
from rho_fsm.draw._lifecycle import lifecycle
from rho_fsm.draw._page import page
from rho_fsm.draw._sequence import sequence

__all__ = ["agent", "aggregate", "calls", "lifecycle", "page", "render", "sequence"]
