"""Short ways to build an agent, run an async test and wait for a condition."""

import asyncio
import functools
import threading

from rho_fsm import Agent, tool
from rho_fsm.base.loops import run_blocking
from rho_fsm.entries import MessageEntry
from rho_fsm.errors import SessionError
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, run_on_virtual_time

FOREVER = 10**6  # As a wait in a script.
PATIENCE = 30


def _async_test(run, seconds):
    def decorate(test):
        async def whole(*args, **kwargs):
            task = asyncio.create_task(test(*args, **kwargs))
            await asyncio.wait([task], timeout=seconds)
            assert task.done(), "the test hangs"
            task.result()

        return functools.wraps(test)(lambda *args, **kwargs: run(whole(*args, **kwargs)))

    return decorate


on_loop = _async_test(run_blocking, PATIENCE)
on_virtual_time = _async_test(run_on_virtual_time, 200)


def scripted(*script, default=None, **settings):
    provider = ScriptedProvider(script, default=default)
    return Agent("m", provider=provider, **settings), provider


def when(agent, type, act, once=True):
    """Have a subscriber call `act(event)` at the first event of that type, or at each."""

    def subscriber(session_id, event):
        if event.type == type:
            if once:
                unsubscribe()
            act(event)

    unsubscribe = agent.subscribe(subscriber)


def event_of(agent, type):
    future = asyncio.get_running_loop().create_future()
    when(agent, type, future.set_result)
    return future


async def until(holds):
    while not holds():
        await asyncio.sleep(0.002)


def only(events, type):
    return [event for event in events if event.type == type]


def ends(events):
    return [event.reason for event in only(events, "agent_end")]


def said(entries, role):
    messages = [entry.message for entry in entries if isinstance(entry, MessageEntry)]
    return [message.text for message in messages if message.role == role]


def other_tasks():
    """All but the test's own two."""
    return len(asyncio.all_tasks()) - 2


def in_thread(work):
    """`work()`, failing the test if it hangs where no timeout of a loop could reach it."""
    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(work()), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert outcome, "it hangs, or it raised"
    return outcome[0]


async def add(a: int, b: int) -> int:
    return a + b


async def hang() -> None:
    await asyncio.Event().wait()


@tool(needs_approval=True)
async def pay(amount: int) -> str:
    return f"paid {amount}"


class RemoteStore(MemoryStore):
    """Its calls wait for `open`, fail if named in `failing`, and note each breach of contract."""

    remote = True

    def __init__(self, entries=()):
        super().__init__(entries)
        self.open, self.failing, self.calls, self.breaches = threading.Event(), set(), [], []
        self.open.set()
        self._busy = threading.Lock()

    def _pass(self, name, *arguments):
        if not self._busy.acquire(blocking=False):
            self.breaches.append(f"{name} overlaps another call")
            self._busy.acquire()
        try:
            if asyncio._get_running_loop():
                self.breaches.append(f"{name} blocks the loop")
            self.calls.append(name)
            self.open.wait(PATIENCE)
            if name in self.failing:
                raise SessionError(f"{name} is down")
            return getattr(super(), name)(*arguments)
        finally:
            self._busy.release()

    load = functools.partialmethod(_pass, "load")
    lock = functools.partialmethod(_pass, "lock")
    append = functools.partialmethod(_pass, "append")
    unlock = functools.partialmethod(_pass, "unlock")
