import asyncio
import doctest
import json
import re
import runpy
import shlex
import socket
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import httpx
import pytest

from rho_fsm import Agent
from rho_fsm.sessions import FileStore
from rho_fsm.testing import ScriptedProvider, assert_valid, call

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = DOCS / "examples"


def blocks_of(page):
    """Each block's language and text, in order."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_the_tutorial_goes_as_it_says_when_it_is_followed_step_by_step(tmp_path):
    shop, source = tmp_path / "shop.py", ""

    def run(command):
        program, *arguments = shlex.split(command)
        command = [sys.executable, "-m", program.replace("-", "_"), *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)

    for language, text in blocks_of("tutorial.md"):
        if language == "python":
            is_rules = text.startswith("RULES")
            source = source.replace("RULES = []\n", text) if is_rules else f"{source}\n{text}"
            shop.write_text(source)
            names = runpy.run_path(str(shop))
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(text, names, "tutorial", None, 0)
            assert doctest.DocTestRunner().run(example, clear_globs=False).failed == 0
            names = example.globs
        elif not text.startswith("$ pip"):
            done = run(text.removeprefix("$ "))
            assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs an example as a script, and gives the names that it defines."""
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_each_specialist_of_the_handoff_has_only_its_own_tools(run_example):
    recipes = run_example("handoff.py")
    model = recipes["model"]
    model.requests.clear()
    model.script += [call("hand_over", to="billing"), call("hand_over", to="triage")]
    recipes["open_desk"]("other.jsonl").run_sync("Hello.")
    recipes["open_desk"]("other.jsonl").run_sync("Hello again.")
    assert [len(request.tools) for request in model.requests] == [1, 2, 1, 1]


def test_the_webhook_waits_for_a_busy_session_and_outlasts_a_new_message(run_example):
    recipes = run_example("webhook.py")
    chat, reviews = uuid.uuid4(), recipes["reviews"]
    reviews.clear()
    recipes["model"].script.append(call("refund", order=8))
    for text in ("Refund order 8.", "Any news?"):
        asyncio.run(recipes["on_message"](chat, text))
    (ticket,) = reviews

    def deliver():
        return asyncio.run(recipes["on_webhook"](ticket, True, "lead"))

    (other_writer := FileStore(f"{chat}.jsonl")).lock()
    assert deliver() == 503
    other_writer.unlock()
    assert [deliver(), deliver()] == [200, 409]
    told = [message.text for message in recipes["model"].requests[-1].messages]
    assert told[-2:] == ["Order 8 is refunded.", "Any news?"]


def test_a_provider_of_ones_own(capsys):
    runpy.run_path(str(EXAMPLES / "own_provider.py"), run_name="__main__")
    assert capsys.readouterr().out == "HELLO! THERE! \n"


@pytest.fixture
def model():
    return ScriptedProvider()


@pytest.fixture
def chat(tmp_path, model):
    pytest.importorskip("fastapi")
    uvicorn = pytest.importorskip("uvicorn")
    recipe = runpy.run_path(str(EXAMPLES / "web_app.py"))

    def make_agent(chat):
        return Agent("m", provider=model, tools=[recipe["refund"]], session=tmp_path / str(chat))

    app, staff = recipe["create_app"](make_agent, "key"), {"authorization": "Bearer key"}
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/chats/{uuid.uuid4()}"
        with httpx.Client(base_url=url, headers=staff, trust_env=False, timeout=30) as client:
            yield client
        server.should_exit = True
        thread.join()


def events_of(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line)


def test_the_web_app_carries_an_approval_across_two_requests(chat, model):
    model.script += [call("refund", order=7), lambda request: request.messages[-1].text]
    first = list(events_of(chat.post("/messages", json={"text": "Refund 7"})))
    asked = next(event for event in first if event["type"] == "tool_approval_request")
    stranger = {"authorization": "Bearer guess"}
    assert chat.post("/approvals", json={asked["id"]: True}, headers=stranger).status_code == 401
    second = list(events_of(chat.post("/approvals", json={asked["id"]: True})))
    assert_valid(first + second)
    assert first[-1]["reason"] == "paused"
    assert second[-2]["entry"]["message"]["content"][0]["text"] == "Order 7 is refunded."
    assert chat.post("/approvals", json={}).status_code == 409


def test_the_web_app_takes_steering_and_a_stop_while_it_streams(chat, model):
    model.script += [["Thinking", 600]]
    with chat.stream("POST", "/messages", json={"text": "hi"}) as response:
        events = events_of(response)
        next(event for event in events if event["type"] == "message_update")
        assert chat.post("/messages", json={"text": "again"}).status_code == 409
        assert chat.post("/steer", json={"text": "left"}).status_code == 202
        assert chat.post("/stop").status_code == 202
        assert list(events)[-1] == {"type": "agent_end", "reason": "stopped", "unsent": ["left"]}
