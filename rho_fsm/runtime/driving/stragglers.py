"""Tools that go on after their calls have ended, as a thread does after a timeout or a stop.

No call may run beside one that it excludes. They are kept by session and not by agent, since a web
application makes a new agent for each request.
"""

import asyncio
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from rho_fsm.tools import Tool

_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.01


class _Straggler(NamedTuple):
    session_id: str
    tool: Tool
    work: "threading.Thread | asyncio.Task[Any]"

    @property
    def lives(self) -> bool:
        if isinstance(self.work, threading.Thread):
            return self.work.is_alive()
        return not (self.work.done() or self.work.get_loop().is_closed())


_stragglers: list[_Straggler] = []
_mutex = threading.Lock()


def leave(
    session_id: str, tool: Tool, work: "Sequence[threading.Thread | asyncio.Task[Any]]"
) -> None:
    with _mutex:
        new = [_Straggler(session_id, tool, each) for each in work]
        _stragglers[:] = [each for each in (*_stragglers, *new) if each.lives]


async def in_the_way(session_id: str, tool: Tool) -> Tool | None:
    """Wait for the stragglers that `tool` may not run beside. Returns one that is too slow."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + _PATIENCE_SECONDS
    for each in list(_stragglers):
        if each.session_id == session_id and (each.tool.exclusive or tool.exclusive):
            while each.lives:
                if clock() > deadline:
                    return each.tool
                await asyncio.sleep(_POLL_SECONDS)
    return None
