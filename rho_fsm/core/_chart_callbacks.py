"""The core's functions of a draft, in the form that python-statemachine calls."""

from collections.abc import Callable
from typing import TypeVar

from rho_fsm.core._draft import Draft

T = TypeVar("T")


def on_draft(function: Callable[[Draft], T]) -> Callable[[Draft], T]:
    """Wrap a guard or an action for the chart, which passes the draft as `model`.

    `TableChart` calls the function itself, which is kept as the attribute `on_draft`.
    """

    def callback(model: Draft) -> T:
        return function(model)

    callback.__name__, callback.__doc__ = function.__name__, function.__doc__
    vars(callback)["on_draft"] = function
    return callback
