"""The `message` tool, with which one served agent writes to another."""

import asyncio
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from rho_fsm.base.text import clip
from rho_fsm.errors import RhoError, SessionError
from rho_fsm.messages import ToolOutput
from rho_fsm.peer._requests import Mode
from rho_fsm.peer._session import InputRefusedError, Session
from rho_fsm.tools import Tool, to_tool, tool

NAME = "message"


def message_tool(address: str, sessions: Mapping[str, Session]) -> Tool:
    async def message(
        to: Annotated[str, "An address: root, or agent:NAME for a worker."],
        content: Annotated[str, Meta(min_length=1)],
        mode: Annotated[
            Mode,
            "wake: it acts on this once it is free. interrupt: if it is working, it reads this "
            "before its next step. notify: it reads this whenever it next works.",
        ] = "wake",
    ) -> ToolOutput:
        target = sessions.get(to) or sessions.get(f"agent:{to}")
        if target is None or target.address == address:
            peers = clip(", ".join(each for each in sessions if each != address), 4000)
            return ToolOutput(f"No peer is {to!r}. Your peers: {peers or 'none'}.", is_error=True)
        chain = sessions[address].schedule.chain
        assert chain is not None
        try:
            chain = chain.extended() if mode == "wake" else chain
            receipt = target.deliver(mode, address, content, chain)
            # Stopping this call does not withdraw the message, so its receipt must stay open.
            if failure := await asyncio.shield(receipt.outcome):
                raise failure
        except InputRefusedError:
            return ToolOutput("Not delivered: the message was refused.", is_error=True)
        except SessionError:  # Its text may name a path or a server.
            return ToolOutput("Not delivered: the message could not be stored.", is_error=True)
        except RhoError as error:
            return ToolOutput(f"Not delivered: {error}", is_error=True)
        return ToolOutput(f"Delivered to {target.address}.")

    description = (
        f"Send a message to another agent. Your own address is {address}. It does not wait: "
        "an answer, if there is one, comes later as a message."
    )
    return to_tool(tool(message, name=NAME, description=description))
