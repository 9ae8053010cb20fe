"""Many processes contend for a few refunds, while they are killed and the database restarts.

python -m tests.benchmarks.ledger_stress [sqlite|postgres] [SESSIONS]

The back end keeps its own record, against which the limits and the refusals are checked.
"""

import asyncio
import contextlib
import json
import logging
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from rho_fsm import Agent, Approve, ToolContext, ToolError, rules
from rho_fsm.errors import RefusedError, RhoError
from rho_fsm.ledger import Ledger
from rho_fsm.sessions import FileStore
from rho_fsm.testing import ScriptedProvider, call
from tests.support.postgres import running_postgres

CHATS_AT_ONCE = 6  # In each process.


class Size(NamedTuple):
    sessions: int = 1000
    processes: int = 8
    orders: int = 50
    customers: int = 20

    @property
    def cents_an_order(self):
        return 100 * self.sessions // self.orders

    @property
    def refunds_a_customer(self):
        return 2 * self.sessions // (5 * self.customers)


def rules_for(size):
    month, customer = timedelta(days=30), rules.label("customer")
    return [
        rules.at_most(size.cents_an_order, "refund", "cents", same="order", scope="shared"),
        rules.at_most(
            size.refunds_a_customer, "refund", same=customer, within=month, scope="shared"
        ),
        rules.only_if("refund", lambda cents: cents < 400, otherwise=rules.ask("lead")),
    ]


def wish(size, number):
    """The customer, the order and the cents of one session."""
    chance = random.Random(number)
    return (
        chance.randrange(size.customers),
        chance.randrange(size.orders),
        chance.randint(1, 4) * 100,
    )


# One process


async def chat(size, folder, ledger, stated, number):
    customer, order, cents = wish(size, number)

    async def refund(order: int, cents: int, context: ToolContext) -> str:
        await asyncio.sleep(random.random() / 10)
        if (luck := random.random()) < 0.25:
            raise ToolError("The bank declined.")
        with open(folder / "paid", "a") as record:
            record.write(json.dumps([number, customer, order, cents]) + "\n")
        await asyncio.sleep(random.random() / 10)
        if luck > 0.98:
            raise OSError("The line went dead.")
        return "Refunded."

    def reply(request):
        last = request.messages[-1]
        is_due = len(request.messages) == 1 or getattr(last, "cause", None) == "unavailable"
        return [0.05, call("refund", order=order, cents=cents)] if is_due else "Done."

    while True:
        agent = Agent(
            "scripted",
            provider=ScriptedProvider(default=reply),
            tools=[refund],
            rules=stated,
            labels={"customer": customer},
            ledger=ledger,
            session=folder / f"{number}.jsonl",
        )
        try:
            if not any(entry.type == "message" for entry in agent.entries):
                await agent.run("Refund my order.")
            listed = await ledger.waiting_async("lead", customer=customer)
            ids = [each.id for each in listed if each.session_id == agent.session_id]
            if any(pending.id not in ids for pending in agent.pending):
                (folder / "unlisted").touch()
            await agent.resume({each.id: Approve(role="lead") for each in agent.pending})
        except RefusedError:  # There is nothing left to resume.
            return (folder / f"{number}.done").touch()
        except RhoError:
            await asyncio.sleep(0.2)


async def work(size, folder, source, share):
    logging.disable()
    ledger, stated = Ledger(source), rules_for(size)
    numbers = iter(range(share, size.sessions, size.processes))

    async def one_after_another():
        for number in numbers:
            if not (folder / f"{number}.done").exists():
                await chat(size, folder, ledger, stated, number)

    await asyncio.gather(*[one_after_another() for _ in range(CHATS_AT_ONCE)])
    await asyncio.sleep(1)  # For the backlog.


# The whole


def stress(size, folder, source, server=None, kills=40, restarts=3):
    """Kills and restarts are spread evenly over the sessions. Returns how many there were."""

    def start(share):
        arguments = json.dumps([size, str(folder), source, share])
        command = [sys.executable, "-m", __spec__.name, "worker", arguments]
        return subprocess.Popen(command, cwd=Path(__file__).parents[2])

    workers, counts = {share: start(share) for share in range(size.processes)}, Counter()
    done, last_progress = 0, time.monotonic()
    try:
        while alive := [share for share, each in workers.items() if each.poll() is None]:
            time.sleep(0.05)
            if (now_done := len(list(folder.glob("*.done")))) > done:
                done, last_progress = now_done, time.monotonic()
            assert time.monotonic() - last_progress < 120, "nothing moves"
            if counts["kills"] < (kills + 1) * done // size.sessions and done < size.sessions:
                victim = workers[share := random.choice(alive)]
                victim.kill()
                victim.wait()
                workers[share] = start(share)
                counts["kills"] += 1
            if server and counts["restarts"] < min(
                restarts, (restarts + 1) * done // size.sessions
            ):
                server.stop()
                server.start()
                counts["restarts"] += 1
        assert [each.returncode for each in workers.values()] == [0] * size.processes
    finally:
        for each in workers.values():
            each.kill()
            each.wait()
    return counts + check(size, folder, source)


def check(size, folder, source):
    assert not (folder / "unlisted").exists(), "a call waited, and was not in the inbox"
    paid = [json.loads(line) for line in (folder / "paid").read_text().splitlines()]
    payers = {number for number, *_ in paid}
    assert len(payers) == len(paid), "a session paid twice"
    by_customer, by_order = Counter(), Counter()
    for _, customer, order, cents in paid:
        by_customer[customer] += 1
        by_order[order] += cents
    assert max(by_order.values()) <= size.cents_an_order, "an order's limit was passed"
    assert max(by_customer.values()) <= size.refunds_a_customer, "a customer's limit was passed"

    with Ledger(source) as ledger:
        assert ledger.waiting() == []
        listed = {(each.session_id, each.id) for each in ledger.unresolved()}
    counts, refused, unknown = Counter(paid=len(paid)), [], set()
    maybe_customer, maybe_order = Counter(by_customer), Counter(by_order)
    for number in range(size.sessions):
        store, (customer, order, cents) = FileStore(folder / f"{number}.jsonl"), wish(size, number)
        messages = [entry.message for entry in store.load() if entry.type == "message"]
        results = [message for message in messages if message.role == "toolResult"]
        counts.update(each.cause for each in results)
        last = results[-1]
        assert last.outcome == "unknown" or (last.outcome == "took_effect") == (number in payers)
        if last.outcome == "unknown":
            unknown.add((store.session_id, last.call_id))
            maybe_customer[customer] += number not in payers
            maybe_order[order] += cents * (number not in payers)
        if last.cause == "refused":
            refused.append((number, last.objections[0].certain))
    assert listed == unknown, "the ledger and the sessions differ on what is unresolved"

    # Nothing is ever given back, so a refusal is right if the call does not fit in after the rest.
    for number, is_certain in refused:
        customer, order, cents = wish(size, number)
        refunds, sums = (by_customer, by_order) if is_certain else (maybe_customer, maybe_order)
        is_over = refunds[customer] >= size.refunds_a_customer
        assert is_over or sums[order] + cents > size.cents_an_order, f"{number} was wrongly refused"
    return counts + Counter(unresolved=len(listed))


def main(database="sqlite", sessions=1000):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(running_postgres()) if database == "postgres" else None
        source = server.url if server else str(folder / "shop.ledger")
        counts = stress(Size(int(sessions)), folder, source, server)
    print(f"{database}: every check holds.", dict(sorted(counts.items())))


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        size, folder, source, share = json.loads(sys.argv[2])
        asyncio.run(work(Size(*size), Path(folder), source, share))
    else:
        main(*sys.argv[1:])
