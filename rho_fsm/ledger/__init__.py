"""The record of calls that sessions share: for rules that hold across them, and for the inbox."""

from rho_fsm.ledger._database import LedgerError
from rho_fsm.ledger._inbox import ListedCall
from rho_fsm.ledger._ledger import Ledger
from rho_fsm.ledger._upkeep import RecordedCall

__all__ = ["Ledger", "LedgerError", "ListedCall", "RecordedCall"]
