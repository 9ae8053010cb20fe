"""Where sessions are kept. PostgreSQL's store is in `rho_fsm.sessions.postgres`."""

from rho_fsm.sessions._file import FileStore
from rho_fsm.sessions._fork import fork
from rho_fsm.sessions._import import from_messages
from rho_fsm.sessions._memory import MemoryStore
from rho_fsm.sessions._store import SessionStore

__all__ = ["FileStore", "MemoryStore", "SessionStore", "fork", "from_messages"]
