"""A real model behind a real llama.cpp server, through each adapter."""

import os
import pty
import subprocess
import sys
import termios
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from rho_fsm import Agent, Policy, RunError
from tests.providers.rig import every_api
from tests.support.llama import serving

pytestmark = pytest.mark.slow


def watched(llama, api, policy=None, **options):
    policy = Policy(**{"max_output_tokens": 48, "max_retries": 0} | (policy or {}))
    agent = Agent("smol", provider=llama.provider(api), policy=policy, **options)
    events = []
    agent.subscribe(lambda session_id, event: events.append(event))
    return agent, events


def of_type(events, name):
    return [event for event in events if event.type == name]


@every_api
def test_an_answer_is_streamed(llama, api):
    agent, events = watched(llama, api)
    result = agent.run_sync("What is the capital of France?")
    deltas = [event.delta for event in of_type(events, "message_update")]
    assert "Paris" in result.text
    assert len(deltas) > 1
    assert "".join(deltas) == result.text
    assert result.usage.total > result.usage.output > 0


@every_api
def test_a_tool_is_called_and_its_result_is_used(llama, api):
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        # Left to itself, a model this small calls the tool again and again.
        agent.set_tools([])
        return "17 degrees and sunny"

    system = "You are a weather assistant. Always call a function first."
    agent, _ = watched(llama, api, tools=[get_weather], system=system)
    agent.run_sync("What is the weather in Paris?")
    assert asked == ["Paris"]
    assert "17" in agent.run_sync("Is it warm? Tell me the temperature in one sentence.").text


@every_api
def test_a_session_goes_on_after_a_text_only_model_refuses_an_image(llama, api):
    agent, _ = watched(llama, api)
    with pytest.raises(RunError, match="has an image attached"):
        agent.run_sync("What is this?", images=[b"\x89PNG\r\n\x1a\n"])
    assert agent.run_sync("Say OK.").text


@pytest.fixture(scope="module")
def cramped(gguf_file):
    with serving(gguf_file, 512) as server:
        yield server


@every_api
def test_a_real_overflow_is_compacted_and_retried(cramped, api):
    agent, events = watched(cramped, api, {"max_output_tokens": 24})
    filler = "The river bends twice before it meets the sea. "  # Ten tokens.
    agent.run_sync(filler * 24 + "Say OK.")
    result = agent.run_sync(filler * 26 + "What is the capital of France?")
    assert [event.reason for event in of_type(events, "compaction_start")] == ["overflow"]
    assert len(of_type(events, "compaction")) == 1
    assert (result.reason, bool(result.text)) == ("done", True)


LOCAL_PROGRAM = """
import sys
from rho_fsm import Agent, Policy, RunError
from rho_fsm.providers import _local

for name in sys.argv[1:]:
    agent = Agent(f"local:{name}", policy=Policy(max_output_tokens=12))
    print("Paris" in agent.run_sync("What is the capital of France?").text)
print(len(_local._servers))
"""


def test_a_local_model_is_loaded_once_and_says_nothing_of_its_own(gguf_file, tmp_path):
    # The same file again, as Hugging Face's cache would hold it after a download.
    repository, commit = tmp_path / "models--owner--repo", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "model.gguf").symlink_to(Path(gguf_file))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", LOCAL_PROGRAM, gguf_file, "owner/repo/model.gguf"],
        env=os.environ | offline,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", ["True", "True", "1"])


def test_a_model_is_downloaded_with_a_progress_bar(gguf_file, tmp_path):
    class Hub(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(gguf_file) if path == "/owner/repo/resolve/main/model.gguf" else ""

        def end_headers(self):
            self.send_header("x-repo-commit", "0" * 40)
            self.send_header("etag", '"1"')
            super().end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        own = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (24, 100))
        done = subprocess.run(
            [sys.executable, "-c", LOCAL_PROGRAM, "owner/repo/model.gguf"],
            env=os.environ | own,
            stdout=subprocess.PIPE,
            stderr=terminal,
        )
        hub.shutdown()
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert (done.stdout.split(), b"%|" in shown.read(4096)) == ([b"True", b"1"], True)
