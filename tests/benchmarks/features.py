"""What each feature costs through each interface: python -m tests.benchmarks.features [WORD ...]

Each row is run at a usual size and at ten times it, so linear growth is a ratio of 10 or less.
Figures are milliseconds of this process's CPU time, which includes the client's. The model is
scripted, sessions are files, and everything is already imported. Words choose rows by name.

Temporal needs `temporal` and PostgreSQL on the machine. Its figures count the worker and the
client, and neither server.
"""

import asyncio
import gc
import itertools
import sys
import tempfile
import time
import types
import uuid
from collections import deque
from datetime import timedelta
from functools import partial
from pathlib import Path

import httpx
from click.testing import CliRunner
from pydantic import BaseModel

from rho_fsm import Agent, Policy, cli, rules, tool, web
from rho_fsm.integrations.temporal import connect, serve
from rho_fsm.peer import Client, Hub, wire
from rho_fsm.sessions import from_messages
from rho_fsm.sessions.postgres import PostgresStore
from rho_fsm.testing import ScriptedProvider, call
from tests.support.postgres import running_postgres
from tests.support.temporal import temporal_server
from tests.web.support import chat_input, events_in, of_type, run_input, ui_user, user

ROUNDS = 2
DONE = "Done."
LONG_RUNS = Policy(max_iterations=10_000)


class Order(BaseModel):
    id: int
    note: str


async def look_up(order: int) -> dict:
    return {"order": order, "cents": 900, "note": "x" * 200}


async def refund(order: int, cents: int) -> str:
    return "refunded"


@tool(needs_approval=True)
async def pay(order: int) -> str:
    return "paid"


RULES = [
    rules.requires(refund, after=look_up, same="order"),
    rules.at_most(1, refund, same="order"),
    rules.at_most(10**9, refund, of="cents", within=timedelta(days=1)),
    rules.only_if(refund, lambda cents: cents <= 1000),
]


def agents(script, **settings):
    """Makes agents that take their replies from one script, as a server's do from one model."""
    provider = ScriptedProvider(script, default=DONE)
    provider.requests = deque(maxlen=0)  # Keeping each request would itself be quadratic.
    return partial(Agent, "m", provider=provider, **{"policy": LONG_RUNS, **settings})


def calls(name, count, **arguments):
    return [call(name, order=order, **arguments) for order in range(count)]


def refunds(count):
    pairs = zip(calls("look_up", count), calls("refund", count, cents=900), strict=True)
    return list(itertools.chain(*pairs))


# Each feature gives a function that makes its agent.


def turns(size, folder):
    return agents(calls("look_up", size), tools=[look_up])


def long_reply(size, folder):
    return agents(["word " * size + DONE])


def ruled(size, folder):
    return agents(refunds(size), tools=[look_up, refund], rules=RULES)


def ledgered(size, folder):
    once = rules.at_most(1, refund, same="order", scope="shared")
    script = calls("refund", size, cents=900)
    return agents(script, tools=[refund], rules=[once], ledger=folder / "ledger")


def approvals(size, folder):
    return agents(calls("pay", size), tools=[pay])


def above(child, nested, **settings):
    tools = [child().as_tool("ask", "Ask.", nested=nested)]
    return agents([call("ask", task="Go.")], tools=tools, **settings)


def sub_agent(size, folder):
    return above(turns(size, folder), nested=False)


def nested_pauses(size, folder):
    return above(approvals(size, folder), nested=True)


def nested_depth(size, folder, **settings):
    make = approvals(1, folder)
    for _ in range(size):
        make = above(make, nested=True, **settings)
    return make


def typed_result(size, folder):
    orders = [{"id": number, "note": "A few words."} for number in range(size)]
    return agents([[DONE, call("final_result", value=orders)]], output=list[Order])


def compaction(size, folder):
    small = Policy(
        max_iterations=10_000, context_window=500, reserve_tokens=150, keep_recent_tokens=100
    )
    script = calls("look_up", size)
    return agents(script, tools=[look_up], policy=small, summarize=lambda messages: "So far.")


def opening(size, folder):
    roles = itertools.cycle(["user", "assistant"])
    earlier = [{"role": next(roles), "content": "x" * 200} for _ in range(size)]
    from_messages(earlier, folder / "session.jsonl")
    return agents([])


FEATURES = {
    "turns with a tool": (turns, 10),
    "words in a reply": (long_reply, 300),
    "refunds under four rules": (ruled, 5),
    "calls on a ledger": (ledgered, 5),
    "approvals, each resumed": (approvals, 3),
    "turns of a sub-agent": (sub_agent, 10),
    "pauses of a nested agent": (nested_pauses, 2),
    "levels of nested agents": (nested_depth, 2),
    "items in a typed result": (typed_result, 50),
    "turns with compaction": (compaction, 10),
    "entries in an opened session": (opening, 300),
}
# Far past any usual size, and in Python only. The last number is the factor.
NESTING = {
    "pauses, against 100": (nested_pauses, 10, 10),
    "levels, against 40": (nested_depth, 10, 4),
    "levels with rules, against 40": (partial(nested_depth, rules=[rules.at_most(1, pay)]), 10, 4),
}

# Each interface sends a prompt, approves whatever waits, and gives the text that it was shown.


async def in_python(make):
    async with make() as agent:
        result = await agent.run("Go.")
        while result.pending:
            result = await agent.resume({result.pending[0].id: True})
        return result.text


def page_of(protocol, make):
    app = protocol(lambda request, thread: make(), may_answer=lambda request, call: True)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


async def post(page, body):
    return events_in((await page.post("/", json=body)).raise_for_status().text)


async def over_ag_ui(make):
    async with page_of(web.ag_ui, make) as page:
        events = await post(page, run_input(user("Go.")))
        while asked := events[-1].get("outcome", {}).get("interrupts"):
            answer = {"interruptId": asked[0]["id"], "status": "resolved", "payload": True}
            run = f"run-{time.monotonic_ns()}"
            events = await post(page, run_input(user("Go."), run=run, resume=[answer]))
    return "".join(event["delta"] for event in of_type(events, "TEXT_MESSAGE_CONTENT"))


async def over_vercel(make):
    async with page_of(web.vercel, make) as page:
        events = await post(page, chat_input(ui_user("Go.")))
        while asked := of_type(events, "tool-approval-request"):
            part = {
                "type": "tool-pay",
                "toolCallId": asked[-1]["toolCallId"],
                "state": "approval-responded",
                "approval": {"id": asked[-1]["approvalId"], "approved": True},
            }
            reply = {"id": "a1", "role": "assistant", "parts": [part]}
            events = await post(page, chat_input(ui_user("Go."), reply))
    return "".join(event["delta"] for event in of_type(events, "text-delta"))


async def as_peer(make):
    async with Hub(agent := make()) as hub, Client.attach(hub) as client:

        def approve(session, event):
            if isinstance(event, wire.ToolApprovalRequest):
                client.approve(event.call_id, request_id=event.request_id)

        client.subscribe(approve)
        await client.submit("Go.")
        said = [entry.message for entry in agent.entries[-4:] if entry.type == "message"]
        return "".join(message.text for message in said)


async def on_temporal(address, url, make):
    queue, earlier = str(uuid.uuid4()), make.keywords["session"]
    session = PostgresStore.import_jsonl(url, earlier).session_id if earlier.exists() else None
    async with (
        serve(make(session=None), address, url, task_queue=queue),
        connect(address, session, task_queue=queue) as agent,
    ):
        result = await agent.run("Go.")
        while result.pending:
            result = await agent.resume({result.pending[0].id: True})
        return result.text


INTERFACES = {"Python": in_python, "AG-UI": over_ag_ui, "AI SDK": over_vercel, "peer": as_peer}


def through(interface, feature, size, folder):
    make = partial(feature(size, folder), session=folder / "session.jsonl")

    def work():
        assert DONE in asyncio.run(interface(make))

    return work


# Each command gives its work, for an agent that the command line names as `timed:make`.


def command(*words, make=None, typed=None):
    def work():
        sys.modules["timed"] = types.SimpleNamespace(make=make, RULES=RULES)
        result = CliRunner().invoke(cli.main, list(map(str, words)), typed, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return work


def run(size, folder):
    files = ["--session", folder / "session", "--journal", folder / "journal"]
    return command(
        "run", "Go.", "--agent", "timed:make", "--json", *files, make=ruled(size, folder)
    )


def chat(size, folder):
    return command("chat", "--agent", "timed:make", make=agents([]), typed="Hello.\n" * size)


def reading(line):
    """A command on what `run` has left: its `{trace}`, `{session}` or `{journal}`."""

    def prepare(size, folder):
        (folder / "trace").write_text(run(size, folder)(), encoding="utf-8")
        files = {name: folder / name for name in ("trace", "session", "journal", "page")}
        return command(*[word.format(**files) for word in line.split()])

    return prepare


def sample(size, folder):
    return command("sample", "--count", size)


def inbox(size, folder):
    for number in range(size):
        make = agents(calls("pay", 1), tools=[pay], ledger=folder / "ledger")
        make(session=folder / f"{number}.jsonl").run_sync("Go.")
    return command("inbox", folder / "ledger")


def with_rules(*words):
    def prepare(size, folder):
        tools = [tool(refund, name=f"refund_{number}") for number in range(size)]
        stated = [rules.requires(each, after=look_up, same="order") for each in tools]
        make = agents([], tools=[look_up, *tools], rules=stated)
        return command(*words, "--agent", "timed:make", make=make)

    return prepare


COMMANDS = {
    "run, refunds": (run, 5),
    "chat, prompts": (chat, 10),
    "show, refunds": (reading("show {session}"), 5),
    "check a trace, refunds": (reading("check {trace}"), 5),
    "check with rules, refunds": (reading("check {session} --rules timed:RULES"), 5),
    "view, refunds": (reading("view {trace} -o {page}"), 5),
    "replay, refunds": (reading("replay {journal}"), 5),
    "diagram of a run, refunds": (reading("diagram --trace {trace}"), 5),
    "diagram of an agent, rules": (with_rules("diagram"), 3),
    "verify, rules": (with_rules("verify", "--processes", 1), 1),
    "sample, streams": (sample, 2),
    "inbox, waiting calls": (inbox, 5),
}


def milliseconds(prepare, size):
    with tempfile.TemporaryDirectory() as folder:
        work = prepare(size, Path(folder))
        gc.collect()
        began = time.process_time()
        work()
        return (time.process_time() - began) * 1e3


def cell(prepare, size, factor=10):
    milliseconds(prepare, size)  # This one pays for the imports.
    gc.freeze()  # Or else the large run alone would pay for going through them.
    rounds = [[milliseconds(prepare, n) for n in (size, factor * size)] for _ in range(ROUNDS)]
    usual, large = map(min, zip(*rounds, strict=True))
    return f"{usual:6.1f} {large:5.0f} {large / usual:5.1f}x"


def main(*words):
    def chosen(rows):
        return [(n, *row) for n, row in rows.items() if not words or any(w in n for w in words)]

    print(" " * 34, *[f"{name:>19}" for name in INTERFACES], sep="  ")
    for name, feature, size in chosen(FEATURES):
        cells = [cell(partial(through, each, feature), size) for each in INTERFACES.values()]
        print(f"{size:4} {name:29}", *cells, sep="  ", flush=True)
    for name, feature, size, factor in chosen(NESTING):
        figures = cell(partial(through, in_python, feature), size, factor)
        print(f"{size:4} {name:29}", figures, sep="  ", flush=True)
    for name, prepare, size in chosen(COMMANDS):
        print(f"{size:4} {name:29}", cell(prepare, size), sep="  ", flush=True)


if __name__ == "__main__":
    with temporal_server() as address, running_postgres() as postgres:
        INTERFACES["Temporal"] = partial(on_temporal, address, postgres.url)
        main(*sys.argv[1:])
