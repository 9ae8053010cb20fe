"""Tools for testing programs that use rho-fsm. The strategies need the `testing` extra."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from rho_fsm.errors import MissingExtraError
from rho_fsm.testing._checks import assert_valid, monitored
from rho_fsm.testing._clock import now
from rho_fsm.testing._driver_contract import DriverContract
from rho_fsm.testing._reach import Reach, UnreachedWarning
from rho_fsm.testing._scripted import Line, ScriptedProvider, call
from rho_fsm.testing._store_contract import StoreContract
from rho_fsm.testing._streams import sample_streams
from rho_fsm.testing._virtual_time import run_on_virtual_time
from rho_fsm.testing._window import Bubble, Card, ChatWindow

__all__ = [
    "Bubble",
    "Card",
    "ChatWindow",
    "DriverContract",
    "Line",
    "Ordeal",
    "Reach",
    "ScriptedProvider",
    "StoreContract",
    "UnreachedWarning",
    "assert_valid",
    "call",
    "event_streams",
    "monitored",
    "now",
    "ordeals",
    "run_on_virtual_time",
    "sample_streams",
]

if TYPE_CHECKING:
    from rho_fsm.testing._ordeal import Ordeal
    from rho_fsm.testing._strategies import event_streams, ordeals
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'rho_fsm.testing' has no attribute {name!r}")
        if importlib.util.find_spec("hypothesis") is None:
            raise MissingExtraError("testing")
        home = "_ordeal" if name == "Ordeal" else "_strategies"
        return getattr(importlib.import_module(f"rho_fsm.testing.{home}"), name)
