"""Servers on loopback, the official clients in Node, and the bodies that they post."""

import contextlib
import io
import json
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from rho_fsm.verify import check_trace


def clients_folder():
    if not (os.environ.get("RHO_WEB_CLIENTS") and shutil.which("node")):
        pytest.skip("needs node, and RHO_WEB_CLIENTS set to a folder that .ci/web-clients filled")
    return Path(os.environ["RHO_WEB_CLIENTS"])


def in_node(task, given):
    """What the function `task` of clients.mjs returns."""
    command = ["node", Path(__file__).with_name("clients.mjs"), clients_folder(), task]
    done = subprocess.run(
        command, input=json.dumps(given), capture_output=True, encoding="utf-8", timeout=240
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def serving(app):
    """The URL of a real uvicorn that serves `app`, and the server."""
    uvicorn = pytest.importorskip("uvicorn")
    # Otherwise the server may close an idle connection just as a client reuses it.
    server = uvicorn.Server(
        uvicorn.Config(app, timeout_keep_alive=600, log_config=None, lifespan="off", ws="none")
    )
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", server
        finally:
            server.should_exit = True
            thread.join(30)


def events_in(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def as_lines(events):
    return io.BytesIO("".join(json.dumps(event) + "\n" for event in events).encode())


def violations(events, **options):
    return [(v.line, v.invariant) for v in check_trace(as_lines(events), **options).violations]


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def user(text, id="u1"):
    return {"id": id, "role": "user", "content": text}


def run_input(*messages, thread="t", run="r1", **more):
    return {"threadId": thread, "runId": run, "messages": list(messages), **more}


def ui_user(text, id="u1"):
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}


def chat_input(*messages, thread="t", **more):
    return {"id": thread, "messages": list(messages), "trigger": "submit-message", **more}
