import json
import runpy
import socket
import threading
import uuid
from pathlib import Path

import httpx
import pytest

from rho_fsm import Agent
from rho_fsm.testing import ScriptedProvider, assert_valid, call

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def test_a_provider_of_ones_own(capsys):
    runpy.run_path(str(EXAMPLES / "own_provider.py"), run_name="__main__")
    assert capsys.readouterr().out == "HELLO! THERE! \n"


def test_driving_the_core_by_hand(capsys):
    runpy.run_path(str(EXAMPLES / "by_hand.py"), run_name="__main__")
    *kinds, answer = capsys.readouterr().out.splitlines()
    assert (kinds[0], kinds[-1], "It is 5." in answer) == ("agent_start", "agent_end", True)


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

    server = uvicorn.Server(uvicorn.Config(recipe["create_app"](make_agent), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/chats/{uuid.uuid4()}"
        with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
            yield client
        server.should_exit = True
        thread.join()


def events_of(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line)


def test_the_web_app_carries_an_approval_across_two_requests(chat, model):
    model.script += [call("refund", order=7), lambda request: request.messages[-1].text]
    first = list(events_of(chat.post("/messages", json={"text": "Refund 7"})))
    asked = next(event for event in first if event["type"] == "tool_approval_request")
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
