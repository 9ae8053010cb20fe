import asyncio
import errno
import io
import subprocess
import sys

import pytest

from rho_fsm import RunError, external_tool, replay
from rho_fsm.errors import SessionError, SessionLockedError
from rho_fsm.sessions import FileStore, MemoryStore
from rho_fsm.testing import call, monitored
from tests.runtime.rig import (
    FOREVER,
    RemoteStore,
    add,
    ends,
    event_of,
    on_loop,
    pay,
    said,
    scripted,
    until,
    when,
)


class Flaky(FileStore):
    """Refuses one write, after taking `good` of them."""

    good = -1

    def append(self, entries):
        self.good -= 1
        if self.good == -1:
            raise SessionError("no room")
        super().append(entries)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.jsonl"


@on_loop
async def test_a_file_is_locked_only_during_a_run_and_reloaded_after_another_writer(path):
    one, model = scripted(["Half", FOREVER], "Fine", session=path)
    two, _ = scripted("Hello", session=path)
    with monitored(one), monitored(two):
        one.steer("First")
        await event_of(one, "message_update")
        with pytest.raises(SessionLockedError):
            await two.run("Refused")
        with pytest.raises(SessionLockedError):
            two.steer("Refused")
        await one.aclose()
        await two.run("Second")
        await one.run("Third")
    assert [m.text for m in model.requests[-1].messages] == ["First", "Second", "Hello", "Third"]
    assert one.session_id == two.session_id
    assert one.entries == list(FileStore(path).load())


def test_an_entry_is_in_the_file_before_a_subscriber_hears_of_it(path):
    agent, _ = scripted(call("add", a=1, b=2), "Done", tools=[add], session=path)
    found = []
    when(agent, "message_end", lambda e: found.append(e.entry in FileStore(path).load()), False)
    agent.run_sync("Go")
    assert found == [True] * 4


@pytest.mark.slow
def test_a_paused_run_is_resumed_by_another_process(path):
    agent, _ = scripted(call("pay", amount=7), tools=[pay], session=path)
    [pending] = agent.run_sync("Go").pending
    program = (
        "import asyncio, sys; from tests.runtime.rig import pay, scripted\n"
        "agent, _ = scripted('Paid', tools=[pay], session=sys.argv[1])\n"
        "asyncio.run(agent.resume({sys.argv[2]: True}))"
    )
    subprocess.run([sys.executable, "-c", program, path, pending.id], check=True)
    entries = FileStore(path).load()
    assert (said(entries, "toolResult"), said(entries, "assistant")[-1]) == (["paid 7"], "Paid")


@pytest.mark.parametrize("good", range(7))
def test_a_refused_write_at_any_point_ends_the_run_and_the_next_works(good, path):
    store = Flaky(path)
    store.good = good
    calls = [call("add", a=1, b=2), call("add", a=3, b=4)]
    agent, _ = scripted(calls, default="Done", tools=[add], session=store)
    with monitored(agent) as events:
        with pytest.raises(RunError, match="no room") as caught:
            agent.run_sync("Go")
        assert caught.value.result.entries == list(FileStore(path).load())
        agent.run_sync("Again")
    assert ends(events) == ["error", "done"]
    assert agent.entries == list(FileStore(path).load())


def test_a_refused_write_when_idle_is_raised_by_the_method_that_caused_it(path):
    agent, _ = scripted("Fine", session=(store := Flaky(path)))
    for write in agent.notify, agent.set_model, agent.set_effort:
        store.good = 0
        with pytest.raises(SessionError, match="no room"):
            write("other")
    assert (agent.entries, agent.model, agent.run_sync("Go").text) == ([], "m", "Fine")


@on_loop
async def test_a_slow_remote_store_holds_back_the_events_and_never_the_loop():
    store = RemoteStore()
    agent, model = scripted(call("add", a=1, b=2), "Done", tools=[add], session=store)
    store.open.clear()
    with monitored(agent) as events:
        run = asyncio.create_task(agent.run("Go"))
        await until(lambda: store.calls)
        agent.steer("Also")
        assert events == model.requests == []
        store.open.set()
        assert said((await run).entries, "user") == ["Go", "Also"]
    assert (store.breaches, store.calls[-1]) == ([], "unlock")


@on_loop
async def test_a_cancel_during_a_remote_write_waits_for_it():
    store = RemoteStore()
    agent, _ = scripted("One two", "Fine", session=store)
    when(agent, "message_update", lambda event: store.open.clear())
    with monitored(agent):
        run = asyncio.create_task(agent.run("Go"))
        await until(lambda: store.calls.count("append") == 2)
        run.cancel()
        await asyncio.sleep(0.01)
        assert not run.done()
        store.open.set()
        await asyncio.wait([run])
        await agent.run("Again")
    assert (store.breaches, said(agent.entries, "assistant")) == ([], ["One two", "Fine"])


@pytest.mark.parametrize("broken", ["lock", "load", "append"])
@pytest.mark.parametrize("learn", [lambda agent: agent.wait(), lambda agent: agent.run("Go")])
@on_loop
async def test_a_remote_failure_when_idle_is_raised_once_by_wait_or_the_next_run(broken, learn):
    agent, _ = scripted("Fine", session=(store := RemoteStore()))
    store.failing.add(broken)
    agent.notify("Note")
    with pytest.raises(SessionError, match=f"{broken} is down"):
        await learn(agent)
    store.failing.clear()
    assert (await agent.run("Go")).entries == agent.entries
    assert store.breaches == []


@on_loop
async def test_a_remote_failure_in_mid_run_ends_it_with_an_error():
    agent, _ = scripted("Lost", "Fine", session=(store := RemoteStore()))
    when(agent, "message_update", lambda event: store.failing.add("append"))
    with monitored(agent):
        with pytest.raises(RunError, match="append is down"):
            await agent.run("Go")
        store.failing.clear()
        assert (await agent.resume()).text == "Fine"
    assert store.breaches == []


@on_loop
async def test_questions_wait_for_a_remote_log_that_is_still_being_read():
    store = RemoteStore((await scripted("Hello")[0].run("Hi")).entries)
    agent, _ = scripted(default=lambda request: str(len(request.messages)), session=store)
    store.open.clear()
    first = asyncio.create_task(agent.side_ask("Cancelled"))
    await until(lambda: store.calls)
    first.cancel()
    others = asyncio.gather(agent.side_ask("How long?"), agent.side_ask("How long?"))
    await asyncio.sleep(0.01)
    store.open.set()
    assert (await others, store.breaches) == (["3", "3"], [])


@on_loop
async def test_a_failure_that_waits_to_be_raised_does_not_hide_the_next(path):
    agent, _ = scripted("Hello", session=(store := Flaky(path)))
    when(agent, "agent_end", lambda event: agent.notify("refused, and nobody is there to be told"))
    store.good, ended = 2, event_of(agent, "agent_end")
    agent.steer("Hi")
    await ended
    store.good = 0
    with pytest.raises(SessionError):
        agent.notify("refused too")
    with pytest.raises(SessionError):
        await agent.wait()


def test_a_run_begun_from_sync_code_has_stored_its_message_or_raises(tmp_path):
    agent, _ = scripted(["Slow", FOREVER], session=(path := tmp_path / "s.jsonl"))
    (other := FileStore(path)).lock()
    with pytest.raises(SessionLockedError):
        agent.steer("Refused")
    other.unlock()
    agent.steer("Kept")
    assert said(FileStore(path).load(), "user") == ["Kept"]
    asyncio.run(agent.aclose())


def test_a_journal_keeps_what_a_call_waits_for(tmp_path):
    outside = external_tool("ask", "Ask.", {"type": "object", "properties": {}})
    scripted(call("ask"), tools=[outside], session=(store := MemoryStore()))[0].run_sync("Go")
    agent, _ = scripted(tools=[outside], session=store, journal=tmp_path / "journal")
    with monitored(agent) as events:
        assert [each.needs for each in agent.resume_sync().pending] == ["result"]
    assert [event for _, _, event in replay(tmp_path / "journal")] == events


def test_a_journal_whose_first_write_fills_the_disk_takes_later_runs(tmp_path, monkeypatch):
    class Filling(io.FileIO):
        def write(self, data):
            super().write(data[:5])
            raise OSError(errno.ENOSPC, "No space left on device")

    agent, _ = scripted(default="Ok.", journal=tmp_path / "journal")
    with monkeypatch.context() as patch:
        opened = lambda path, *args, opener: Filling(path, "a+")  # noqa: E731
        patch.setattr("rho_fsm.runtime._journal.open", opened, raising=False)
        agent.run_sync("One")
    with monitored(agent) as events:
        agent.run_sync("Two")
    assert [event for _, _, event in replay(tmp_path / "journal")] == events
