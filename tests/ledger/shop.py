"""A shop whose back end keeps its own record of refunds, and agents that work for it."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from rho_fsm import Agent, ToolError, rules, tool
from rho_fsm.ledger import LedgerError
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


def check_unusable(shop, trouble):
    """The call does not run, the model is told no more than the trouble, and the host is told."""
    paid, result = list(shop.paid), shop.refund()
    assert (result.cause, shop.paid) == ("unavailable", paid)
    assert result.text == f"This call was not run: the ledger {trouble}."
    with pytest.raises(LedgerError, match=trouble) as raised:
        shop.ledger.prune(before=datetime(2020, 1, 1, tzinfo=UTC))
    return str(raised.value)


STORED_RULES = [
    ONCE,
    LEAD,
    rules.at_most(1000, "refund", of="cents", within=timedelta(days=36_000), scope="shared"),
    rules.never("look_up", after="refund", same="order", scope="shared"),
]


def fill_for_storing(shop):
    """This made the ledgers in tests/stored."""
    settings = {"rules": STORED_RULES, "labels": {"customer": "c7"}}
    for order, how in [("paid", "pay"), ("failed", "fail"), ("unknown", "crash")]:
        shop.refund(order, 200, how, **settings)
    shop.agent(call("refund", order="waits", cents=501), **settings).run_sync("Refund it.")


def check_stored_ledger(shop):
    [waits], [unknown] = shop.ledger.waiting("lead", customer="c7"), shop.ledger.unresolved()
    assert (waits.arguments["cents"], unknown.arguments["order"]) == (501, "unknown")
    shop.ledger.resolve(unknown.session_id, unknown.id, happened=True)
    for _ in ("by the stored tallies", "by tallies made again from the stored calls"):
        for order in ("paid", "unknown"):
            assert shop.refund(order, rules=STORED_RULES).cause == "refused"
        assert shop.refund("new", 700, rules=STORED_RULES).objections[0].values["used"] == "400"
        agent = shop.agent(call("look_up", order="paid"), rules=STORED_RULES)
        agent.run_sync("Look.")
        assert results(agent)[0].cause == "refused"
        shop.ledger.prune(before=datetime(2020, 1, 1, tzinfo=UTC))
    assert shop.refund("failed", rules=STORED_RULES).cause == "returned"
