"""Tools that move money, and ways to look at what a session recorded."""

import pytest

from rho_fsm import ToolContext, external_tool, tool
from rho_fsm.entries import CustomEntry
from rho_fsm.errors import RefusedError
from rho_fsm.messages import ToolCall


@tool(needs_approval=lambda call, context: call.arguments["amount"] > 50)
async def refund(order: str, amount: int, context: ToolContext[list]) -> str:
    """Notes each payment in `deps`."""
    context.deps.append((order, amount))
    return f"refunded {amount}"


inspect = external_tool(
    "inspect",
    "Have the warehouse look at an order.",
    {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]},
)


def refunding(call_id, amount=100, order="7"):
    return ToolCall(call_id, "refund", {"order": order, "amount": amount})


def inspecting(call_id, order="7"):
    return ToolCall(call_id, "inspect", {"order": order})


def echo(request):
    """As a line of a script: answers with what the model was last told."""
    return request.messages[-1].text


def waiting(holder):
    """Of an agent or a result."""
    return [(call.id, call.needs) for call in holder.pending]


def records(agent, kind):
    custom = [entry for entry in agent.entries if isinstance(entry, CustomEntry)]
    return [entry.data for entry in custom if entry.custom_type == kind]


def assert_refused(agent, events, act, cause):
    """`act()` is refused with the cause, and leaves no trace."""
    before = (agent.entries, agent.pending, list(events))
    with pytest.raises(RefusedError, match=cause):
        act()
    assert (agent.entries, agent.pending, events) == before
