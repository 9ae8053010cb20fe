"""Real runs with a rule's refusal, an edited approval, an external tool and a nested agent."""

import json
import time
from types import SimpleNamespace

from docs.examples import refunds
from rho_fsm import Agent, Approve, Deny, ToolOutput, external_tool, to_json, tool
from rho_fsm.testing import ScriptedProvider, call


@tool(needs_approval=True)
def credit(points: int) -> str:
    """Give loyalty points."""
    return f"Gave {points} points."


def recorded(agent, folder):
    """Records the agent in a trace and a session."""
    files = SimpleNamespace(trace=folder / "trace.jsonl", session=folder / "session.jsonl")
    agent.configure(session=files.session)

    def record(session_id, event):
        line = to_json(event) | {"session_id": session_id, "time": time.time()}
        with files.trace.open("a") as trace:
            print(json.dumps(line), file=trace)

    agent.subscribe(record)
    return files


def desk(folder, pauses=3, live=False, nested_answer=Approve({"points": 5}, by="boss")):  # noqa: B008
    """`pauses` is how many of its three waiting calls are answered. With `live`, approvals are
    answered inside the run.
    """
    script = [call("credit", points=900), "Credited."]
    clerk = Agent("small", provider=ScriptedProvider(script), tools=[credit])
    script = [
        call("refund", order_id="7", amount=80),
        call("look_up", order_id="7"),
        call("refund", order_id="7", amount=80),
        call("sign", form="A"),
        call("clerk", task="Make it up to them"),
        call("send_receipt", order_id="7"),
        "All done.",
    ]
    agent = refunds.make(ScriptedProvider(script))
    sign = external_tool("sign", "Have a form signed.", {"type": "object"})
    agent.set_tools([*agent.tools, sign, clerk.as_tool("clerk", "Ask the clerk.", nested=True)])
    files = recorded(agent, folder)
    answers = {
        "refund": Approve({"order_id": "7", "amount": 40}, by="lead"),
        "sign": ToolOutput("Signed."),
        "credit": nested_answer,
    }

    def answer(_, event):
        if live and event.type == "tool_approval_request":
            given = answers[event.name]
            if isinstance(given, Deny):
                agent.deny(event.id, given.reason, given.by)
            else:
                agent.approve(event.id, given.arguments, given.by)

    agent.subscribe(answer)
    result = agent.run_sync("Refund order 7", wait_for_approval=live)
    for _ in range(pauses):
        if result.pending:
            given = {each.id: answers[each.name] for each in result.pending}
            result = agent.resume_sync(given, wait_for_approval=live)
    return files
