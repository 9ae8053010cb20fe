"""A shop whose back end keeps its own record of refunds, and agents that work for it."""

import asyncio

from rho_fsm import Agent, ToolError, rules, tool
from rho_fsm.testing import ScriptedProvider, call

ONCE = rules.at_most(1, "refund", same="order", scope="shared")
LEAD = rules.only_if("refund", lambda cents: cents <= 500, otherwise=rules.ask("lead"))


class Shop:
    """A refund's `how` is "pay", "fail" or "crash". With `gate` set, refunds wait for that."""

    def __init__(self, ledger):
        self.ledger, self.paid = ledger, []
        self.gate, self.begun = None, asyncio.Event()

        async def refund(order: str, cents: int = 100, how: str = "pay") -> str:
            """Refund an order."""
            self.begun.set()
            if self.gate:
                await self.gate.wait()
            if how == "fail":
                raise ToolError("declined")
            self.paid.append((order, cents))
            if how == "crash":
                raise OSError("the line went dead")
            return "refunded"

        @tool(read_only=True)
        def look_up(order: str) -> str:
            """Look an order up."""
            return "delivered"

        self.tools = [refund, look_up]

    def agent(self, *script, rules=(ONCE,), **settings):
        settings = {"ledger": self.ledger, "tools": self.tools} | settings
        provider = ScriptedProvider(script, default="Done.")
        return Agent("scripted", provider=provider, rules=rules, **settings)

    def refund(self, order="A", cents=100, how="pay", **settings):
        """One refund in a session of its own. Returns the call's result."""
        agent = self.agent(call("refund", order=order, cents=cents, how=how), **settings)
        agent.run_sync("Refund it.")
        return results(agent)[-1]


def results(agent):
    messages = [entry.message for entry in agent.entries if entry.type == "message"]
    return [message for message in messages if message.role == "toolResult"]
