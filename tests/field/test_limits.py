import os
import subprocess
import sys
from itertools import chain, count, repeat

import pytest

from rho_fsm import limits
from tests.field.rig import scene
from tests.support.server import Call, Raw, Say, Server
from tests.support.wire import chunk, sse

pytestmark = pytest.mark.slow
PIECE = "x" * 2**16


def endless(**delta):
    return Raw(repeat(sse(chunk(**delta))))


def fragment(index, **function):
    return {"tool_calls": [{"index": index, "id": f"call_{index}", "function": function}]}


CASES = {
    "event": ("run", Raw(chain([b"data: "], repeat(PIECE.encode()))), "event"),
    "text": ("run", endless(content=PIECE), f"{limits.REPLY_CHARS} characters"),
    "arguments": ("run", endless(**fragment(0, arguments=PIECE)), "characters"),
    "calls": ("run", Raw(sse(chunk(**fragment(n, name="f"))) for n in count()), "tool calls"),
    "nested arguments": ("run", Say(calls=[Call("nested", '{"a":' * 10**5)]), "100 levels"),
    "nested result": ("run", Say(calls=[Call("nested")]), f"{limits.JSON_DEPTH} levels"),
    "queue": ("queue", "Unused", "queue is full"),
    "backlog": ("slow_reader", endless(content="x"), f"at {limits.STREAM_BACKLOG + 1} events"),
}


def under_caps(use, reply, session):
    with Server(reply, "Done") as server:
        command = [sys.executable, "-m", "tests.field.capped", use, server.base_url(), session]
        child = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (child.returncode, child.stderr) == (0, "")
    print(child.stdout[-400:])
    return child.stdout


@pytest.mark.parametrize("case", CASES)
def test_input_past_a_limit_gets_a_clear_answer_under_caps(case, tmp_path):
    use, reply, answer = CASES[case]
    assert answer in under_caps(use, reply, tmp_path / "chat.jsonl")


def test_a_session_line_past_its_limit_is_refused_under_caps(tmp_path):
    with scene("Hi", session=(path := tmp_path / "chat.jsonl")) as s:
        s.run()
    os.truncate(path, 2**31)
    assert "line 4" in under_caps("run", "Unused", path)
    assert path.stat().st_size == 2**31
    path.unlink()
