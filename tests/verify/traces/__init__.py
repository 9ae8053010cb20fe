"""Traces for tests: two that pi wrote, and ours, made by running real agents."""

import asyncio
import contextlib
import functools
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rho_fsm import Agent, Policy, RunError, ToolContext, ToolOutput, external_tool, to_json, tool
from rho_fsm.messages import Thinking
from rho_fsm.model import ProviderError
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call

PI = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.jsonl"))}
SESSION = Path(__file__).parents[2] / "stored" / "session-3.jsonl"
LONG = "x" * 400
SCENARIOS = {}
MARKUP = (
    "</script><img src=x onerror=document.title=1><!--",
    '%%{init: {"theme": "dark"}}%%; end #35; $$x$$ &lt;',
    'wrap: \\N \\" ]; a -> b [label="<b>`c`</b>\\',
)


def pi_trace(name):
    return [json.loads(line) for line in PI[name].read_text().splitlines()]


def encoded(trace):
    return "".join(json.dumps(event) + "\n" for event in trace).encode()


def as_file(trace):
    return io.BytesIO(encoded(trace))


async def add(a: int, b: int, context: ToolContext) -> int:
    """Add."""
    context.update("adding")
    await asyncio.sleep(0.002 * a)
    return a + b


@tool(needs_approval=True)
async def send(to: str) -> str:
    """Send."""
    return "sent"


async def hang() -> str:
    """Never answer."""
    await asyncio.Event().wait()


ask = external_tool("ask", "Ask a person.", {"type": "object", "properties": {}})


def record(scenario, watch=lambda agent, event: None, new_store=MemoryStore):
    trace = []

    def make(script, on=None, **policy):
        """`on` maps an event's type to what is done, once, when it comes."""
        policy = Policy(**{"retry_base": 0.002, "stop_grace": 0} | policy)
        provider, tools = ScriptedProvider(script), [add, send, hang, ask]
        agent = Agent("first", provider=provider, tools=tools, policy=policy, session=new_store())
        on = dict(on or {})

        def see(session_id, event):
            trace.append(to_json(event) | {"session_id": session_id, "time": time.time()})
            watch(agent, event)
            if action := on.pop(event.type, None):
                action(agent, event)

        agent.subscribe(see)
        return agent

    # Playwright keeps a loop running in the main thread.
    with contextlib.suppress(RunError), ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, scenario(make)).result()
    return trace


@functools.cache
def our_trace(name):
    return record(SCENARIOS[name])


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def busy():
    return ProviderError("overloaded", "transient")


def stop(agent, event):
    agent.stop()


@scenario
async def tour(make):
    script = [
        ["Let me", busy()],
        [Thinking("Two sums."), "Adding both.", call("add", a=5, b=3), call("add", a=1, b=2)],
        ["Now to send.", call("send", to="ops")],
        ProviderError("too long", "overflow"),
        "The user asked for two sums.",
        "They are 8 and 3.",
        "You are welcome.",
    ]
    on = {
        "tool_execution_start": lambda agent, event: agent.steer("Send them to ops."),
        "tool_approval_request": lambda agent, event: agent.approve(event.id),
        "compaction": lambda agent, event: agent.follow_up("Thanks."),
    }
    await make(script, on).run("What are 5 + 3 and 1 + 2?")


@scenario
async def fallback(make):
    script = [busy(), ["Half", busy()], busy(), busy(), "From the spare."]
    await make(script, max_retries=2, fallback_model="spare").run("Go")


@scenario
async def failures(make):
    script = [["Half a", busy()], ["Half again", ProviderError("bad key")]]
    await make(script, max_retries=0, max_consecutive_errors=2).run("Go")


@scenario
async def threshold_and_manual(make):
    agent = make([LONG, LONG, "A summary.", "Fine.", LONG, "Again."], context_window=600)
    for text in (LONG, LONG, LONG):
        await agent.run(text)
    await agent.compact()


@scenario
async def skipped_compactions(make):
    script = [LONG, LONG, ProviderError("no"), "Fine.", ProviderError("no")]
    agent = make(script, context_window=600, on_compaction_failure="skip")
    await agent.compact()
    for text in (LONG, LONG, LONG):
        await agent.run(text)
    await agent.compact()


@scenario
async def pause_and_recovery(make):
    agent = make([["Both.", call("add", a=1, b=1), call("send", to="ops")], "Sent it."])
    paused = await agent.run("Go")
    await agent.resume({paused.pending[0].id: True})


@scenario
async def outside_result(make):
    agent = make([call("ask"), "Thanks."], stream_tool_calls=True)
    paused = await agent.run("Go")
    await agent.resume({paused.pending[0].id: ToolOutput("Yes.")})


@scenario
async def denial_and_notices(make):
    def deny(agent, event):
        agent.deny(event.id, "not now")
        agent.notify("The build is green.")
        agent.set_model("second")

    def at_the_end(agent, event):
        agent.notify("Late news.")
        agent.set_model("third")

    on = {"tool_approval_request": deny, "message_update": at_the_end}
    agent = make([[call("send", to="all"), call("unknown")], "Very well."], on)
    agent.notify("Hello.")
    agent.set_model("zeroth")
    await agent.run("Go")


@scenario
async def stops(make):
    await make([["Half", 60.0]], {"message_update": stop}).run("Go")
    await make([busy()], {"retry": stop}).run("Go")
    later = {"tool_execution_update": stop}
    await make([[call("hang"), call("add", a=9, b=1), call("send", to="x")]], later).run("Go")
    agent = make([LONG, ProviderError("too long", "overflow")], {"compaction_start": stop})
    await agent.run(LONG)
    await agent.run(LONG)


async def markup(make):
    """A run in which the user, the model and a tool's name all hold `MARKUP`."""
    calls = [call(MARKUP[0][:20], text="\x1b[31m\x00\nNote over User: x")]
    await make([[MARKUP[1], *calls], MARKUP[2]]).run(MARKUP[0])
