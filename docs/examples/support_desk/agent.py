"""The desk's agent: its tools, its rules, what we claim of it, and its result."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from rho_fsm import Agent, ToolContext, external_tool, rules, tool
from rho_fsm.providers import Provider
from rho_fsm.sessions import SessionStore

from .shop import Order, Shop
from .stand_in import stand_in

SYSTEM = """You settle complaints for a shop. Look the order up, ask the shipping specialist
about a damaged parcel, and have the warehouse inspect the return. Then refund the order or
replace it, and tell the customer by email what was really done."""

# The desk's tools


@tool(read_only=True)
def look_up_order(order_id: int, context: ToolContext[Shop]) -> Order:
    """An order's item, and its price in cents."""
    return context.deps.order(order_id)


inspect_return = external_tool(
    "inspect_return",
    "Have the warehouse inspect a returned item. This can take days.",
    {"type": "object", "properties": {"order_id": {"type": "integer"}}, "required": ["order_id"]},
)


def refund(
    order_id: int, cents: Annotated[int, Field(gt=0)], context: ToolContext[Shop]
) -> dict[str, int]:
    """Pay money back to the customer."""
    context.deps.record("refund", order_id, cents)
    return {"refunded_cents": cents}


def replace(order_id: int, context: ToolContext[Shop]) -> str:
    """Send the same item again."""
    context.deps.record("replace", order_id)
    return "A replacement is on its way."


def email_customer(order_id: int, text: str, context: ToolContext[Shop]) -> str:
    """Write to the customer who placed an order."""
    context.deps.record("email", order_id, note=text)
    return "Sent."


# The shipping specialist's tools


@tool(read_only=True)
def track_parcel(order_id: int, context: ToolContext[Shop]) -> str:
    """What the carrier says of an order's parcel."""
    return context.deps.order(order_id).parcel


def claim_from_carrier(order_id: int, context: ToolContext[Shop]) -> str:
    """Claim an order's price from the carrier."""
    context.deps.record("claim", order_id, context.deps.order(order_id).cents)
    return "The claim is filed."


order = rules.latest(look_up_order, same="order_id")
customer = rules.label("customer")
lead = rules.ask("lead")


@rules.only_if([look_up_order, track_parcel])
def own_order(order_id: int, shop: Shop = rules.DEPS, me: str = customer) -> bool:
    """Only the customer's own orders are looked up."""
    return order_id in shop.orders_of(me)


@rules.only_if(refund)
def within_the_price(cents: int, order: Order = order) -> bool:
    """A refund is at most the order's price."""
    return cents <= order.cents


# The agent enforces these, whatever the model asks for. They hold for the specialist too.
RULES = [
    own_order,
    within_the_price,
    rules.only_if(refund, lambda cents: cents <= 5000, otherwise=lead, name="Refund up to $50."),
    rules.never(claim_from_carrier, otherwise=lead, name="Make no claim unasked."),
    # Every other call follows from a look-up, so it too is about one of the customer's orders.
    rules.requires([inspect_return, email_customer], after=look_up_order, same="order_id"),
    rules.requires([refund, replace], after=inspect_return, same="order_id"),
    rules.must(email_customer, after=[refund, replace], same="order_id"),
    # These two count the calls of every conversation, in every process.
    rules.at_most(1, [refund, replace], same="order_id", scope="shared"),
    rules.at_most(1, claim_from_carrier, same="order_id", scope="shared"),
]

# Nothing enforces these. `verify` proves that they follow from the rules.
CLAIMS = [
    rules.requires(refund, after=look_up_order, same="order_id"),
    rules.at_most(1, refund, same="order_id", scope="shared"),
    rules.never(refund, after=replace, same="order_id", scope="shared"),
    rules.never(replace, after=refund, same="order_id", scope="shared"),
]


@dataclass
class Resolution:
    """How a complaint was settled."""

    order_id: int
    outcome: Literal["refunded", "replaced", "declined"]
    cents: int


def make_agent(
    provider: Provider | None = None,
    session: str | Path | SessionStore | None = None,
    *,
    model: str | None = None,
    shop: Shop | None = None,
    labels: dict[str, str] | None = None,
) -> Agent[Resolution | str]:
    """The agent for one complaint. It ends with a `Resolution`, or with a question as plain text.

    With neither a `model`, such as "anthropic:claude-sonnet-5-5", nor a `provider`, a stand-in
    answers. The default shop is the file that SHOP_DB names, or else one in memory. `labels`
    name the `customer`, who is c7 by default.
    """
    if model is None:
        model, provider = "stand-in", provider or stand_in()
    shop = shop or Shop(os.environ.get("SHOP_DB", ":memory:"))
    specialist = Agent(
        model,
        provider=provider,
        system="You deal with the carrier. Track the parcel, and claim for it if it was damaged.",
        tools=[track_parcel, claim_from_carrier],
        rules=[rules.requires(claim_from_carrier, after=track_parcel, same="order_id")],
    )
    ask_shipping = specialist.as_tool(
        "ask_shipping", "Ask the shipping specialist. Give the order's number.", nested=True
    )
    return Agent(
        model,
        provider=provider,
        system=SYSTEM,
        tools=[look_up_order, ask_shipping, inspect_return, refund, replace, email_customer],
        rules=RULES,
        output=Resolution | str,
        deps=shop,
        labels=labels or {"customer": "c7"},
        ledger=shop.ledger,
        session=session,
    )
