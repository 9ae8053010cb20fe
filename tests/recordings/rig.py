"""What the audit's tests read: a shop's agent as it records itself, and others' conversations."""

import io
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from rho_fsm import Agent, RunError, ToolError, rules, to_json
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider

LOOK = rules.requires("refund", after="lookup", same="order", name="look")
ONCE = rules.at_most(1, "refund", same="order", name="once")
NOTIFY = rules.must("notify", after="refund", same="order", name="notify")
NOON = datetime(2030, 1, 31, 12, tzinfo=UTC)
USER = {"role": "user", "content": "Hello."}
DONE = {"role": "assistant", "content": "Done."}


def _act(how):
    if how == "fail":
        raise ToolError("no such order")
    if how == "crash":
        raise ConnectionError("the bank hung up")
    return "ok"


async def lookup(order: int, how: str = "") -> str:
    """Look an order up."""
    return _act(how)


async def refund(order: int, how: str = "") -> str:
    """Refund an order."""
    return _act(how)


async def notify(order: int, how: str = "") -> str:
    """Tell the customer."""
    return _act(how)


class Recorded:
    """An agent that follows a script, with its session and its trace."""

    def __init__(self, *script, tools=(lookup, refund, notify), session=None, **settings):
        self.session, self.events = session or MemoryStore(), []
        provider = ScriptedProvider(script, default="Done.")
        self.agent = Agent("m", provider=provider, tools=tools, session=self.session, **settings)
        self.agent.subscribe(
            lambda name, event: self.events.append(to_json(event) | {"session_id": name})
        )

    def run(self, prompts=1):
        for _ in range(prompts):
            with suppress(RunError):
                self.agent.run_sync("Go.")
        return self

    @property
    def trace(self):
        return lines(*self.events)


def timed(minutes, *script):
    """The trace of a run that many minutes after noon."""
    time = (NOON + timedelta(minutes=minutes)).timestamp()
    return [event | {"time": time} for event in Recorded(*script).run().events]


def lines(*values):
    return io.BytesIO("".join(json.dumps(value) + "\n" for value in values).encode())


def conversations(*each):
    return lines(*({"messages": messages} for messages in each))


def asks(*calls):
    """A reply in OpenAI's form. Each call is its id, its tool and its order."""
    made = [
        {"id": call_id, "function": {"name": name, "arguments": json.dumps({"order": order})}}
        for call_id, name, order in calls
    ]
    return {"role": "assistant", "tool_calls": made}


def answer(call_id, failed=False):
    return {"role": "tool", "tool_call_id": call_id, "content": "ok", "is_error": failed}


def did(call_id, name, order=1, failed=False):
    return [asks((call_id, name, order)), answer(call_id, failed)]
