import asyncio

from rho_fsm.tools import ToolContext
from rho_fsm.tools._function import as_tool


async def acall(fn, context=None, /, **arguments):
    made = as_tool(fn)
    assert made.validate(arguments) is None
    return await made.invoke(arguments, context or ToolContext(deps=None))


def call(fn, context=None, /, **arguments):
    return asyncio.run(acall(fn, context, **arguments))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
