"""No story that the engine lets through breaks a claim that z3 has proved."""

import contextlib
import random
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

import pytest

from rho_fsm import rules
from rho_fsm.errors import ConfigError
from rho_fsm.rules.binding import check_rules
from rho_fsm.rules.proof.replay import replay
from rho_fsm.rules.proof.subject import Offered, Step, Subject
from rho_fsm.tools import to_tool

pytest.importorskip("z3")

from rho_fsm.rules.proof.values.prover import ValueProver


@dataclass
class Order:
    order: int | None
    cents: int


def look_up(order: int) -> Order: ...
def edit(order: int) -> Order: ...
def book() -> Order: ...
def pay(order: int, cents: int) -> str: ...


TOOLS = list(map(to_tool, [look_up, edit, book, pay]))
ME = rules.label("me")
OPTIONS = {
    "same": [None, "order", "order", ME],
    "scope": ["session", "session", "shared", "prompt"],
    "within": [None, None, timedelta(seconds=2), timedelta(seconds=5)],
    "otherwise": ["refuse"] * 4 + [rules.ask("lead"), rules.ask()],
    "limit": [1, 2, 3],
    "first": ["look_up", "book", ["look_up", "book"]],
    "since": [(), "edit", "book", "pay"],
    "updated_by": [(), "edit", "book"],
    "key": [None, "order", "order"],
    "form": list(range(9)),
}


def make(form, limit, first, since, updated_by, key, **options):
    within, asks = options["within"], {"otherwise": options["otherwise"]}
    order = rules.latest("look_up", key, updated_by, since, within)
    paid = rules.history(["pay", *["book"] * (first == "book")], key, within)
    return [
        lambda: rules.at_most(limit, "pay", **options),
        lambda: rules.at_most(limit * 2, "pay", of="cents", **options),
        lambda: rules.at_most(lambda order=order: order.cents, "pay", "cents", **options),
        lambda: rules.requires("pay", first, since=since, **options),
        lambda: rules.never("pay", "edit", unless=lambda cents: cents < limit, **options),
        lambda: rules.never("pay", after_reading="edit", **options),
        lambda: rules.only_if("pay", lambda cents, order=order: 0 < cents <= order.cents, **asks),
        lambda: rules.only_if("pay", lambda paid=paid: len(paid) < limit, **asks),
        lambda: rules.only_if("pay", lambda cents: 0 <= cents <= limit, **asks),
    ][form]()


def some_case(rng):
    """A claim, and rules of which one differs from it in an option or two."""
    while True:
        chosen = [{k: rng.choice(v) for k, v in OPTIONS.items()} for _ in range(rng.randint(1, 3))]
        near = chosen[0] | {k: rng.choice(OPTIONS[k]) for k in rng.sample([*OPTIONS], 3)}
        with contextlib.suppress(ConfigError):
            made = [make(**each) for each in (near, *chosen)]
            if len({each.name for each in made[1:]}) == len(chosen):
                check_rules(made, TOOLS, may_lack_tools=False)
                return made[0], Subject(tuple(made[1:]), tuple(map(Offered, TOOLS)), {"me": "a"})


def some_step(rng, at, sessions):
    name, order, session = (
        rng.choice(["look_up", "edit", "book"] + ["pay"] * 3),
        rng.choice([1, 1, 2]),
        rng.randrange(sessions),
    )
    arguments = {"pay": {"order": order, "cents": rng.randint(-1, 3)}, "book": {}}
    return Step(
        name,
        arguments.get(name, {"order": order}),
        ... if name == "pay" else {"order": rng.choice([1, 2, None]), "cents": rng.randint(0, 4)},
        rng.choice(["took_effect"] * 8 + ["no_effect", "unknown"]),
        rng.random() < 0.15,
        at + rng.choice([0, 0, 0, 1000, 3000]),
        session,
        {"me": "ab"[session // 2]},
    )


def is_broken(rng, subject, claim, stories):
    for _ in range(stories):
        steps, sessions = [], rng.choice([1, 3])
        for _ in range(10):
            step = some_step(rng, steps[-1].at if steps else 0, sessions)
            steps += [step] if replay(subject, [*steps, step], "anyhow") else []
        if replay(subject, steps, "breach", claim):
            return True
    return False


def check(seeds, stories):
    seen = Counter()
    for seed in seeds:
        claim, subject = some_case(rng := random.Random(seed))
        answer = ValueProver(subject, 1).judge(claim)
        seen[answer if answer == "none" else type(answer).__name__] += 1
        assert answer != "none" or not is_broken(rng, subject, claim, stories), seed
    return seen


@pytest.mark.slow
def test_many_proofs_agree_with_the_engine():
    seen = check(range(50), stories=10)
    assert seen["Unsure"] <= 0.1 * seen.total()
    assert min(seen["none"], seen["Story"]) >= 10
