"""A shop on a real server, and tabs that visit it with the official clients in Node."""

import asyncio
import contextlib
import itertools
import json
import subprocess
import threading
import time
import uuid
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from rho_fsm import Agent, Policy, core, tool
from rho_fsm.messages import Text, ToolCall
from rho_fsm.model import Delta, ProviderError, Reply
from rho_fsm.sessions import FileStore
from rho_fsm.web import ag_ui, vercel
from tests.web.support import clients_folder, serving


class Model:
    """To "TOOL N" it calls that tool for order N. It quotes whatever else it has read last."""

    name = api = "scripted"

    def __init__(self):
        self.requests, self.goes_on = [], threading.Event()
        self.goes_on.set()

    async def stream(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        verb, _, order = last.text.partition(" ")
        yield Delta("text", "Well, ")
        await asyncio.sleep(0.005)
        while not self.goes_on.is_set():
            await asyncio.sleep(0.01)
        if verb == "fail":
            raise ProviderError("down")
        if last.role == "user" and verb in [each.name for each in request.tools]:
            arguments = {
                "locate": {},
                "ask": {"task": f"pay {order}"},
                "tell": {"task": f"ship {order}"},
            }
            arguments = arguments.get(verb) if verb in arguments else {"order": int(order)}
            yield Reply((Text("Well, yes."), ToolCall(uuid.uuid4().hex[:8], verb, arguments)))
        else:
            yield Reply((Text(f"Well, {last.text}"),))


class Shop:
    def __init__(self, folder, version, node, stack):
        self.model, self.ran, self.settings, self.thread = Model(), [], {}, "t"
        self.options = {"may_answer": lambda request, call: True}
        self.version, self._folder, self._node, self._stack = version, folder, node, stack
        self._url = None

    def make_agent(self, request=None, thread_id=None):
        def ship(order: int) -> str:
            self.ran.append(order)
            return f"Shipped {order}"

        @tool(needs_approval=True)
        def pay(order: int) -> str:
            self.ran.append(order)
            return f"Paid {order}"

        def crash(order: int) -> str:
            self.ran.append(order)
            raise ConnectionError

        child = Agent("m", provider=self.model, tools=[ship, pay])
        nested = [child.as_tool(name, "Asks.", nested=True) for name in ("ask", "tell")]
        given = {"tools": [ship, pay, crash, *nested], "policy": Policy(retry_base=0)}
        session = self._folder / (thread_id or self.thread)
        return Agent("m", provider=self.model, session=session, **given | self.settings)

    def open(self):
        if self._url is None:
            app = partial(vercel, sdk_version=self.version) if self.version else ag_ui
            make_agent = lambda *given: self.make_agent(*given)  # noqa: E731 - tests replace it
            self._url, _ = self._stack.enter_context(serving(app(make_agent, **self.options)))
        return Tab(self._node, url=f"{self._url}/", thread=self.thread, version=self.version)

    @property
    def store(self):
        return FileStore(self._folder / self.thread)

    @property
    def lines(self):
        """What the session's last branch has for a page."""
        messages = [e.message for e in core.branch(self.store.load()) if e.type == "message"]
        return [
            ["tool" if m.role == "toolResult" else m.role, m.text]
            for m in messages
            if m.text and not getattr(m, "is_error", False) and not getattr(m, "error", None)
        ]


class Tab:
    _numbers = itertools.count()

    def __init__(self, node, **options):
        self._node, self._number = node, next(self._numbers)
        self.do("open", **options)

    def do(self, command, **given):
        """Carry out a command of tabs.mjs, and return what the tab then shows."""
        self._node.stdin.write(
            json.dumps({"tab": self._number, "command": command, **given}) + "\n"
        )
        self._node.stdin.flush()
        return SimpleNamespace(**json.loads(self._node.stdout.readline()))

    def say(self, text, **more):
        return self.do("say", text=text, **more)

    def until(self, holds):
        deadline = time.monotonic() + 60
        while not holds(shown := self.do("look", waits=False)):
            assert time.monotonic() < deadline, shown
            time.sleep(0.02)


@pytest.fixture(scope="module")
def node():
    command = ["node", Path(__file__).with_name("tabs.mjs"), clients_folder()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        yield process


@pytest.fixture(params=[None, 6, 7], ids=["ag_ui", "ai 6", "ai 7"])
def shop(request, node, tmp_path, monkeypatch):
    pytest.importorskip("starlette")
    monkeypatch.setattr("rho_fsm.web._exchange.BUSY_SECONDS", 30)  # The machine may be loaded.
    with contextlib.ExitStack() as stack:
        shop = Shop(tmp_path, request.param, node, stack)
        yield shop
        shop.model.goes_on.set()
