"""A real `rho-fsm serve` process, against a scripted model server."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from rho_fsm.peer import Client, PeerError, wire
from tests.peer.rig import SERVE, Line, dial, on_loop, on_stdio, process, request
from tests.support.server import Call, Fail, Say, Server

DOCS = Path(__file__).parents[2] / "docs"
STALL = Say(["so ", "far"], stall=2)
ENVELOPE = {"v", "id", "reply_to", "session", "type"}
VARIANTS = {
    "agent_start": "",
    "turn_start": "",
    "message_start": "message",
    "message_update": "message",
    "message_end": "message",
    "tool_execution_start": "call_id name",
    "tool_execution_update": "call_id name partial",
    "tool_execution_end": "call_id name output is_error diff path duration_ms outcome cause",
    "turn_end": "message",
    "compaction": "summarized kept",
    "compaction_skipped": "reason",
    "retrying": "attempt max reason",
    "message_received": "from content",
    "error": "message",
    "ack": "",
    "stopped": "stop_reason",
    "side_answer": "text usage",
    "history": "messages",
    "sessions": "sessions",
    "spawned": "worker",
    "todo": "todos",
    "agent_end": "",
}


@pytest.mark.posix
def test_one_conversation_shows_all_22_variants_with_their_fields(tmp_path):
    calls = [
        Call("write", {"path": "a.txt", "content": "hi\n"}),
        Call("bash", {"command": "cat a.txt"}),
        Call("todo", {"todos": [{"content": "a", "status": "pending"}]}),
    ]
    script = [
        Fail(503, headers={"retry-after": "0"}),
        Say(calls=calls),
        Say("word " * 3000, usage=(9000, 3000)),
        "aside",
        Fail(403, "no summary"),
        Fail(403, "no answer"),
        "a summary",
    ]
    options = ["--tools", "write,bash,todo", "--yes", "--cwd", tmp_path, "--context-window", 8000]
    with Server(*script) as server, on_stdio(server, *options) as line:
        assert line.ask("submit", text="go")["stop_reason"] == "stop"
        assert line.ask("define")["worker"] == "agent:w1"
        line.ask("follow_up", content="hello", session="agent:w1", sender="root")
        line.wait(type="agent_end", session="agent:w1")
        assert line.ask("submit", text="again")["stop_reason"] == "error"
        assert line.ask("compact")["type"] == "compaction"
        server.script.append("aside")
        for kind in ("side_ask", "get_history", "list_sessions"):
            line.ask(kind, text="?")
        line.child.stdin.close()
        assert line.child.wait() == 0 and not line.child.stderr.read()

    seen = {}
    for frame in line.frames:
        seen.setdefault(frame["type"], set()).update(frame.keys() - ENVELOPE)
        assert None not in frame.values()
    assert len(seen) == 22
    assert seen == {name: set(fields.split()) for name, fields in VARIANTS.items()}
    assert [frame["id"] for frame in line.frames] == list(range(1, len(line.frames) + 1))
    replies = [frame["reply_to"] for frame in line.frames if "reply_to" in frame]
    assert replies == list(range(1, line.last_id + 1))


@pytest.mark.posix
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_the_node_client_submits_steers_and_cancels():
    client, steered = DOCS / "examples" / "client.mjs", threading.Event()
    assert "(examples/client.mjs)" in (DOCS / "protocol.md").read_text()
    poem = Say(["Roses ", "are red"], stall=2, until=steered)
    with Server(poem, "Violets are blue", STALL) as server:
        with process("--base-url", server.base_url(), command=["node", client, *SERVE]) as node:
            assert any(b"steered" in line for line in node.stdout)
            steered.set()
            output = node.stdout.read().decode()
            assert node.wait() == 0
        assert server.requests[1].body["messages"][-1]["content"] == "Make it rhyme."
    assert "first run: stop" in output and "second run: aborted" in output


@pytest.mark.slow
def test_requests_read_from_a_file_are_answered_into_a_file(tmp_path):
    asks = [request(1, "submit", text="a"), request(2, "submit", text="b")]
    asks += [request(3, "define"), request(4, "wake", content="c", session="agent:w1")]
    (source := tmp_path / "in").write_bytes(b"".join(asks).rstrip())
    with Server(default=STALL) as server, source.open() as stdin:
        command = [*SERVE, "--base-url", server.base_url()]
        with (tmp_path / "out").open("w") as stdout:
            done = subprocess.run(command, stdin=stdin, stdout=stdout)
    frames = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    replies = {
        frame["reply_to"]: frame.get("stop_reason") for frame in frames if "reply_to" in frame
    }
    assert done.returncode == 0 and replies == {1: "aborted", 2: "aborted", 3: None, 4: None}
    assert {f["session"] for f in frames if f["type"] == "agent_end"} == {"root", "agent:w1"}


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_stops_the_runs_cleanly(tmp_path, socket_path, number, status):
    with Server(STALL) as server:
        options = ["--base-url", server.base_url(), "--sessions", tmp_path]
        with process(*options, "--socket", socket_path) as child:
            assert b"listening" in child.stderr.readline()
            with dial(socket_path) as connection, connection.makefile("wb") as sink:
                line = Line(connection.makefile("rb"), sink)
                run = line.send("submit", text="go")
                line.wait(type="message_update")
                with process(*options) as second:
                    assert second.wait() == 2 and b"another server" in second.stderr.read()
                child.send_signal(number)
                assert line.wait(reply_to=run)["stop_reason"] == "aborted"
                assert child.wait() == status and not child.stderr.read()
        assert not socket_path.exists()
        with on_stdio(server, "--sessions", tmp_path) as line:
            assert line.ask("get_history")["messages"][1]["stop_reason"] == "aborted"
            line.child.send_signal(number)
            assert line.child.wait() == status


@pytest.mark.slow
@pytest.mark.posix
def test_stdio_may_be_a_terminal():
    ours, theirs = os.openpty()
    with Server() as server, open(ours, "r+b", buffering=0) as terminal:
        with process("--base-url", server.base_url(), stdin=theirs, stdout=theirs) as child:
            terminal.write(request(1, "cancel"))
            assert any(b'"ack"' in line for line in terminal)
            terminal.write(b"\x04")
            assert child.wait() == 0
        assert os.get_blocking(theirs)
    os.close(theirs)


NOISY = """
import subprocess, sys
from rho_fsm.cli import main
from rho_fsm.peer._session import Session
handle = Session.handle
def noisy(*arguments):
    print("from print")
    subprocess.run([sys.executable, "-c", "print('from a child', open(0).read(), sep='')"])
    return handle(*arguments)
Session.handle = noisy
main()
"""


@pytest.mark.slow
def test_nothing_but_frames_reaches_stdout():
    command = [sys.executable, "-c", NOISY, "serve"]
    with Server() as server, on_stdio(server, command=command) as line:
        assert line.ask("cancel")["type"] == "ack"
        line.child.stdin.close()
        assert line.child.wait() == 0
        assert {b"from print", b"from a child"} == set(line.child.stderr.read().splitlines())


@pytest.mark.slow
def test_a_host_that_stops_reading_or_leaves_ends_the_server():
    with Server() as server:
        with process("--base-url", server.base_url()) as child:
            child.stdin.write(request(1, "notify", content="x" * 2**20))
            child.stdin.write(b"".join(request(n, "get_history") for n in range(2, 100)))
            child.stdin.flush()
            assert child.wait() == 1 and b"stopped reading" in child.stderr.read()
        with process("--base-url", server.base_url()) as child:
            child.stdout.close()
            child.stdin.write(request(1, "cancel"))
            child.stdin.flush()
            assert child.wait() == 0 and not child.stderr.read()


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("events", ["peer", "native"])
def test_a_slow_host_misses_some_of_a_tools_progress_and_is_told_so(events, tmp_path):
    flood = Call("bash", {"command": "yes | head -c 50000000; echo the end; touch printed"})
    options = ["--tools", "bash", "--yes", "--cwd", tmp_path, "--events", events]
    with (
        Server(Say(calls=[flood]), "Done") as server,
        process("--base-url", server.base_url(), *options) as child,
    ):
        child.stdin.write(request(1, "submit", text="go"))
        child.stdin.flush()
        frames = []
        for line in child.stdout:
            frames.append(json.loads(line))
            if "reply_to" in frames[-1]:
                break
            time.sleep(0.001 if (tmp_path / "printed").exists() else 0.05)
        child.stdin.close()
        assert child.wait() == 0
    [end] = [f for f in frames if f.get("event", f)["type"] == "tool_execution_end"]
    assert frames[-1]["stop_reason"] == "stop" and "the end" in json.dumps(end)
    assert sum(frame.get("skipped", 0) for frame in frames) > 0


@pytest.mark.slow
def test_a_host_that_reads_may_ask_for_much_at_once():
    with Server() as server, on_stdio(server) as line:
        line.ask("notify", content="x" * 2**21)
        for asked in [line.send("get_history") for _ in range(50)]:
            assert line.wait(reply_to=asked)["type"] == "history"


@pytest.mark.slow
@on_loop
async def test_the_servers_key_goes_only_to_its_own_address(monkeypatch):
    monkeypatch.setenv("RHO_API_KEY", "the-servers-key")
    with Server(default="hi") as home, Server(default="hi") as away:
        async with Client.spawn("--base-url", home.base_url()) as client:
            for worker in [{}, {"api_key": "own"}, {"base_url": away.base_url()}]:
                spawned = await client.define(**worker)
                assert await client.submit("go", session=spawned.worker) == wire.Stopped("stop")
        with pytest.raises(PeerError, match="closed"):
            await client.cancel()
    keys = [each.headers.get("authorization") for each in home.requests + away.requests]
    assert keys == ["Bearer the-servers-key", "Bearer own", None]


@pytest.mark.slow
def test_200_workers_run_at_once_and_each_stream_is_in_order():
    everyone = threading.Barrier(200)

    def answer(received):
        everyone.wait(60)
        name = received.body["messages"][-1]["content"]
        return Say([f"{name}.{n} " for n in range(50)], gap=0.005)

    with Server(default=answer) as server, on_stdio(server) as line:
        workers = [line.ask("define")["worker"] for _ in range(200)]
        runs = [line.send("submit", session=worker, text=worker) for worker in workers]
        assert {line.wait(reply_to=run)["stop_reason"] for run in runs} == {"stop"}

    opening = ["agent_start", "turn_start", "message_start", "message_end", "message_start"]
    closing = ["message_end", "turn_end", "agent_end", "stopped"]
    for worker in workers:
        frames = [frame for frame in line.frames if frame["session"] == worker]
        updates = ["message_update"] * max(len(frames) - 9, 1)
        assert [frame["type"] for frame in frames] == opening + updates + closing
        texts = [frame["message"]["content"][0]["text"] for frame in frames[5:-3]]
        assert all(later.startswith(text) for text, later in itertools.pairwise(texts))
        assert texts[-1] == "".join(f"{worker}.{n} " for n in range(50))


@pytest.mark.slow
@pytest.mark.parametrize(("delta", "gap"), [("word ", 0), ("word ", 0.0005), ("x", 0.0005)])
def test_a_reply_of_20000_deltas_costs_under_20_times_its_size(delta, gap):
    with Server(Say([delta] * 20_000, gap=gap)) as server, on_stdio(server) as line:
        line.ask("submit", text="go")
    size = 20_000 * len(delta)
    print(f"{line.bytes / size:.1f} times its size")
    assert line.wait(type="turn_end")["message"]["content"][0]["text"] == delta * 20_000
    assert line.bytes < 20 * size
