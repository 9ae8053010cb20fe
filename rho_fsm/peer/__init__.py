"""The peer protocol: a hub of sessions that any program can drive, and a client for it."""

from rho_fsm.peer import wire
from rho_fsm.peer._client import Client, PeerError
from rho_fsm.peer._hub import Hub
from rho_fsm.peer._limits import MAX_WORKERS
from rho_fsm.peer._roster import provider_at
from rho_fsm.peer._stdio import Stdio

__all__ = ["MAX_WORKERS", "Client", "Hub", "PeerError", "Stdio", "provider_at", "wire"]
