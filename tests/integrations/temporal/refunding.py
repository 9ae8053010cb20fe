"""An agent that asks for the same refund again and again. It hangs once, where its prompt says."""

import asyncio

from rho_fsm import Agent, Policy, rules, tool
from rho_fsm.messages import ToolResultMessage
from rho_fsm.testing import ScriptedProvider, call
from tests.integrations.temporal.served import first_to

PLACES = ("check", "before", "during", "after")


async def hang(place, here):
    if place == here and first_to(f"hang-{place}"):
        await asyncio.sleep(600)


@tool
async def refund(place: str) -> str:
    """Refund."""
    await hang(place, "before")
    first_to(f"refund-{place}")
    await hang(place, "during")
    return "refunded"


def answer(request):
    place = request.messages[0].text
    results = sum(isinstance(message, ToolResultMessage) for message in request.messages)
    if results and place == "after" and first_to("hang-after"):
        return [600.0]
    return "Done." if results > 2 else [call("refund", place=place)] * (2 if results else 1)


def make():
    return Agent(
        "scripted",
        provider=ScriptedProvider(default=answer),
        tools=[refund],
        rules=[rules.at_most(1, "refund")],
        before_tool_call=lambda call: hang(call.arguments["place"], "check"),
        policy=Policy(retry_base=0.01),
    )
