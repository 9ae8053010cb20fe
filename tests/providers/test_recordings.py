import json
from pathlib import Path

import pytest

from rho_fsm.messages import AssistantMessage
from rho_fsm.providers._sse import Splitter
from tests.providers.rig import ask, playing
from tests.support.server import APIS, Raw, Server

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "recordings"
STREAMS = [path for api in (*APIS, "hosted/*") for path in sorted(FOLDER.glob(f"{api}/*.sse"))]
BREAKS = {("\n\n", "HostedCall"), ("\n\n", "Thinking")}

pytestmark = [
    pytest.mark.skipif(not STREAMS, reason="the recordings are not beside the checkout"),
    pytest.mark.parametrize("path", STREAMS, ids=lambda path: f"{path.parent.name}/{path.stem}"),
]


def check(outcome, path):
    expected = json.loads(path.with_suffix(".expected.json").read_text(encoding="utf-8"))
    usage = (outcome.reply or outcome.error).usage
    stop = "toolUse" if outcome.calls else "stop"
    text = outcome.said("text")
    if outcome.reply and outcome.reply.unfinished:
        stop = "paused"
    if outcome.reply and AssistantMessage(outcome.reply.content).hosted_calls:
        # We put a blank line between the texts on the two sides of a hosted call.
        texts = [getattr(block, "text", "") for block in outcome.reply.content]
        kinds = [type(block).__name__ for block in outcome.reply.content]
        text = "".join(t for t, k in zip(texts, ["", *kinds], strict=False) if (t, k) not in BREAKS)
    if path.stem == "openai-mcp-approval":  # Nobody here can give that answer, so the run fails.
        assert "mcp_approval_request" in str(outcome.error) and outcome.error.kind == "fatal"
        expected["stop"] = "error"
    assert {
        "text": text,
        "thinking": outcome.said("thinking"),
        "tool_calls": [{"name": name, "arguments": value} for name, value in outcome.calls],
        "stop": "error" if outcome.error else "length" if outcome.reply.truncated else stop,
        "usage": {"input": usage.input, "output": usage.output, "cacheRead": usage.cache_read},
    } == expected


def test_a_whole_recording_gives_its_result_over_http(path):
    if path.parent.name == "gemini":  # The test server does not speak it.
        return check(ask(playing("gemini", [path.read_bytes()])), path)
    with Server(Raw([path.read_bytes()])) as server:
        check(ask(server.provider(path.parent.name)), path)


def test_a_byte_at_a_time_gives_the_same(path):
    data = path.read_bytes()
    check(ask(playing(path.parent.name, [data[i : i + 1] for i in range(len(data))])), path)


@pytest.mark.slow
def test_a_split_at_any_byte_gives_the_same_events(path):
    """Only the splitter sees where a chunk ends: the readers get its events."""
    data = path.read_bytes()
    whole = Splitter().feed(data := data + b"\n\n")  # One recording lacks its last blank line.
    assert whole
    for at in range(0, len(data), 97 if "hosted" in path.parts and len(data) > 10_000 else 1):
        splitter = Splitter()
        assert splitter.feed(data[:at]) + splitter.feed(data[at:]) == whole, at
