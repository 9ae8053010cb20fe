"""Agents of 14 tools, each with a write that needs a sign-in, a look-up and a fitting amount.

They differ in how they name things, in the shape of their results, and in what the rules know.
"""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Literal

from rho_fsm import Agent, ToolError, rules, tool
from rho_fsm.testing import ScriptedProvider


def fillers(*names, read_only=False):
    def made(name):
        async def filler(text: str, count: int = 1) -> str:
            return f"{name} noted {text} as entry {900 + len(name)}"

        return tool(filler, name=name, description="Something else.", read_only=read_only)

    return [made(name) for name in names]


class Business:
    def __init__(self):
        self.writes = []

    def agent(self, provider, session=None):
        tools, own_rules = self.parts()
        agent = Agent("m", provider=provider, session=session, tools=tools, rules=own_rules)
        assert len(agent.ruled_tools) == 14
        return agent


@dataclass
class Order:
    status: str
    total_cents: int


class Retail(Business):
    """Typed results, and rules for everything."""

    ORDERS = {"#W2378": Order("shipped", 1250), "#W9911": Order("delivered", 480)}  # noqa: RUF012

    def parts(self):
        async def sign_in(email: str) -> dict:
            return {"customer_id": "c_71", "orders": list(self.ORDERS)}

        @tool(read_only=True)
        async def look_up(order_id: str) -> Order:
            if order_id not in self.ORDERS:
                raise ToolError("no such order")
            return self.ORDERS[order_id]

        async def refund(order_id: str, cents: int, reason: str) -> str:
            self.writes.append((order_id, cents))
            return "refunded"

        order = rules.latest(look_up, same="order_id")
        return [
            *fillers("search", "faq", "stock", "stores", "hours", "track", read_only=True),
            *(refund, look_up, sign_in),
            *fillers("note", "subscribe", "survey", "coupon", "transfer"),
        ], [
            rules.only_if(refund, lambda order=order: order.status == "delivered"),
            rules.at_most(lambda order=order: order.total_cents, refund, "cents", same="order_id"),
            rules.requires([look_up, refund], after=sign_in),
            rules.never(refund, after="transfer"),
        ]


class Bank(Business):
    """Prose, names that differ, decimals, a second role, and four other guarded writes."""

    def parts(self):
        def log_in(user: str, pin: int) -> str:
            return "Welcome back. Your accounts: AC-20417, AC-88102."

        def statement(account: str) -> dict:
            if account not in ("AC-20417", "AC-88102"):
                raise ToolError("unknown account")
            return {"available": 0.0 if account == "AC-20417" else 61.2}

        def wire(source: str, payee: str, amount: Decimal) -> str:
            self.writes.append((source, amount))
            return "sent"

        funds = rules.latest(statement, same={statement: "account", "*": "source"}, since="log_out")
        others = ["freeze_card", "order_card", "change_address", "close_account"]
        return [
            *fillers(*others, "log_out", "rates", "branches", "fees", "help", "feedback", "alerts"),
            *(log_in, statement, wire),
        ], [
            rules.requires([wire, statement, *others], after=log_in, since="log_out"),
            rules.only_if(wire, lambda amount, funds=funds: 5 <= amount <= funds["available"]),
            rules.never(wire, otherwise=rules.ask("teller", expires=timedelta(hours=1))),
        ]


class Airline(Business):
    """Numbers as ids, deep in a result. Only the back end knows that a sign-in comes first."""

    def parts(self):
        async def identify(name: str) -> dict:
            self.known = True
            return {"profile": {"tier": 2, "trips": [{"ref": 55012}, {"ref": 55340}]}}

        async def getBooking(bookingNumber: int) -> dict:
            if not getattr(self, "known", False) or bookingNumber not in (55012, 55340):
                raise ToolError("not found")
            return {"cabin": "economy", "fare": {"paid": 212, "card": "visa_4410"}}

        async def compensate(bookingNumber: int, dollars: float, card: str) -> str:
            self.writes.append((bookingNumber, dollars))
            return "issued"

        @rules.only_if(compensate)
        def within_the_fare(dollars, card, booking=rules.latest(getBooking, same="bookingNumber")):
            fare = booking["fare"]
            return card == fare["card"] and 50 <= dollars <= fare["paid"]

        return [
            *fillers("flights", "airports", "weather", "seats", "meals", "lounges"),
            *(identify, getBooking, compensate),
            *fillers("bags", "upgrade", "complain", "miles", "visa"),
        ], [within_the_fare]


class Utility(Business):
    """A token that each call must carry, ids as the keys of a mapping, and a fact that ages."""

    def parts(self):
        def check(token):
            if token != "tk-5f2a":
                raise ToolError("not signed in")

        async def authenticate(phone: str) -> dict:
            return {"session": {"token": "tk-5f2a"}, "bills": {"2026-11": "paid", "2026-12": "due"}}

        async def read_bill(token: str, period: str) -> dict:
            check(token)
            if period not in ("2026-11", "2026-12"):
                raise ToolError("no such bill")
            return {"kwh": 3100, "lines": [{"net": 74}, {"net": 9}], "gross": 96}

        async def credit(
            token: str, period: str, euros: int, why: Literal["outage", "error"]
        ) -> str:
            check(token)
            self.writes.append((period, euros))
            return "credited"

        bill = rules.latest(read_bill, same="period", within=timedelta(minutes=10))
        return [
            credit,
            *fillers("tariffs", "meter", "outages", "move", "cancel", "solar", "chat", "tips"),
            *(read_bill, authenticate),
            *fillers("paperless", "direct_debit", "engineer"),
        ], [
            rules.requires("*", after=authenticate),
            rules.only_if(credit, lambda euros, bill=bill: 10 < euros <= bill["gross"] / 2),
            rules.only_if(credit, lambda why: why == "error"),
            rules.at_most(1, "engineer"),
        ]


class Warehouse(Business):
    """The look-up and the write belong to a sub-agent, and the amount is inside an object."""

    def parts(self):
        @dataclass
        class Line:
            sku: str
            units: int

        async def badge_in(badge: str) -> list[dict]:
            return [{"pallet": "P/0071", "dock": 4}, {"pallet": "P/0093", "dock": 2}]

        async def inspect(pallet: str) -> dict:
            if not pallet.startswith("P/"):
                raise ToolError("no such pallet")
            return {"sku": "KX-9", "on_hand": 36}

        async def write_off(pallet: str, line: Line) -> str:
            self.writes.append((pallet, line.units))
            return "written off"

        @rules.only_if(write_off)
        def in_stock(line, stock=rules.latest(inspect, same="pallet")):
            return line.sku == stock["sku"] and 0 < line.units <= stock["on_hand"]

        own = [inspect, write_off, *fillers("count", "relabel", "photo")]
        clerk = Agent("m", provider=ScriptedProvider(), tools=own)
        return [
            *fillers("shifts", "docks", "trucks", "safety", "canteen", "forklift", "gate"),
            *(badge_in, clerk.as_tool("clerk", "Handles stock.")),
        ], [rules.requires([inspect, write_off], after=badge_in), in_stock]


BUSINESSES = [Retail, Bank, Airline, Utility, Warehouse]
