"""Many agents in one process, on a server with default limits."""

import asyncio
import contextlib
import random
import threading
import time
from collections import Counter

import pytest

psycopg = pytest.importorskip("psycopg")
psycopg_pool = pytest.importorskip("psycopg_pool")

from rho_fsm import Agent, Policy, RunError  # noqa: E402
from rho_fsm.errors import RhoError  # noqa: E402
from rho_fsm.sessions.postgres import PostgresStore  # noqa: E402
from rho_fsm.testing import ScriptedProvider, call  # noqa: E402
from rho_fsm.tools import ToolContext  # noqa: E402
from tests.support.postgres import running_postgres, sql  # noqa: E402

pytestmark = pytest.mark.slow

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


@contextlib.contextmanager
def reached_by(way, url):
    if way == "url":
        yield url
    else:
        with psycopg_pool.ConnectionPool(url, min_size=1, max_size=20, open=True) as pool:
            yield pool


@contextlib.contextmanager
def meanwhile(step):
    """Repeats `step` on a thread, for the block."""
    done = threading.Event()

    def repeat():
        while not done.wait(0.05):
            step()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def paying(times):
    """A model that calls `pay` with each number in turn, and never repeats one."""

    def answer(request):
        paid = sum(message.role == "toolResult" for message in request.messages)
        return call("pay", name=request.messages[0].text, number=paid) if paid < times else "Paid."

    return ScriptedProvider(default=answer)


@pytest.mark.parametrize("way", ["url", "pool"])
def test_a_thousand_sessions_run_at_once_on_at_most_twenty_connections(url, way):
    all_running, counts = asyncio.Barrier(1000), []

    async def pay(name: str, number: int) -> str:
        await all_running.wait()
        return name

    async def main(agents):
        return await asyncio.gather(*[agent.run(f"s{n}") for n, agent in enumerate(agents)])

    with reached_by(way, url) as source, psycopg.connect(url, autocommit=True) as observer:
        provider = paying(1)
        stores = [PostgresStore(source) for _ in range(1000)]
        agents = [Agent("m", provider=provider, tools=[pay], session=each) for each in stores]
        with meanwhile(lambda: counts.extend(observer.execute(f"SELECT count(*) {OTHERS}"))):
            results = asyncio.run(main(agents))
    print(f"at most {max(counts)[0]} connections")
    assert [result.text for result in results] == ["Paid."] * 1000
    assert 1 <= max(counts)[0] <= 20
    stored = sql(url, "SELECT count(*) FROM rho_fsm_lines GROUP BY session_id")
    assert stored == [(1 + len(agents[0].entries),)] * 1000


@pytest.mark.parametrize(("way", "timeout"), [("url", 10), ("pool", 1)])
def test_sessions_outlast_a_crash_of_the_server_and_killed_connections(way, timeout):
    """The longer timeout lets runs wait for the server. The shorter fails them, to be resumed."""
    paid, stored, failures, chance = Counter(), {}, [], random.Random(16)
    crashed = threading.Event()

    async def pay(name: str, number: int) -> str:
        paid[name, number] += 1
        await asyncio.sleep(chance.random() / 5)
        return "ok"

    class NotingStore(PostgresStore):
        def append(self, entries):
            super().append(entries)
            stored.setdefault(self.session_id, []).extend(entries)

    async def finish(source, session_id, name):
        while True:
            try:
                store = NotingStore(source, session_id, timeout=timeout)
                settings = {"provider": provider, "tools": [pay], "session": store}
                agent = await asyncio.to_thread(Agent, "m", **settings)
                said = [entry.message for entry in agent.entries if entry.type == "message"]
                if said and said[-1].text == "Paid.":
                    return
                await (agent.resume() if said else agent.run(name))
            except RhoError as error:
                failures.append(error)
                await asyncio.sleep(0.5)

    def disturb():
        if len(paid) > 300 and not crashed.is_set():
            server.stop()
            time.sleep(2)
            server.start()
            crashed.set()
        elif chance.random() < 0.3:
            victim = f"SELECT pid {OTHERS} ORDER BY random() LIMIT 1"
            kills.extend(sql(server.url, f"SELECT pg_terminate_backend(pid) FROM ({victim}) AS v"))

    async def main(source):
        await asyncio.gather(*[finish(source, each, f"s{n}") for n, each in enumerate(ids)])

    with running_postgres() as server, reached_by(way, server.url) as source:
        provider, kills = paying(4), []
        ids = [PostgresStore(source).session_id for _ in range(200)]
        with meanwhile(disturb):
            asyncio.run(main(source))
        logs = {each: PostgresStore(source, each).load() for each in ids}
    print(f"{len(kills)} connections killed, {len(failures)} failures, {len(paid)} payments")
    assert crashed.is_set() and kills
    assert set(paid.values()) == {1}
    for n, (session_id, log) in enumerate(logs.items()):
        assert [entry.parent_id for entry in log] == [None, *[entry.id for entry in log[:-1]]]
        said = [entry.message for entry in log if entry.type == "message"]
        assert [message.text for message in said if message.role == "user"] == [f"s{n}"]
        calls = [each for message in said if message.role == "assistant" for each in message.calls]
        results = [message for message in said if message.role == "toolResult"]
        assert [each.arguments["number"] for each in calls] == [0, 1, 2, 3]
        assert [result.call_id for result in results] == [each.id for each in calls]
        for number, result in enumerate(results):
            assert result.is_error or paid[f"s{n}", number]
        assert [entry for entry in log if entry in stored[session_id]] == stored[session_id]
    for error in failures:
        if isinstance(error, RunError) and (reported := error.result.entries):
            assert any(reported[-1] in log for log in logs.values())


def test_a_stop_ends_the_run_while_a_table_is_locked(url):
    """The table stays locked until the run has ended, so a wait for it would never return."""
    order = []

    async def main(blocker):
        both_running, table_locked = asyncio.Barrier(3), asyncio.Event()

        async def brief() -> str:
            await both_running.wait()
            await table_locked.wait()
            return "ok"

        async def long(ctx: ToolContext) -> str:
            await both_running.wait()
            while not ctx.stopping:
                await asyncio.sleep(0.01)
            order.append(("the tool heard, while a write waited", bool(sql(url, waiting))))
            return "stopped"

        provider = ScriptedProvider([[call("brief"), call("long")]])
        settings = {"tools": [brief, long], "policy": Policy(stop_grace=1)}
        agent = Agent("m", provider=provider, session=PostgresStore(url, timeout=2), **settings)
        run = asyncio.create_task(agent.run("Go"))
        await both_running.wait()
        blocker.execute("LOCK TABLE rho_fsm_lines")
        table_locked.set()
        while not sql(url, waiting):
            await asyncio.sleep(0.01)
        agent.stop()
        with pytest.raises(RunError, match="timeout"):
            await run

    waiting = f"SELECT pid {OTHERS} AND wait_event_type = 'Lock'"
    with psycopg.connect(url) as blocker:
        asyncio.run(main(blocker))
    assert order == [("the tool heard, while a write waited", True)]
