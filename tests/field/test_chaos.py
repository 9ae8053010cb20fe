import asyncio
import gc
import os
import random
import threading
import time
from collections import Counter

import pytest

from rho_fsm import Agent, RunError
from rho_fsm.sessions import FileStore
from rho_fsm.testing import monitored
from tests.field.rig import is_summary, quick
from tests.runtime.rig import PATIENCE, only, until
from tests.support.server import APIS, Call, Drop, Fail, Say, Server, overflow

RUNS, AT_ONCE = 1000, 8
FAULTS = ["cut", "end", "garble", "stall", "rate limit", "down", "drop", "overflow"]


def unreliable(chance, served):
    def reply(request):
        kind = chance.choice(FAULTS + ["fine"] * 12)
        served[kind] += 1
        refusals = {
            "rate limit": Fail(429, headers={"retry-after": 0.01}),
            "down": Fail(503),
            "drop": Drop(),
            "overflow": overflow(),
        }
        if kind in refusals:
            return refusals[kind]
        calls = [Call(chance.choice(["nap", "think"])) for _ in range(chance.randrange(4))]
        fault = {} if kind == "fine" else {kind: chance.randrange(6), "pings": True}
        calls = [] if is_summary(request) or chance.random() < 0.3 else calls
        return Say(["One ", "two ", "three"], thinking="Hm", calls=calls, **fault)

    return reply


def nap() -> str:
    time.sleep(0.002)
    return "rested"


async def think() -> str:
    await asyncio.sleep(0.02)
    return "thought"


async def one_run(number, provider, folder):
    chance, path = random.Random(number), folder / f"{number}.jsonl"
    policy = quick(stream_idle_timeout=0.5, max_retries=2, max_iterations=6, retry_base=0.005)
    agent = Agent("m", provider=provider, tools=[nap, think], session=path, policy=policy)
    way, moment = chance.choice([None, None, "stop", "soon", "cancel"]), chance.randrange(1, 30)

    def interfere(session_id, event):
        if way and len(events) >= moment:
            unsubscribe()
            if way == "stop":
                agent.stop()
            else:
                act = agent.stop if way == "soon" else run.cancel
                timers.append(asyncio.get_running_loop().call_later(chance.random() / 99, act))

    timers, unsubscribe = [], agent.subscribe(interfere)
    with monitored(agent) as events:
        run = asyncio.create_task(agent.run("Go"))
        await asyncio.wait([run], timeout=PATIENCE)
        assert run.done(), f"run {number} hangs"
    for timer in timers:
        timer.cancel()
    assert run.cancelled() or isinstance(run.exception(), RunError | None)
    assert agent.entries == list(FileStore(path).load())
    [end] = only(events, "agent_end")
    return end.reason


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_thousand_runs_against_a_faulty_server_end_in_order_and_leave_nothing(tmp_path, caplog):
    served, ended, numbers = Counter(), Counter(), iter(range(RUNS))

    async def main(server):
        providers = [server.provider(api) for api in APIS]

        async def work():
            for number in numbers:
                reason = await one_run(number, providers[number % 3], tmp_path)
                ended[reason] += 1

        await asyncio.gather(*[work() for _ in range(AT_ONCE)])
        assert asyncio.all_tasks() == {asyncio.current_task()}
        for provider in providers:
            await provider.aclose()
        await asyncio.wait_for(until(lambda: not server.open_connections), PATIENCE)

    gc.collect()
    threads, files = set(threading.enumerate()), set(os.listdir("/dev/fd"))
    with Server(default=unreliable(random.Random(4), served), record=False) as server:
        asyncio.run(main(server))
    server.wait_for(lambda: threads.issuperset(threading.enumerate()))
    assert len(os.listdir("/dev/fd")) <= len(files)
    gc.collect()
    assert (server.rejected, caplog.text, ended.total()) == ([], "", RUNS)
    assert served.keys() > set(FAULTS) and ended.keys() >= {"done", "stopped", "error"}
    print(f"ended {ended}; served {served}")
