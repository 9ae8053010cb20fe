"""No run of a real agent breaks a proved claim, and each counterexample breaks its claim in one."""

import contextlib
import json
import random
from collections import Counter
from typing import NamedTuple

import pytest
from attrs import evolve

from rho_fsm import Policy, RunError, ToolOutput, external_tool, rules, tool
from rho_fsm.errors import ConfigError
from rho_fsm.rules.proof.prove import prove
from rho_fsm.testing import call
from rho_fsm.tools import to_tool
from rho_fsm.verify._verify import subject_of
from tests.rules.proof.rig import agent_with
from tests.runtime.rig import when

NAMES = ["a", "b", "c"]


def required_int(order: int): ...
def required_text(order: str, note: str = ""): ...
def optional(order: int | None = None): ...
def with_default(order: int = 1): ...
def without(note: str = ""): ...


SHAPES = [
    *(required_int, required_text, optional, with_default, without),
    {"properties": {"order": {"type": "integer"}}, "required": ["order"]},
    {"properties": {"order": {"type": "string"}}, "additionalProperties": False},
    {"properties": {"order": {"type": ["integer", "null"]}}, "additionalProperties": False},
    {"properties": {"order": {"type": "string", "default": None}}},
    {"properties": {}},
]
ARGUMENTS = [{}, {}, {"order": 1}, {"order": "1"}, {"order": 2}, {"order": None}]
RESULTS = [{}, {"order": 1}, {"order": "2"}]


class Case(NamedTuple):
    own: dict  # For each name, a shape, and whether it is external.
    childs: dict
    typed: bool
    stated: list
    claim: rules.Rule


def some_rule(rng, names):
    def tools():
        return "*" if rng.random() < 0.25 else rng.sample(names, rng.choice([1, 1, 2]))

    options = {"same": rng.choice([None, "order", "order"]), "name": str(rng.random())}
    options["scope"] = rng.choice(["session"] * 4 + ["prompt"])
    return rng.choice(
        [
            lambda: rules.requires(tools(), tools(), **options),
            lambda: rules.requires(tools(), tools(), since=tools(), **options),
            lambda: rules.never(tools(), tools(), **options),
            lambda: rules.never(tools(), after_reading=tools(), **options),
            lambda: rules.never(tools(), name=options["name"]),
            lambda: rules.at_most(rng.randint(1, 2), tools(), **options),
            lambda: rules.at_most(1, tools(), **options | {"same": "*"}),
            lambda: rules.must(tools(), rng.choice([None, tools()]), **options),
        ]
    )()


def some_case(rng):
    while True:
        own = {name: (rng.choice(SHAPES), rng.random() < 0.4) for name in NAMES}
        childs = {rng.choice(NAMES): (rng.choice(SHAPES), False)} if rng.random() < 0.3 else {}
        own = {k: v for k, v in own.items() if k not in childs or rng.random() < 0.5}
        typed = rng.random() < 0.25
        names = NAMES + ["final_result"] * typed
        with contextlib.suppress(ConfigError):
            stated = [some_rule(rng, names) for _ in range(rng.randint(1, 3))]
            # A claim that is near a rule is likelier to be almost true.
            near = rng.choice(stated)
            claim = some_rule(rng, names)
            if rng.random() < 0.5 and "*" in near.tools:
                narrowed = tuple(rng.choice(NAMES) if t == "*" else t for t in near.tools)
                claim = evolve(near, tools=narrowed, name="near")
            elif rng.random() < 0.3:
                claim = evolve(near, same=claim.same[:1] * len(near.tools), name="near")
            case = Case(own, childs, typed, stated, claim)
            if len(set(claim.tools)) == len(claim.tools) and Run(
                case, [*stated, claim], [], [], []
            ):
                return case


class Run:
    """`endings` gives, in order, the outcome and the result of each call that runs."""

    def __init__(self, case, enforced, script, childs_script, endings):
        self.ran, self._endings = [], list(endings)
        tools = [self._tool(name, *each) for name, each in case.own.items()]
        if case.childs:
            theirs = [self._tool(name, *each) for name, each in case.childs.items()]
            tools.append(agent_with(theirs, (), childs_script).as_tool("helper", "Helps."))
        policy = Policy(max_tool_concurrency=1)
        output = int if case.typed else None
        self.agent = agent = agent_with(tools, enforced, script, output=output, policy=policy)

        def answer(event):
            outcome, result = self._next(event.name, event.arguments)
            agent.give_result(event.id, ToolOutput(result, is_error=outcome != "took_effect"))

        when(agent, "tool_result_request", answer, once=False)

    def play(self, prompts):
        """What ran, and which runs were done."""
        for _ in range(prompts):
            with contextlib.suppress(RunError):
                result = self.agent.run_sync("Go")
                self.ran.append((result.reason, len(result.entries)))
        return self.ran

    def _next(self, name, arguments):
        self.ran.append((name, arguments))
        outcome, result = self._endings.pop(0) if self._endings else ("took_effect", {})
        return outcome, json.dumps(result)

    def _tool(self, name, shape, is_external):
        async def invoke(arguments, context):
            outcome, result = self._next(name, arguments)
            if outcome == "unknown":
                raise OSError("the line went dead")
            return ToolOutput(result, is_error=outcome == "no_effect")

        if callable(shape):
            return evolve(to_tool(tool(shape, name=name)), invoke=invoke)
        declared = external_tool(name, "", {"type": "object", **shape})
        return declared if is_external else evolve(declared, external=False, invoke=invoke)


def is_broken(case, script, childs_script, endings, prompts):
    """Whether enforcing the claim as well would change the run."""
    free, held = (
        Run(case, enforced, script, childs_script, endings).play(prompts)
        for enforced in (case.stated, [*case.stated, case.claim])
    )
    return free != held


def some_script(rng, case):
    def calls(names):
        return [call(rng.choice(names), **rng.choice(ARGUMENTS)) for _ in range(rng.randint(1, 2))]

    script, childs_script = [], []
    for _ in range(2):
        for _ in range(rng.randint(0, 4)):
            if case.childs and rng.random() < 0.4:
                script.append(call("helper", task="Help."))
                childs_script += [*calls(list(case.childs)), "Done."]
            else:
                script += calls(list(case.own))
        script.append(call("final_result", value=1) if case.typed else "Done.")
    outcomes = ["took_effect"] * 5 + ["no_effect", "unknown"]
    endings = [(rng.choice(outcomes), rng.choice(RESULTS)) for _ in range(20)]
    return script, childs_script, endings, 2


def script_of(story):
    script, childs_script, endings, prompts = [], [], [], 1
    steps = iter(story.steps)
    for line in story.lines:
        if line.startswith("The user") and script and script[-1] != call("final_result", value=1):
            script.append(None)
        prompts += line.startswith("The user")
        if line.startswith("The "):
            continue
        step = next(steps)
        childs_script += ["Done."] * (step.tool == "helper" and bool(childs_script))
        (childs_script if " > " in line else script).append(call(step.tool, **step.arguments))
        endings += [(step.outcome, step.result)] * (step.tool in NAMES)
    return script, childs_script, endings, prompts


def check(seeds, runs):
    seen = Counter()
    for seed in seeds:
        case = some_case(rng := random.Random(seed))
        found = prove(subject_of(Run(case, case.stated, [], [], []).agent), [case.claim], 5_000)
        seen["proved" if found.proved else "false" if found.broken else "undecided"] += 1
        for _ in range(runs if found.proved else 0):
            assert not is_broken(case, *some_script(rng, case)), seed
        for _, story in found.broken:
            script, *rest = script_of(story)
            # A message that comes while a call is owed is a steering one, which a script lacks.
            if None not in script or not (case.typed or any(r.can_owe for r in case.stated)):
                assert is_broken(case, [each or "Done." for each in script], *rest), seed
    return seen


@pytest.mark.slow
def test_proofs_agree_with_many_runs():
    seen = check(range(100), runs=8)
    assert seen["undecided"] <= 0.1 * seen.total()
    assert min(seen["proved"], seen["false"]) >= 20
