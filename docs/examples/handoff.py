"""A handoff between specialists, each of which is a system prompt and a set of tools.

A session stores neither, so `open_desk` finds the last handoff in the conversation. An agent with
rules is built with the tools of all the specialists, and then narrowed with `set_tools`.
"""

from typing import Literal

from rho_fsm import Agent, tool
from rho_fsm.testing import ScriptedProvider, call

model = ScriptedProvider(default="Done.")


@tool(needs_approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."


SPECIALISTS = {
    "triage": ("Find out what the customer needs, and hand over.", []),
    "billing": ("You handle refunds.", [refund]),
}


def open_desk(session: str) -> Agent:
    def become(name: str) -> None:
        system, tools = SPECIALISTS[name]
        agent.set_system(system)
        agent.set_tools([hand_over, *tools])

    async def hand_over(to: Literal["triage", "billing"]) -> str:
        """Pass the conversation to another specialist."""
        become(to)
        return to

    agent = Agent("scripted", provider=model, session=session)
    messages = [entry.message for entry in agent.entries if entry.type == "message"]
    results = [each for each in messages if each.role == "toolResult" and not each.is_error]
    handoffs = [each.text for each in results if each.name == "hand_over"]
    become(handoffs[-1] if handoffs else "triage")
    return agent


if __name__ == "__main__":
    model.script += [call("hand_over", to="billing"), call("refund", order=7)]
    (waiting,) = open_desk("handoff.jsonl").run_sync("I was charged twice.").pending
    open_desk("handoff.jsonl").resume_sync({waiting.id: True})
    assert model.requests[-1].system == "You handle refunds."
