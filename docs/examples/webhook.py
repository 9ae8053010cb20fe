"""An approval that comes by webhook. One that is delivered twice refunds once.

A call that is asked about again gets a new ticket, which the old answer does not fit. The chat's
id is a `UUID`, so a request cannot name any other file.
"""

import asyncio
from uuid import UUID, uuid4

from rho_fsm import Agent, Approve, Deny, Result, tool
from rho_fsm.answers import PendingCall
from rho_fsm.errors import RefusedError, SessionLockedError
from rho_fsm.testing import ScriptedProvider, call

model = ScriptedProvider(default="Done.")
reviews: dict[UUID, tuple[UUID, PendingCall]] = {}  # Stands for your ticket system.


@tool(needs_approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."


def open_chat(chat: UUID) -> Agent:
    return Agent("scripted", provider=model, tools=[refund], session=f"{chat}.jsonl")


def ask_for_review(chat: UUID, result: Result) -> None:
    for waiting in result.pending:
        if (chat, waiting) not in reviews.values():
            reviews[uuid4()] = chat, waiting  # Show its name, arguments and rules.


async def on_message(chat: UUID, text: str) -> None:
    async with open_chat(chat) as agent:
        ask_for_review(chat, await agent.run(text, on_pending="queue"))


async def on_webhook(ticket: UUID, approved: bool, reviewer: str) -> int:
    """Returns the HTTP status. Check the webhook's signature before you call this."""
    chat, shown = reviews[ticket]
    answer = Approve(by=reviewer, shown=shown) if approved else Deny(by=reviewer)
    try:
        async with open_chat(chat) as agent:
            if shown not in agent.pending:
                return 409  # It was answered before, or the request has changed.
            ask_for_review(chat, await agent.resume({shown.id: answer}))
    except SessionLockedError:
        return 503  # A run is under way, so the sender should try again.
    except RefusedError:
        return 409
    return 200


if __name__ == "__main__":
    model.script.append(call("refund", order=7))
    asyncio.run(on_message(uuid4(), "Refund order 7."))
    (ticket,) = reviews
    assert asyncio.run(on_webhook(ticket, True, "lead")) == 200
    assert asyncio.run(on_webhook(ticket, True, "lead")) == 409
