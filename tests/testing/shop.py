"""A shop's back end and its tools, for ordeals to be run against."""

import asyncio
from typing import Literal

from rho_fsm import Agent, ToolError, external_tool, tool

SHIP = external_tool(
    "ship",
    "Hand an order to the carrier.",
    {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]},
)


class Shop:
    """`log` has each call that took effect, as the tool's name and the order."""

    def __init__(self):
        self.log = []

    def count(self, name, order_id):
        return self.log.count((name, order_id))

    def refunded_twice(self):
        return any(self.count("refund", order) > 1 for _, order in self.log)

    def tools(self, **refund_options):
        @tool(idempotent=True)
        async def lookup(order_id: str) -> str:
            """Look an order up."""
            self.log.append(("lookup", order_id))
            return "found"

        @tool(**refund_options)
        async def refund(order_id: str, amount: int = 1) -> str:
            """Refund an order."""
            if amount == 2:
                raise ToolError("the bank declined")
            await asyncio.sleep(0.1)
            self.log.append(("refund", order_id))
            await asyncio.sleep(0.1)
            if amount == 1000 and order_id == "b":
                raise ConnectionError("the bank's answer was lost")
            return "refunded"

        async def close(order_id: str, reason: Literal["done", "fraud"] = "done") -> None:
            """Close an order."""
            self.log.append(("close", order_id))

        return [lookup, refund, close]

    def factory(self, refund_options=None, more_tools=(), **settings):
        def make_agent(provider, session=None):
            tools = [*self.tools(**refund_options or {}), *more_tools]
            return Agent("m", provider=provider, session=session, tools=tools, **settings)

        return make_agent
