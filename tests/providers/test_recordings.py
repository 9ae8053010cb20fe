import json
from pathlib import Path

import pytest

from rho_fsm.providers._sse import Splitter
from tests.providers.rig import ask, playing
from tests.support.server import APIS, Raw, Server

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "recordings"
STREAMS = [path for api in APIS for path in sorted((FOLDER / api).glob("*.sse"))]

pytestmark = [
    pytest.mark.skipif(not STREAMS, reason="the recordings are not beside the checkout"),
    pytest.mark.parametrize("path", STREAMS, ids=lambda path: f"{path.parent.name}/{path.stem}"),
]


def check(outcome, path):
    expected = json.loads(path.with_suffix(".expected.json").read_text(encoding="utf-8"))
    usage = (outcome.reply or outcome.error).usage
    stop = "toolUse" if outcome.calls else "stop"
    assert {
        "text": outcome.said("text"),
        "thinking": outcome.said("thinking"),
        "tool_calls": [{"name": name, "arguments": value} for name, value in outcome.calls],
        "stop": "error" if outcome.error else "length" if outcome.reply.truncated else stop,
        "usage": {"input": usage.input, "output": usage.output, "cacheRead": usage.cache_read},
    } == expected


def test_a_whole_recording_gives_its_result_over_http(path):
    with Server(Raw([path.read_bytes()])) as server:
        check(ask(server.provider(path.parent.name)), path)


def test_a_byte_at_a_time_gives_the_same(path):
    data = path.read_bytes()
    check(ask(playing(path.parent.name, [data[i : i + 1] for i in range(len(data))])), path)


@pytest.mark.slow
def test_a_split_at_any_byte_gives_the_same_events(path):
    """Only the splitter sees where a chunk ends: the readers get its events."""
    data = path.read_bytes()
    whole = Splitter().feed(data)
    assert whole
    for at in range(len(data)):
        splitter = Splitter()
        assert splitter.feed(data[:at]) + splitter.feed(data[at:]) == whole, at
