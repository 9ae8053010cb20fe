"""An agent that talks to a scripted server over HTTP, held against the invariants."""

import contextlib
import json
from dataclasses import dataclass

import pytest

from rho_fsm import Agent, Policy, RunError
from rho_fsm.testing import monitored
from tests.runtime.rig import only, said
from tests.support.server import APIS, Server


def mostly_slow(first, *others):
    """Parameters of which only the first is in the default run."""
    return [first, *[pytest.param(other, marks=pytest.mark.slow) for other in others]]


every_api = pytest.mark.parametrize("api", mostly_slow(*APIS))


def quick(**numbers):
    return Policy(**{"retry_base": 0, "stop_grace": 0.01} | numbers)


@dataclass
class Scene:
    agent: Agent
    server: Server
    events: list

    def run(self, text="Go"):
        try:
            return self.agent.run_sync(text)
        except RunError as error:
            return error.result

    def only(self, type):
        return only(self.events, type)

    def said(self, role):
        return said(self.agent.entries, role)

    def sent(self, index=-1):
        return json.dumps(self.server.requests[index].body, ensure_ascii=False)


@contextlib.contextmanager
def scene(*script, api="chat", default=None, options=None, **settings):
    with Server(*script, default=default) as server:
        provider = server.provider(api, **options or {})
        agent = Agent("m", provider=provider, **{"policy": quick()} | settings)
        with monitored(agent) as events:
            yield Scene(agent, server, events)
        assert server.rejected == []


def is_summary(request):
    return "<conversation>" in json.dumps(request.body)


def tokens(request):
    return len(json.dumps(request.body)) // 4


def counted():
    """A tool, and the arguments of each of its calls."""
    calls = []

    async def act(path: str = "") -> str:
        calls.append(path)
        return f"did {path}"

    return act, calls
