"""What `serve` refuses on Windows. Elsewhere the platform's name is swapped."""

import sys

import pytest

from rho_fsm.errors import ConfigError
from rho_fsm.peer import Client, PeerError
from tests.peer.rig import on_loop, served


@on_loop
async def test_sockets_and_the_names_of_devices_are_refused_with_the_cause(tmp_path):
    async with served(sessions=tmp_path) as client:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "platform", "win32")
            for opening in (client.hub.listen, Client.connect):
                with pytest.raises(ConfigError, match=r"not available on Windows.*stdio"):
                    async with opening(tmp_path / "socket"):
                        pass
            with pytest.raises(PeerError, match="for a device"):
                await client.define("Nul")
