import asyncio
import sys

import pytest

from rho_fsm.messages import Text, ToolCall
from rho_fsm.model import Reply
from rho_fsm.tools import ToolContext
from rho_fsm.tools._function import to_tool

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX system")


async def acall(fn, context=None, /, **arguments):
    made = to_tool(fn)
    assert made.validate(arguments) is None
    return await made.invoke(arguments, context or ToolContext(deps=None))


def call(fn, context=None, /, **arguments):
    return asyncio.run(acall(fn, context, **arguments))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class CallsOnce:
    """A provider that asks for these calls, then answers with their results."""

    def __init__(self, **calls):
        self.calls = [ToolCall(name, name, arguments) for name, arguments in calls.items()]

    async def stream(self, request):
        results = [message.text for message in request.messages if message.role == "toolResult"]
        yield Reply([Text("|".join(results))] if results else self.calls)
