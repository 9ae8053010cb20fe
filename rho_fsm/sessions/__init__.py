"""Where sessions are kept. PostgreSQL's store is in `rho_fsm.sessions.postgres`."""

from typing import TYPE_CHECKING

from rho_fsm.base.lazy import lazy_names
from rho_fsm.sessions._memory import MemoryStore
from rho_fsm.sessions._store import SessionStore

if TYPE_CHECKING:
    from rho_fsm.sessions._file import FileStore
    from rho_fsm.sessions._fork import fork
    from rho_fsm.sessions._import import from_messages
else:
    __getattr__ = lazy_names(
        __name__, _file=("FileStore",), _fork=("fork",), _import=("from_messages",)
    )

__all__ = ["FileStore", "MemoryStore", "SessionStore", "fork", "from_messages"]
