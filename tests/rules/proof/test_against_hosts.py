"""Proofs and counterexamples against all that a host may do between calls.

It approves in any role, edits, waits, gives results late, resolves, forks, configures, and runs
several sessions on one ledger. An audit of the sessions then says whether the claim was broken.
"""

import contextlib
import json
import random
from collections import Counter
from datetime import timedelta
from typing import NamedTuple

import pytest
from attrs import evolve

from rho_fsm import Agent, Approve, Policy, RunError, ToolOutput, external_tool, rules, tool
from rho_fsm.base import times
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.ledger import Ledger
from rho_fsm.rules.proof.prove import _Inquiry
from rho_fsm.rules.proof.subject import Story
from rho_fsm.sessions import fork
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.tools import to_tool
from rho_fsm.verify._verify import subject_of

pytest.importorskip("z3")

NAMES = ["a", "b", "c"]
HOUR, TWO_HOURS, ONE_HOUR_IN_MS = timedelta(hours=1), timedelta(hours=2), 3_600_000
ASKS = [rules.ask(role, span) for role in (None, "user", "lead", "cfo") for span in (None, HOUR)]
FACTS = [
    rules.latest("a", same="order"),
    rules.latest("a", same="order", since="c"),
    rules.latest("a", same="order", updated_by="c"),
    rules.latest("a", same="order", within=HOUR),
]
PASTS = [rules.history("b", same="order"), rules.history("b", within=HOUR), rules.history("a")]
CONDITIONS = [
    lambda cents: cents <= 1,
    lambda cents: 0 <= cents <= 2,
    *[lambda cents, found=fact: cents <= found["cents"] for fact in FACTS],
    *[lambda past=fact: len(past) < 1 for fact in PASTS],
    *[lambda past=fact: len(past) > 0 for fact in PASTS],
]
CHOICES = {
    "form": ["requires", "undone", "never", "never after", "never read", "count", "sum", "only if"],
    "tools": ["b", "b", "c", ["b", "c"]],
    "after": ["a", "a", "c"],
    "limit": [1, 1, 2],
    "condition": CONDITIONS,
    "unless": [None] * 20 + CONDITIONS[:4],
    "same": [None, "order"],
    "within": [None, None, HOUR, TWO_HOURS],
    "scope": ["session", "session", "prompt", "shared"],
    "otherwise": ["refuse"] * 6 + ASKS,
}


def rule_of(name, form, tools, after, limit, condition, unless, otherwise, **options):
    common = {"otherwise": otherwise, "name": name}
    if form == "only if":
        return rules.only_if(tools, condition, **common)
    if form in ("count", "sum"):
        return rules.at_most(limit, tools, "cents" if form == "sum" else None, **options, **common)
    common["unless"] = unless
    return {
        "requires": lambda: rules.requires(tools, after, **options, **common),
        "undone": lambda: rules.requires(tools, "a", since="c", **options, **common),
        "never": lambda: rules.never(tools, **common),
        "never after": lambda: rules.never(tools, after, **options, **common),
        "never read": lambda: rules.never(tools, after_reading=after, **options, **common),
    }[form]()


class Kind(NamedTuple):
    has_order: bool
    runs: str  # "here", "outside" or "read only"
    needs_approval: bool
    owner: str  # "agent", "nested" or "child"


class Case(NamedTuple):
    kinds: dict
    stated: list
    claim: rules.Rule


def some_case(rng):
    """The claim is near the first rule, so that it is often almost true."""
    while True:
        kinds = {
            name: Kind(
                name == "b" or rng.random() < 0.7,
                rng.choice(["here", "here", "outside", "outside", "read only"]),
                rng.random() < 0.15,
                rng.choice(["agent"] * 6 + ["nested", "nested", "child"]),
            )
            for name in NAMES
        }
        drawn = [{k: rng.choice(v) for k, v in CHOICES.items()} for _ in range(rng.randint(1, 3))]
        near = drawn[0] | {k: rng.choice(CHOICES[k]) for k in rng.sample(list(CHOICES), 3)}
        with contextlib.suppress(ConfigError):
            stated = [rule_of(f"rule {at}", **each) for at, each in enumerate(drawn)]
            case = Case(kinds, stated, rule_of("claim", **near))
            with hosting(case._replace(stated=[*stated, case.claim])):
                return case


def with_order(order: int, cents: int): ...
def without_order(cents: int): ...


@contextlib.contextmanager
def hosting(case):
    with Ledger(":memory:", patience=timedelta(milliseconds=1)) as ledger:
        host = Host(case, ledger)
        token = times.CLOCK.set(lambda: host.now)
        try:
            host.open()
            yield host
        finally:
            times.CLOCK.reset(token)


class Host:
    """Each run is one turn. `ending` gives the outcome and the result of the next call."""

    def __init__(self, case, ledger):
        self.case, self.ledger, self.now, self.agents = case, ledger, 1_900_000_000_000, []
        self.ending = None
        self._scripts = {each: ScriptedProvider(default="Done.") for each in ("nested", "child")}
        self._model = ScriptedProvider(default="Done.")
        self.copied = set()  # The calls in doubt that a fork began with. Their origin answers them.
        self._signed = {}  # By call: each approval's role, time and delay, since the last edit.

    def open(self, session=None):
        def owned_by(owner):
            return [self._tool(n, k) for n, k in self.case.kinds.items() if k.owner == owner]

        children = [
            Agent("m", provider=provider, tools=owned_by(name)).as_tool(
                name, "Helps.", nested=name == "nested"
            )
            for name, provider in self._scripts.items()
        ]
        options = {"rules": self.case.stated, "ledger": self.ledger, "session": session}
        tools, policy = [*owned_by("agent"), *children], Policy(max_iterations=1)
        self.agents.append(Agent("m", provider=self._model, tools=tools, policy=policy, **options))
        self.copied |= {(len(self.agents) - 1, each.id) for each in self.agents[-1].unresolved}

    def output(self):
        outcome, result = self.ending()
        if outcome == "unknown":
            raise OSError("the line went dead")
        return ToolOutput(json.dumps(result), is_error=outcome == "no_effect")

    def _tool(self, name, kind):
        async def invoke(arguments, context):
            return self.output()

        shape = with_order if kind.has_order else without_order
        options = {"name": name, "needs_approval": kind.needs_approval}
        made = to_tool(tool(shape, read_only=kind.runs == "read only", **options))
        if kind.runs == "outside":
            return external_tool(description="", parameters=made.spec.parameters, **options)
        return evolve(made, invoke=invoke)

    def turn(self, agent, calls, is_prompted):
        reply = []
        for name, arguments in calls:
            if (owner := self.case.kinds[name].owner) == "agent":
                reply.append(call(name, **arguments))
            else:
                reply.append(call(owner, task="Help."))
                self._scripts[owner].script.append(call(name, **arguments))
        self._model.script.append(reply)
        with contextlib.suppress(RunError):
            agent.run_sync("Go", on_pending="cancel") if is_prompted else agent.resume_sync()
        self._model.script.clear()

    def answer(self, agent, call_id, answer):
        self._model.script.append(call("nothing"))  # So that the run can be resumed.
        try:
            agent.resume_sync({call_id: answer})
        finally:
            self._model.script.clear()

    def approve(self, agent, waiting, role, edit=None):
        self.answer(agent, waiting.id, Approve(edit, role=role))
        earlier = self._signed.get(waiting.id, [])
        asked = max([times.to_milliseconds(waiting.since), *[at for _, at, _ in earlier]])
        signature = role if waiting.roles else None, self.now, self.now - asked
        self._signed[waiting.id] = [*([] if edit else earlier), signature]

    def breaches(self):
        claim, stores = self.case.claim, [each.store for each in self.agents if each.entries]
        refusing = evolve(claim, otherwise="refuse", role=None, expires=None)
        found = rules.audit([refusing], stores, self.agents[0].ruled_tools, absent=NAMES)
        return [each for each in found if each.certain and not self._is_overruled(each)]

    def _is_overruled(self, breach):
        claim = self.case.claim
        return (claim.otherwise, breach.kind) == ("ask", "forbidden") and any(
            (role == claim.role or (claim.role is None and role != "user"))
            and delay < (claim.expires or float("inf"))
            for role, _, delay in self._signed.get(breach.call_id, ())
        )


def act_at_random(host, rng):
    def arguments(name):
        order = {"order": rng.choice([1, 1, 2])} if host.case.kinds[name].has_order else {}
        return order | {"cents": rng.choice([-1, 1, 1, 2, 3])}

    agent, chance = rng.choice(host.agents), rng.random()
    doubts = [c.id for c in agent.unresolved if (host.agents.index(agent), c.id) not in host.copied]
    host.now += len(host.agents) > 1  # An audit orders the calls of several sessions by time.
    if chance < 0.15:
        host.now += rng.choice([1, ONE_HOUR_IN_MS // 2, ONE_HOUR_IN_MS - 1, ONE_HOUR_IN_MS])
    elif chance < 0.2 and len(host.agents) < 3:
        host.open(fork(agent.store) if agent.entries and rng.random() < 0.5 else None)
    elif chance < 0.23:
        agent.configure(system=str(chance))
    elif chance < 0.33 and doubts:
        agent.give_result(rng.choice(doubts), host.output())
    elif chance < 0.43 and doubts:
        agent.resolve(rng.choice(doubts), rng.random() < 0.5)
    elif chance < 0.9 and agent.pending:
        waiting = rng.choice(agent.pending)
        if waiting.needs == "result":
            return host.answer(agent, waiting.id, host.output())
        edit = arguments(waiting.name) if rng.random() < 0.4 else None
        host.approve(agent, waiting, rng.choice(waiting.roles or [None, "user"]), edit)
    else:
        calls = [(name, arguments(name)) for name in rng.choices(NAMES, k=rng.randint(1, 2))]
        host.turn(agent, calls, bool(agent.pending) or not agent.entries or rng.random() < 0.3)


def breaches_at_random(case, rng):
    outcomes = ["took_effect"] * 5 + ["no_effect", "unknown"]
    with hosting(case) as host:
        host.ending = lambda: (rng.choice(outcomes), {"order": rng.choice([1, 2]), "cents": 2})
        for _ in range(30):
            with contextlib.suppress(RefusedError, OSError):
                act_at_random(host, rng)
        return host.breaches()


def breaches_in(case, story):
    with hosting(case) as host:
        began, several = host.now, any(each.session for each in story.steps)
        is_prompted = False
        for at, step in enumerate(story.steps):
            is_prompted |= step.after_prompt
            if step.tool not in NAMES:  # Each call of a sub-agent's tool gets a call to that agent.
                continue
            if step.session == len(host.agents):
                host.open()
            agent, host.now = host.agents[step.session], began + step.at + at * several
            host.ending = lambda step=step: (step.outcome, step.result)
            host.turn(agent, [(step.tool, step.arguments)], is_prompted or not agent.entries)
            is_prompted = False
            if at == len(story.steps) - 1 and "after" in story.lines[-1]:
                host.now += case.claim.expires
            while agent.pending:
                (waiting,) = agent.pending
                if waiting.needs == "approval":
                    host.approve(agent, waiting, next(iter(waiting.roles), None))
                elif step.outcome == "unknown":
                    host.turn(agent, [], True)
                else:
                    host.answer(agent, waiting.id, host.output())
        return host.breaches()


def check(seed, runs):
    case = some_case(rng := random.Random(seed))
    with hosting(case) as host:
        answer = _Inquiry(subject_of(host.agents[0]), 5_000, 1)._judge(case.claim)
    if isinstance(answer, Story):
        assert breaches_in(case, answer), seed
        return "false"
    for _ in range(runs if answer == "none" else 0):
        assert not breaches_at_random(case, rng), seed
    return "proved" if answer == "none" else "undecided"


@pytest.mark.slow
def test_proofs_agree_with_whatever_a_host_does():
    seen = Counter(check(seed, runs=3) for seed in range(60))
    assert min(seen["proved"], seen["false"]) >= 15
