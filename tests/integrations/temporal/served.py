"""The agent that worker processes serve. The prompt says what it does; files show who did it."""

import asyncio
import os
from pathlib import Path

from temporalio import activity

from rho_fsm import Agent, Policy, tool
from rho_fsm.messages import ToolResultMessage
from rho_fsm.testing import ScriptedProvider, call


def first_to(deed):
    """Note that this process does `deed`, and say whether none did before."""
    path = Path(os.environ["RHO_TEST_FOLDER"], deed)
    first = not path.exists()
    with path.open("a") as file:
        file.write(f"{os.getpid()}\n")
    return first


async def charge() -> str:
    """Hangs, the first time."""
    if first_to("charge"):
        await asyncio.sleep(600)
    return "charged"


@tool(idempotent=True)
async def look() -> str:
    """Hangs, the first time."""
    if first_to("look"):
        await asyncio.sleep(600)
    return "looked"


@tool(needs_approval=True)
def deploy() -> str:
    """Needs approval."""
    first_to("deploy")
    return "deployed"


def whoami() -> str:
    """The session's workflow."""
    first_to("whoami")
    return activity.info().workflow_id


def answer(request):
    first_to("model")
    last = request.messages[-1]
    if isinstance(last, ToolResultMessage):
        return f"It said: {last.text}"
    if last.text == "talk":
        return ["A first try ", 600.0] if first_to("talk") else "A second try."
    return [call(name) for name in last.text.split()]


def make():
    return Agent(
        "scripted",
        provider=ScriptedProvider(default=answer),
        tools=[charge, look, deploy, whoami],
        policy=Policy(retry_base=0.01),
    )
