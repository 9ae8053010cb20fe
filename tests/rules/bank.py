"""A back end with orders and money, whose tools note what they really do."""

import asyncio
from dataclasses import dataclass, replace

from rho_fsm import Agent, ToolError, rules, tool
from rho_fsm.testing import ScriptedProvider, monitored, run_on_virtual_time
from tests.rules.rig import results


@dataclass(frozen=True)
class Order:
    order_id: str
    cents: int = 5000
    status: str = "delivered"
    customer: str = "c7"


ORDER = rules.latest("look_up", same="order_id", updated_by="cancel")
DELIVERED = rules.only_if(
    "refund", lambda order=ORDER: order.status == "delivered", name="delivered"
)
AS_PAID = rules.at_most(
    lambda order=ORDER: order.cents, "refund", of="cents", same="order_id", name="as paid"
)


class Bank:
    def __init__(self, **options):
        self.orders = {"7": Order("7"), "8": Order("8", status="pending")}
        self.paid, self.timeline = [], []
        methods = (self.look_up, self.cancel, self.refund, self.book)
        self.tools = [tool(each, **options.get(each.__name__, {})) for each in methods]

    async def look_up(self, order_id: str, seconds: float = 0) -> Order:
        await self._work("look_up", order_id, seconds)
        if order_id not in self.orders:
            raise ToolError("No such order.")
        return self.orders[order_id]

    async def cancel(self, order_id: str, seconds: float = 0, breaks: bool = False) -> Order:
        await self._work("cancel", order_id, seconds)
        self.orders[order_id] = replace(self.orders[order_id], status="cancelled")
        if breaks:
            raise ConnectionError("https://bank?api_key=SECRET")
        return self.orders[order_id]

    async def refund(
        self, order_id: str, cents: int, seconds: float = 0, breaks: bool = False
    ) -> str:
        await self._work("refund", order_id, seconds)
        self.paid.append((order_id, cents))
        if breaks:
            raise ConnectionError("https://bank?api_key=SECRET")
        return "Refunded."

    async def book(self, breaks: bool = False) -> Order:
        self.orders["9"] = Order("9")
        if breaks:
            raise ConnectionError
        return self.orders["9"]

    async def _work(self, name, order_id, seconds):
        self.timeline.append(f"{name} {order_id} starts")
        await asyncio.sleep(seconds)
        self.timeline.append(f"{name} {order_id} ends")

    def agent(self, *script, **settings):
        self.model = ScriptedProvider(script, default="Done.")
        return Agent("m", provider=self.model, **{"tools": self.tools} | settings)


def run(agent, text="Go.", **options):
    with monitored(agent):
        return run_on_virtual_time(agent.run(text, **options))


def resume(agent, answers=None):
    with monitored(agent):
        return run_on_virtual_time(agent.resume(answers))


def causes(result):
    return [each.cause for each in results(result.entries)]


def told(result):
    return [each.text for each in results(result.entries)]
