"""For generated runs, each arrow is something that happened, and each call that ran has one.

What happened is noted by the tools, the models and the host themselves, apart from any event. Each
call has a number of its own, by which it is known in the diagram.
"""

import asyncio
import copy
import html
import itertools
import logging
import random
import re
from collections import Counter
from contextlib import suppress

import pytest

from rho_fsm import (
    Agent,
    Approve,
    Deny,
    RunError,
    ToolError,
    ToolOutput,
    draw,
    external_tool,
    rules,
    to_json,
    tool,
)
from rho_fsm.errors import ConfigError
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.tools import to_tool
from tests.verify.traces import as_file

NUMBERED = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
RULES = [
    rules.requires("pay", after="look"),
    rules.at_most(2, "pay", otherwise=rules.ask("lead")),
    rules.never("pay", after="edit", otherwise=rules.ask("boss")),
    rules.only_if(["edit", "ship"], lambda n: n % 3 > 0),
    rules.at_most(2, "helper"),
]


class World:
    def __init__(self, seed):
        self.chance, self.numbers = random.Random(seed), itertools.count(1)
        self.rules = self.chance.sample(RULES, self.chance.randint(0, 3))
        self.session, self.events, self.facts, self.crash = MemoryStore(), [], [], None
        self.alone = set()  # The calls that were the only ones of their replies.
        self.idempotent = self.chance.random() < 0.5
        self.nested = [self.chance.random() < 0.6 for _ in range(2)]
        self.agent = self._agent()
        self._finish(lambda: self.agent.run_sync("Go"))
        if self.crash:
            log, self.events, self.facts = self.crash
            self.session = MemoryStore(log)
            self.agent = self._agent()
            self._finish(self.agent.resume_sync)

    def _agent(self):
        inner = self._child("inner", "helper", self.nested[0], [])
        tools = [*self._tools("Agent"), self._child("helper", "Agent", self.nested[1], [inner])]
        tools.append(external_tool("ship", "Ship.", NUMBERED))
        provider = self._model("Agent", [each.name for each in tools])
        agent = Agent("m", provider=provider, tools=tools, rules=self.rules, session=self.session)
        agent.subscribe(lambda _, event: self.events.append(to_json(event) | {"session_id": "s"}))
        return agent

    def _child(self, name, caller, nested, others):
        tools = [*self._tools(name), *others]
        provider = self._model(name, [each.name for each in tools], caller)
        return Agent("m", provider=provider, tools=tools).as_tool(name, "Help.", nested=nested)

    def _model(self, who, names, caller=None):
        def one():
            name, n = self.chance.choice([*names, *names, "absent"]), next(self.numbers)
            return n, call(name, task=f"{n}") if name in ("helper", "inner") else call(name, n=n)

        def reply(request):
            task, turns = request.messages[0].text, [m.role for m in request.messages]
            if caller and len(turns) == 1:
                self.facts.append(("ask", caller, who, int(task)))
            if turns.count("assistant") >= (2 if caller else 4):
                if caller:
                    self.facts.append(("answer", who, caller, int(task)))
                return f"Did {task}"
            made = dict(one() for _ in range(self.chance.choice([1, 1, 2, 3])))
            self.alone |= set(made) if len(made) == 1 and not caller else set()
            return list(made.values())

        return ScriptedProvider(default=reply)

    def _tools(self, who):
        def make(name, **options):
            async def run(n: int) -> str:
                self.facts.append(("ask", who, name, n))
                if n in self.alone and not self.crash and self.chance.random() < 0.4:
                    self.crash = (
                        list(self.session.load()),
                        *copy.deepcopy((self.events, self.facts)),
                    )
                for _ in range(self.chance.choice([0, 0, 7])):
                    await asyncio.sleep(0)
                fails = self.chance.random() < 0.2
                self.facts.append(("failure" if fails else "answer", name, who, n))
                if fails:
                    raise self.chance.choice([ToolError, OSError])(f"Not {n}")
                return f"Did {n}"

            return to_tool(tool(run, name=name, description="A tool.", **options))

        edit = make("edit", idempotent=self.idempotent)
        return [make("look", idempotent=True), make("pay"), edit, make("sign", needs_approval=True)]

    def _finish(self, start):
        shipped = set()
        with suppress(RunError):
            start()
            while self.agent.pending:
                for each in self.agent.pending:
                    if each.needs == "result" and (n := each.arguments["n"]) not in shipped:
                        shipped.add(n)
                        self.facts.append(("ask", "Agent", "ship", n))
                waiting = self.chance.choice(self.agent.pending)
                self.agent.resume_sync({waiting.id: self._answer(waiting)})

    def _answer(self, waiting):
        n = waiting.arguments["n"]
        if waiting.needs == "result":
            self.facts.append(("answer", "ship", "Agent", n))
            return ToolOutput(f"Did {n}")
        self.facts.append(("ask", "Agent", "User", n))
        if self.chance.random() < 0.3:
            self.facts.append(("failure", "User", "Agent", n))
            return Deny(f"Not {n}")
        self.facts.append(("answer", "User", "Agent", n))
        return Approve(by=f"p{n}", role=next(iter(waiting.roles), None))


def arrows(source):
    """The arrows of all its runs in order, in the form of the facts, and the calls not run."""
    found, not_run = [], set()
    kinds = {"->>": "ask", "-->>": "answer", "--x": "failure"}
    for run in itertools.count(1):
        try:
            drawn = html.unescape(re.sub(r"#(\d+);", r"&#\1;", draw.sequence(source(), run=run)))
        except ConfigError:
            return found, not_run
        titles = dict(re.findall(r"participant (\w+) as (.*)", drawn))
        not_run |= set(map(int, re.findall(r"not run: \D*(\d+)", drawn)))
        for a, kind, b, text in re.findall(
            r"^ +(\w+)(->>|-->>|--x)(\w+): (.*)", drawn, re.MULTILINE
        ):
            is_prompt_or_end = "User" in (a, b) and not re.search("approve|denied", text)
            if "Model" not in (a, b) and not is_prompt_or_end:
                number = re.search(r"\d+", text)
                found.append((kinds[kind], titles[a], titles[b], number and int(number[0])))


def check(seed):
    world = World(seed)
    for source in (lambda: as_file(world.events), lambda: world.session):
        drawn, not_run = arrows(source)
        of_tools = [
            [each for each in facts if "User" not in each] for facts in (drawn, world.facts)
        ]
        starts = [Counter(each for each in facts if each[0] == "ask") for facts in of_tools]
        assert starts[0] == starts[1]
        assert not_run.isdisjoint(n for *_, n in starts[1])
        # A raised error's text is kept from the model, and a trace does not keep a denial's reason.
        ends = [Counter(each[:3] for each in facts if each[0] != "ask") for facts in of_tools]
        assert ends[0] == ends[1]
        assert {each for each in drawn if each[3] is not None} <= set(world.facts)
        for place, (*_, n) in enumerate(drawn):
            if drawn[place] in starts[0] and ("answer", "User", "Agent", n) in world.facts:
                assert {("ask", "Agent", "User", n), ("answer", "User", "Agent", n)} <= {
                    *drawn[:place]
                }
        denials = [
            sum(f[:2] == ("failure", "User") for f in facts) for facts in (drawn, world.facts)
        ]
        assert denials[0] == denials[1]
    return world


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "rho_fsm")


def test_the_arrows_are_what_happened():
    facts = [Counter(check(seed).facts) for seed in range(6)]
    seen = {fact[:3] for each in facts for fact in each}
    assert seen >= {
        ("ask", "inner", "look"),
        ("failure", "User", "Agent"),
        ("ask", "Agent", "ship"),
    }
    assert any(n == 2 and "User" not in fact for each in facts for fact, n in each.items())


@pytest.mark.slow
def test_many_more_runs():
    for seed in range(6, 120):
        check(seed)
