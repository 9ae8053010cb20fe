"""Reaching the Temporal server."""

import asyncio
import dataclasses

from temporalio.client import Client
from temporalio.envconfig import ClientConfigProfile
from temporalio.service import RPCError, RPCStatusCode

from rho_fsm.errors import ConfigError, RhoError

_CONNECT_SECONDS = 10
_PERMANENT_ERRORS = {
    RPCStatusCode.INVALID_ARGUMENT,
    RPCStatusCode.NOT_FOUND,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.UNAUTHENTICATED,
    RPCStatusCode.UNIMPLEMENTED,
}


class UnavailableError(RhoError):
    """The Temporal server cannot be reached, or no worker answers."""


async def client_for(temporal: str | Client) -> Client:
    if isinstance(temporal, Client):
        return temporal
    host, _, port = str(temporal).rpartition(":")
    if not host or not port.isdecimal() or "/" in host or "@" in host:
        raise ConfigError("a Temporal server is given as HOST:PORT, such as localhost:7233")
    # Temporal's own settings hold a key, which must go only to the address that they name.
    profile = ClientConfigProfile.load()
    if not profile.address:
        profile = dataclasses.replace(profile, address=temporal, api_key=None, grpc_meta={})
    elif profile.address != temporal:
        profile = ClientConfigProfile(address=temporal)
    settings = profile.to_client_connect_config()
    try:
        return await asyncio.wait_for(Client.connect(**settings), _CONNECT_SECONDS)
    except TimeoutError:
        why = f"it did not answer within {_CONNECT_SECONDS} s"
    except (RuntimeError, ValueError) as error:
        why = "the connection was refused" if "ConnectionRefused" in str(error) else str(error)
    raise UnavailableError(f"cannot reach the Temporal server at {temporal}: {why}")


def may_pass(error: RPCError) -> bool:
    return error.status not in _PERMANENT_ERRORS
