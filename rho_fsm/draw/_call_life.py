"""The life of a tool call, drawn from the table that the core follows."""

from rho_fsm.core import CALL_LIFE
from rho_fsm.draw._graph import machine, write
from rho_fsm.draw._graphviz import Language


def calls(format: Language = "mermaid") -> str:
    """A tool call's states, and what moves it between them, as Mermaid or DOT text."""
    moves = [(each.source, each.trigger.replace("_", " "), each.target) for each in CALL_LIFE]
    return write("calls", [machine("The life of a tool call", moves, "new", ["done"])], format)
