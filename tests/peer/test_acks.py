"""What is acknowledged is stored. A copy of the sessions folder stands for what a crash leaves."""

import asyncio
import contextlib
import os
import shutil
import threading

import pytest

from rho_fsm import Agent, Policy, external_tool, rules, tool
from rho_fsm.errors import SessionError
from rho_fsm.formats import records
from rho_fsm.peer import Hub, PeerError, wire
from rho_fsm.sessions import FileStore
from rho_fsm.testing import ScriptedProvider, call
from tests.peer.rig import FOREVER, Gate, Watcher, on_loop, served

MESSAGES = ["notify", "interrupt", "wake"]
STALL = ["so far", FOREVER]
sign = external_tool("sign", "Sign it.", {"type": "object"})


@tool(needs_approval=True)
async def risky() -> str:
    return "ran"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "sessions"


def crash(folder):
    return shutil.copytree(folder, folder.with_name("crashed"), ignore=lambda *_: ["server.lock"])


async def read_after_a_crash(folder):
    """The texts that the root's model is sent by the next server."""
    async with served(sessions=crash(folder), tools=[risky, sign]) as client:
        await client.submit("again")
        return [message.text for message in client.provider.requests[-1].messages]


def ignore(reply):
    """The client may leave before this reply comes."""
    reply.add_done_callback(lambda _: reply.cancelled() or reply.exception())


async def soon(reply, release):
    """Wait for a reply, and call `release` only if the reply is held back."""
    await asyncio.wait([reply], timeout=0.1)
    if not reply.done():
        release()
    return await reply


class Summaries:
    """A `summarize` hook that ends when it is opened."""

    def __init__(self):
        self.begun, self.open = asyncio.Event(), asyncio.Event()

    async def write(self, messages):
        self.begun.set()
        await self.open.wait()
        return "summary"


@contextlib.asynccontextmanager
async def own(folder, *script, turns=9, **settings):
    provider = ScriptedProvider(script, default="ok")
    policy = Policy(keep_recent_tokens=1, max_iterations=turns)
    agent = Agent("m", provider=provider, policy=policy, tools=[risky, sign], **settings)
    async with Hub(agent, sessions=folder, max_workers=1) as hub, Watcher.attach(hub) as client:
        yield client


@pytest.fixture
def on_ledger(folder, monkeypatch):
    """A server with a ledger, whose threads reach the session only while `free` is set."""
    free = threading.Event()
    free.set()

    def slowed(method):
        def wait_first(*arguments):
            if threading.current_thread() is not threading.main_thread():
                free.wait(30)
            return method(*arguments)

        return wait_first

    for name in ("lock", "append"):
        monkeypatch.setattr(FileStore, name, slowed(getattr(FileStore, name)))

    @contextlib.asynccontextmanager
    async def serve(*script, **settings):
        shared, ledger = [rules.at_most(9, "risky", scope="shared")], folder.with_name("ledger")
        async with own(folder, *script, rules=shared, ledger=ledger, **settings) as client:
            client.free = free
            try:
                yield client
            finally:
                free.set()

    return serve


@contextlib.contextmanager
def full_disk():
    def refuse(*_):
        raise SessionError("the disk is full")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileStore, "append", refuse)
        yield


@pytest.mark.parametrize("kind", MESSAGES)
@pytest.mark.parametrize("phase", ["idle", "streaming", "approval", "paused"])
@on_loop
async def test_a_message_outlasts_a_crash(folder, kind, phase):
    line, sign_of_phase = {
        "idle": ("ok", wire.AgentEnd),
        "streaming": (STALL, wire.MessageUpdate),
        "approval": (call("risky"), wire.ToolApprovalRequest),
        "paused": (call("sign"), wire.AgentEnd),
    }[phase]
    async with served(line, sessions=folder, tools=[risky, sign]) as client:
        ignore(client.submit("go"))
        await client.next(sign_of_phase)
        await getattr(client, kind)("keep me")
        assert (await read_after_a_crash(folder)).count("keep me") == 1


@pytest.mark.parametrize("kind", MESSAGES)
@on_loop
async def test_a_message_during_a_compaction_outlasts_a_crash(folder, kind):
    summaries = Summaries()
    async with own(folder, summarize=summaries.write) as client:
        await client.submit("go")
        ignore(client.compact())
        await summaries.begun.wait()
        await soon(getattr(client, kind)("keep me"), summaries.open.set)
        assert any("keep me" in text for text in await read_after_a_crash(folder))


@pytest.mark.parametrize("kind", MESSAGES)
@on_loop
async def test_a_message_during_a_slow_stop_outlasts_a_crash(folder, kind):
    gate = Gate()
    settings = {"tools": [gate.hold], "policy": {"stop_grace": 60}, "sessions": folder}
    async with served(call("hold"), **settings) as client:
        ignore(client.submit("go"))
        await client.next(wire.ToolExecutionStart)
        await client.cancel()
        await soon(getattr(client, kind)("keep me"), gate.open.set)
        read = await read_after_a_crash(folder)
        gate.open.set()
        assert read.count("keep me") == 1


@on_loop
async def test_an_agent_is_told_that_its_message_was_delivered_once_it_is_stored(folder):
    summaries, write = Summaries(), call("message", to="root", content="keep me")
    async with own(folder, "ok", write, summarize=summaries.write) as client:
        await client.define("w")
        await client.submit("go")
        ignore(client.compact())
        await summaries.begun.wait()
        await soon(client.submit("tell root", session="agent:w"), summaries.open.set)
        assert client.of(wire.ToolExecutionEnd, "agent:w")[0].output == "Delivered to root."
        assert any("keep me" in text for text in await read_after_a_crash(folder))


@on_loop
async def test_a_waiting_wake_does_not_wait_for_the_end_of_the_next_run(folder):
    summaries = Summaries()
    async with own(folder, "ok", call("risky"), summarize=summaries.write) as client:
        await client.submit("go")
        ignore(client.compact())
        ignore(client.submit("first"))
        await summaries.begun.wait()
        await soon(client.wake("keep me"), summaries.open.set)
        assert (await read_after_a_crash(folder)).count("keep me") == 1


@pytest.mark.parametrize("kind", MESSAGES)
@on_loop
async def test_a_message_behind_a_run_that_waits_for_its_ledger_outlasts_a_crash(
    folder, on_ledger, kind
):
    async with on_ledger(STALL) as client:
        client.free.clear()
        ignore(client.submit("go"))
        await soon(getattr(client, kind)("keep me"), client.free.set)
        assert (await read_after_a_crash(folder)).count("keep me") == 1


@on_loop
async def test_a_wake_whose_run_waits_for_its_ledger_outlasts_a_crash(folder, on_ledger):
    async with on_ledger() as client:
        client.free.clear()
        await soon(client.wake("keep me"), client.free.set)
        assert (await read_after_a_crash(folder)).count("keep me") == 1


@on_loop
async def test_a_wake_behind_a_result_that_waits_for_its_ledger_outlasts_a_crash(folder, on_ledger):
    async with on_ledger(call("sign"), STALL) as client:
        await client.submit("go")
        client.free.clear()
        ignore(client.give_result(client.of(wire.ToolResultRequest)[0].call_id, "signed"))
        await soon(client.wake("keep me"), client.free.set)
        assert (await read_after_a_crash(folder)).count("keep me") == 1


@pytest.mark.parametrize("kind", ["approve", "deny"])
@on_loop
async def test_a_decision_that_waits_for_the_ledger_outlasts_a_crash(folder, on_ledger, kind):
    async with on_ledger(call("risky")) as client:
        ignore(client.submit("go"))
        asked = await client.next(wire.ToolApprovalRequest)
        client.free.clear()
        await soon(getattr(client, kind)(asked.call_id), client.free.set)
        left = FileStore(crash(folder) / "root.jsonl").load()
        assert [d.approved for d in records.of_kind(records.Decided, left)] == [kind == "approve"]


@on_loop
async def test_a_wake_that_meets_the_last_write_of_a_run_begins_the_next(on_ledger):
    async with on_ledger(call("risky"), turns=1) as client:
        run = client.submit("go")
        asked = await client.next(wire.ToolApprovalRequest)
        await client.wake("unread")
        client.free.clear()
        denied = client.deny(asked.call_id)
        await soon(client.wake("next"), client.free.set)
        await asyncio.gather(run, denied, client.next(wire.AgentEnd, 2))
        assert sorted(await client.said()) == ["go", "next", "unread"]


@pytest.mark.parametrize("kind", [*MESSAGES, "approve", "deny"])
@on_loop
async def test_what_a_run_cannot_store_is_refused_and_not_announced(folder, kind):
    async with served(call("risky"), sessions=folder, tools=[risky]) as client:
        run = client.submit("go")
        asked = await client.next(wire.ToolApprovalRequest)
        with full_disk(), pytest.raises(PeerError, match="the disk is full") as refusal:
            await getattr(client, kind)("mine" if kind in MESSAGES else asked.call_id)
        assert await run == wire.Stopped("error") and not client.of(wire.MessageReceived)
        await client.submit("again")
        # The sender may send a refused message again, so it must know if this one still counts.
        is_kept = "mine" in await client.said()
        assert is_kept == ("waits in memory" in str(refusal.value)) == (kind == "notify")


@on_loop
async def test_a_wake_that_cannot_begin_its_run_is_refused(folder):
    async with served(sessions=folder) as client:
        with full_disk(), pytest.raises(PeerError, match="the disk is full"):
            await client.wake("mine")
        await client.submit("again")
        assert await client.said() == ["again"]


@on_loop
async def test_a_message_outlasts_a_crash_after_any_write_of_a_cancelled_run(folder, monkeypatch):
    crashes = []

    def append(store, entries, real=FileStore.append):
        real(store, entries)
        crashes.append(crash(folder).rename(folder.with_name(str(len(crashes)))))

    async with served(STALL, sessions=folder) as client:
        run = client.submit("go")
        await client.next(wire.MessageUpdate)
        with monkeypatch.context() as patch:
            patch.setattr(FileStore, "append", append)
            await client.wake("keep me")
            await client.cancel()
            await run
    assert len(crashes) > 1
    for each in crashes:
        async with served(sessions=each) as client:
            await client.submit("again")
            assert (await client.said()).count("keep me") == 1


@on_loop
async def test_a_message_from_before_a_crash_outlasts_a_cancelled_run(folder):
    tools = [risky, sign]
    async with served([call("sign"), call("risky")], sessions=folder, tools=tools) as client:
        ignore(client.submit("go"))
        await client.next(wire.ToolApprovalRequest)
        await client.wake("keep me")
        left = crash(folder)
    async with served(STALL, sessions=left, tools=tools) as client:
        run = client.give_result((await client.next(wire.ToolResultRequest)).call_id, "signed")
        await client.next(wire.ToolExecutionEnd)
        await client.cancel()
        await run
        assert await client.said() == ["go", "keep me"]


@pytest.mark.parametrize("kind", MESSAGES)
@on_loop
async def test_a_message_to_an_idle_session_is_synced(folder, kind, monkeypatch):
    log, synced = folder / "root.jsonl", []

    def note(descriptor):
        if os.path.samestat(os.fstat(descriptor), log.stat()):
            synced.append(log.read_text())

    async with served(sessions=folder) as client:
        monkeypatch.setattr(os, "fsync", note)
        await getattr(client, kind)("keep me")
        assert any("keep me" in text for text in synced)


@pytest.mark.posix  # Windows cannot sync a folder.
@on_loop
async def test_the_name_of_a_new_profile_is_synced(folder, monkeypatch):
    workers, listed = folder / "workers", []

    def note(descriptor):
        if os.path.samestat(os.fstat(descriptor), workers.stat()):
            listed.extend(os.listdir(workers))

    async with served(sessions=folder) as client:
        monkeypatch.setattr(os, "fsync", note)
        await client.define("w")
        assert listed == ["w.json"]
