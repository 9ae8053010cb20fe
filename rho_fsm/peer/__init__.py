"""The peer protocol: a hub of sessions that any program can drive, and a client for it."""

from rho_fsm.peer import wire
from rho_fsm.peer._client import Client, PeerError
from rho_fsm.peer._hub import Hub

__all__ = ["Client", "Hub", "PeerError", "wire"]
