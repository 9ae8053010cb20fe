"""The core's functions of a draft, in the forms that python-statemachine calls.

Each form keeps its function in `on_draft`, which `TableChart` calls directly.
"""

from collections.abc import Callable
from functools import cache

from statemachine import StateChart

from rho_fsm.core._draft import Draft


class Guards:
    """A listener of the chart that has one property for each guard.

    The engine reads a property faster than it calls a function, whose parameters it has to match.
    """

    def setup(self, chart: StateChart[Draft]) -> None:
        self.draft = chart.model


class _Guard(property):
    def __init__(self, function: Callable[[Draft], bool]) -> None:
        def holds(guards: Guards) -> bool:
            return function(guards.draft)

        self.__name__ = holds.__name__ = function.__name__
        self.on_draft = function
        super().__init__(holds)


@cache
def guard(function: Callable[[Draft], bool]) -> property:
    """Add `function` to `Guards` under its own name, and return the property."""
    assert not hasattr(Guards, function.__name__), "two guards have the same name"
    setattr(Guards, function.__name__, added := _Guard(function))
    return added


def action(function: Callable[[Draft], None]) -> Callable[[Draft], None]:
    """Wrap `function` for the chart, which passes the draft to a parameter named `model`."""

    def callback(model: Draft) -> None:
        function(model)

    callback.__name__ = function.__name__
    vars(callback)["on_draft"] = function
    return callback
