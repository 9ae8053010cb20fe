"""A shop whose tools note what they do, and a chart of its checkout."""

import asyncio

from statemachine import State, StateChart

from rho_fsm import Agent, ToolError, ToolOutput, tool
from rho_fsm.testing import ScriptedProvider


class Checkout(StateChart):
    browsing = State(initial=True)
    filled = State()
    paid = State()
    shipped = State(final=True)

    add_item = browsing.to(filled) | filled.to.itself()
    pay = filled.to(paid)
    ship = paid.to(shipped)


NAMES = ("look_up", "refund", "edit", "test", "add_item", "pay", "ship")


class Shop:
    """Each tool takes an `order`, and ends as its `ending` says after `seconds`."""

    def __init__(self, **options):
        self.ran, self.timeline = [], []
        self.tools = [self._tool(name, options.get(name, {})) for name in NAMES]

    def agent(self, *script, **settings):
        self.provider = ScriptedProvider(script, default="Done.")
        return Agent("m", provider=self.provider, **{"tools": self.tools} | settings)

    def _tool(self, name, options):
        async def act(order: int = 1, ending: str = "ok", seconds: float = 0, tag: int = 0) -> str:
            self.ran.append((name, order))
            self.timeline.append(("start", tag))
            await asyncio.sleep(seconds)
            self.timeline.append(("end", tag))
            if ending == "raises":
                raise OSError("the line went dead")
            if ending == "tool_error":
                raise ToolError("no such order")
            return ToolOutput(ending, is_error=ending == "is_error")

        return tool(act, name=name, **options)


def results(entries):
    return [e.message for e in entries if e.type == "message" and e.message.role == "toolResult"]


def refusers(entries):
    """For each result, the name of the rule that refused its call, or None."""
    return [(result.details or {}).get("rule") for result in results(entries)]
