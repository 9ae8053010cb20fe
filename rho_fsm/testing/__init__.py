"""For the tests of programs that use rho-fsm."""

from rho_fsm.testing._checks import assert_valid, monitored
from rho_fsm.testing._scripted import ScriptedProvider, call
from rho_fsm.testing._store_contract import StoreContract

__all__ = ["ScriptedProvider", "StoreContract", "assert_valid", "call", "monitored"]
