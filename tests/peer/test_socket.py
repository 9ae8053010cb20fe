"""Several clients, some of them faulty, on one socket."""

import asyncio
import json
import socket
import stat

import pytest

from rho_fsm.errors import ConfigError
from rho_fsm.peer import _limits, wire
from rho_fsm.testing import call
from tests.peer.rig import Gate, Watcher, dial, on_loop, request, served, until

pytestmark = pytest.mark.posix


async def exchange(path, data):
    """Send `data`, end the input, and read to the end."""
    reader, writer = await asyncio.open_unix_connection(path)
    writer.write(data)
    writer.write_eof()
    frames = [json.loads(line) for line in (await reader.read()).splitlines()]
    writer.close()
    return frames


BAD = [
    (b"nonsense", None, "not JSON"),
    (b"\xff\xfe", None, "not JSON"),
    (b"[" * 100_000, None, "not JSON"),
    (b"[1]", None, "object"),
    (b'{"v":1,"id":7,"type":"submit","text":"cut', 7, "not JSON"),
    (b'{"v":1,"session":"root","type":"cancel"}', None, "`id`"),
    (b'{"v":1,"id":7,"type":"cancel"}', 7, "`session`"),
    (b'{"v":1,"id":7,"session":"root"}', 7, "`type`"),
    (request(True, "cancel"), None, "`id`"),
    (request(7, "cancel", v=2), 7, "`v`"),
    (request(7, "cancel", v=True), 7, "`v`"),
    (request(7, "submit"), 7, "`text`"),
    (request(7, "submit", text=5), 7, "text"),
    (request(7, "submit", text=" "), 7, "not blank"),
    (request(7, "set_plan_mode", on="yes"), 7, "bool"),
    (request(7, "cancel", session="agent:none"), 7, "no session"),
    (request(7, "cancel", session=[]), 7, "address"),
    (request(7, "notify", content="x", sender="a]\nb"), 7, "address"),
    (request(7, "define", base_url="no address"), 7, "base_url"),
    (request(7, "define", api_key="k"), 7, "base_url"),
    (request(7, "submit", text="x" * _limits.FRAME_BYTES), 7, "at most"),
    (b'{"text":"%b","id":7}' % (b"x" * (_limits.FRAME_BYTES + 99_999)), 7, "at most"),
]


@on_loop
async def test_bad_frames_get_an_error_and_the_server_goes_on(socket_path):
    async with served() as client, client.hub.listen(socket_path):
        lines = b"".join(line + b"\n" for line, _, _ in BAD)
        *errors, last = await exchange(socket_path, lines + request(8, "from_the_future"))
        for error, (_, reply_to, words) in zip(errors, BAD, strict=True):
            assert (error["type"], error.get("reply_to")) == ("error", reply_to)
            assert words in error["message"]
        assert last == {"v": 1, "id": len(BAD) + 1, "reply_to": 8, "session": "root", "type": "ack"}
        assert not client.seen


@on_loop
async def test_a_client_that_has_finished_speaking_still_gets_its_replies(socket_path):
    data = (
        b"\xef\xbb\xbf" + request(1, "steer", content="a") + b" \n" + request(2, "submit", text="b")
    )
    async with served() as client, client.hub.listen(socket_path):
        frames = await exchange(socket_path, data.replace(b"\n", b"\r\n").rstrip())
        assert [frame["type"] for frame in frames if "reply_to" in frame] == ["ack", "stopped"]
        await client.next(wire.AgentEnd)
        assert not client.of(wire.Ack | wire.Stopped)


@on_loop
async def test_a_run_outlives_the_client_that_began_it(socket_path):
    gate = Gate()
    async with served(call("hold"), tools=[gate.hold]) as client, client.hub.listen(socket_path):
        with dial(socket_path) as leaver:
            leaver.sendall(request(1, "submit", text="go"))
            await client.next(wire.ToolExecutionStart)
        gate.open.set()
        assert (await client.next(wire.TurnEnd, 2)).message.stop_reason == "stop"


@on_loop
async def test_a_client_that_stops_reading_is_dropped_and_told_why(socket_path, monkeypatch):
    monkeypatch.setattr(_limits, "BACKLOG_BYTES", 2**20)
    monkeypatch.setattr(_limits, "LINGER_SECONDS", 60)
    async with served(default="x" * 100_000) as client, client.hub.listen(socket_path):
        deaf = dial(socket_path)
        for _ in range(20):
            assert await client.submit("go") == wire.Stopped("stop")
        with deaf, deaf.makefile("rb") as file:
            data = await asyncio.to_thread(file.read)
        frames = [json.loads(line) for line in data.splitlines()]
        assert len(data) < 2**20 and "not read" in frames[-1]["message"]
        assert len((await client.get_history()).messages) == 40  # One large frame is no backlog.


@on_loop
async def test_a_client_that_is_behind_misses_only_updates(monkeypatch):
    monkeypatch.setattr(_limits, "BEHIND_BYTES", -1)
    async with served("a b") as client:
        await client.submit("go")
        assert not client.of(wire.MessageUpdate)
        assert client.of(wire.MessageEnd)[1].message.content == [wire.Text("a b")]


@on_loop
async def test_closing_does_not_wait_for_a_client_that_reads_nothing(socket_path, monkeypatch):
    monkeypatch.setattr(_limits, "LINGER_SECONDS", 0.01)
    async with served("x" * 500_000) as client, client.hub.listen(socket_path):
        with dial(socket_path):
            await until(lambda: len(client.hub._connections) == 2)
            await client.submit("go")
            await client.hub.aclose()
            assert not client.hub._connections


@on_loop
async def test_clients_are_limited(socket_path, monkeypatch):
    monkeypatch.setattr(_limits, "CLIENTS", 1)
    monkeypatch.setattr(_limits, "SLOT_SECONDS", 0.05)
    async with served() as client, client.hub.listen(socket_path):
        await client.list_sessions()
        async with Watcher.connect(socket_path) as extra:
            assert "1 clients" in (await extra.next(wire.Error)).message


@pytest.mark.parametrize("ends_input_first", [False, True])
@on_loop
async def test_clients_that_left_during_a_silent_run_hold_no_slot(
    socket_path, monkeypatch, ends_input_first
):
    monkeypatch.setattr(_limits, "SLOT_SECONDS", 30)  # A busy machine is slow to serve them all.
    gate = Gate()
    async with served(call("hold"), tools=[gate.hold]) as client, client.hub.listen(socket_path):
        first = client.submit("go")
        await client.next(wire.ToolExecutionStart)
        leavers = [dial(socket_path) for _ in range(_limits.CLIENTS - 1)]
        for leaver in leavers:
            leaver.sendall(request(1, "submit", text="later"))
            if ends_input_first:
                leaver.shutdown(socket.SHUT_WR)
        if ends_input_first:
            connections = client.hub._connections
            await until(lambda: sum(not each.input_open for each in connections) == len(leavers))
        for leaver in leavers:
            leaver.close()
        async with Watcher.connect(socket_path) as newcomer:
            assert len((await newcomer.list_sessions()).sessions) == 1
        await until(lambda: len(client.hub._connections) == 1)
        assert not first.done()
        gate.open.set()
        await first


@on_loop
async def test_only_a_dead_servers_socket_is_replaced(socket_path):
    async def refused(why, path=socket_path):
        with pytest.raises(ConfigError, match=why):
            async with client.hub.listen(path):
                pass

    async with served() as client:
        socket_path.write_text("mine")
        await refused("not a socket")
        assert socket_path.read_text() == "mine"
        socket_path.unlink()
        await refused("too long", socket_path.with_name("x" * 200))
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(str(socket_path))
        async with client.hub.listen(socket_path):
            assert stat.S_IMODE(socket_path.stat().st_mode) == 0o600
            await refused("another server")
            async with Watcher.connect(socket_path) as second:
                assert await second.submit("go") == wire.Stopped("stop")
        assert not socket_path.exists()
