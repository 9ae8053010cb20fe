"""A shop on a real server, and tabs that visit it with the official clients in Node."""

import asyncio
import contextlib
import itertools
import json
import subprocess
import sys
import threading
import time
import uuid
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from rho_fsm import Agent, Policy, core, tool
from rho_fsm.errors import SessionLockedError
from rho_fsm.messages import Text, ToolCall
from rho_fsm.model import Delta, ProviderError, Reply
from rho_fsm.sessions import FileStore
from rho_fsm.web import ag_ui, vercel
from tests.web.support import clients_folder, serving

PATIENCE = 60  # Seconds. The machine may be loaded.
LOWEST_AI = "7.0.70"  # The lowest version that the docs name for the default `sdk_version`.
with_the_lowest_ai = pytest.mark.parametrize("shop", [None, 6, 7, LOWEST_AI], indirect=True)


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Model:
    """To "TOOL N" it calls that tool for order N. It quotes whatever else it has read last."""

    name = api = "scripted"

    def __init__(self):
        self.requests, self.goes_on = [], threading.Event()
        self.goes_on.set()
        self._stumbled = set()

    async def stream(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        verb, _, order = last.text.partition(" ")
        if verb == "stumble" and last.text not in self._stumbled:
            self._stumbled.add(last.text)
            yield Delta("text", "DISCARDED")
            raise ProviderError("the connection dropped", kind="transient")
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
        self.settings["check_input"] = lambda text: 1 / 0 if text == "rude" else text
        self.options = {"may_answer": lambda request, call: True}
        self.version, self._folder, self._node, self._stack = version, folder, node, stack
        self._url, self.connections = None, 0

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

    @property
    def url(self):
        if self._url is None:
            self._url = self._stack.enter_context(serving(self._app()))[0] + "/"
        return self._url

    def _app(self):
        protocol = {None: ag_ui, 6: partial(vercel, sdk_version=6)}.get(self.version, vercel)
        make_agent = lambda *given: self.make_agent(*given)  # noqa: E731 - tests replace it
        app = protocol(make_agent, **self.options)

        async def counting(scope, receive, send):
            async def noting():
                if (message := await receive())["type"] == "http.disconnect":
                    closing.close()
                return message

            with contextlib.ExitStack() as closing:
                self.connections += 1
                closing.callback(lambda: setattr(self, "connections", self.connections - 1))
                await app(scope, noting, send)

        return counting

    def other_process(self):
        """The URL of a second server on the same sessions. It has its own model and tools."""
        command = [sys.executable, "-m", __name__, self._folder, json.dumps(self.version)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)
        return self._stack.enter_context(process).stdout.readline().strip()

    def open(self):
        return Tab(self._node, url=self.url, thread=self.thread, version=self.version)

    def begin(self, tab, command="say", **given):
        """Have the tab start a run, whose reply streams until `model.goes_on` is set."""
        self.model.goes_on.clear()
        count = len(self.model.requests)
        tab.do(command, **given, waits=False)
        eventually(lambda: len(self.model.requests) > count)

    def stop(self, tab):
        """Press the stop button, and wait until the server has noticed."""
        tab.do("stop")
        eventually(lambda: not self.connections)

    def is_following(self, shown):
        return shown.statuses == ([200, 200] if self.version else [200])

    def until_idle(self):
        def is_free():
            with contextlib.suppress(SessionLockedError):
                (store := self.store).lock()
                store.unlock()
                return True

        eventually(is_free)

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
        deadline = time.monotonic() + PATIENCE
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


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        print(Shop(Path(sys.argv[1]), json.loads(sys.argv[2]), None, stack).url, flush=True)
        sys.stdin.read()
