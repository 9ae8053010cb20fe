"""An agent that refunds orders, with three rules. It needs no key.

rho-fsm diagram --agent refunds:make -o refunds.svg
rho-fsm verify --agent refunds:make --claims refunds:CLAIMS
rho-fsm chat --agent refunds:make      # Try "Refund order 7", and then say it again.
"""

import re

from rho_fsm import Agent, ToolError, rules, tool
from rho_fsm.testing import ScriptedProvider, call

RULES = [
    rules.requires("refund", after="look_up", same="order_id"),
    rules.at_most(1, "refund", same="order_id"),
    rules.must("send_receipt", after="refund", same="order_id"),
]

# No rule says this, but it follows from the second: whatever the model does, a refund is
# never followed by another for the same order.
CLAIMS = [rules.never("refund", after="refund", same="order_id")]


class Shop:
    """A fake back end. It would pay twice if it were asked to."""

    def __init__(self):
        self.totals = {"7": 80.0, "8": 25.0}
        self.refunds = []
        self.receipts = []

    @tool(read_only=True)
    def look_up(self, order_id: str) -> str:
        """Find what an order cost."""
        if order_id not in self.totals:
            raise ToolError(f"There is no order {order_id}.")
        return f"Order {order_id} cost {self.totals[order_id]:.2f}."

    @tool(needs_approval=lambda call, ctx: call.arguments["amount"] > 50)
    def refund(self, order_id: str, amount: float) -> str:
        """Pay an amount back to the customer."""
        self.refunds.append((order_id, amount))
        return f"Refunded {amount:.2f} for order {order_id}."

    def send_receipt(self, order_id: str) -> str:
        """Tell the customer about their refund."""
        self.receipts.append(order_id)
        return f"Sent the receipt for order {order_id}."


def stand_in_model(request):
    """Takes the place of a model: it looks an order up, refunds it and sends the receipt."""
    last = request.messages[-1]
    numbers = re.findall(r"\d+(?:\.\d+)?", last.text)
    if last.role == "user":
        return call("look_up", order_id=numbers[0]) if numbers else "Which order? Try 7 or 8."
    if last.is_error:
        return f"I could not do that. {last.text}"
    if last.name == "look_up":
        return call("refund", order_id=numbers[0], amount=float(numbers[1]))
    if last.name == "refund":
        return call("send_receipt", order_id=re.findall(r"for order (\d+)", last.text)[0])
    return "The refund is **paid**, and the receipt is on its way."


def make(provider=None, session=None):
    shop = Shop()
    return Agent(
        "stand-in",
        provider=provider or ScriptedProvider(default=stand_in_model),
        tools=[shop.look_up, shop.refund, shop.send_receipt],
        system="You handle refunds for a shop.",
        rules=RULES,
        session=session,
        deps=shop,
    )
