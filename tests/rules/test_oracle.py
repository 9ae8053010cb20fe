"""Whatever overlaps, the calls that run are those that would if they ran one at a time.

The oracle shares nothing with the engine. It keeps a list of calls, and reads it afresh for each.
"""

import asyncio
import itertools
import random
from fractions import Fraction
from typing import NamedTuple

import pytest

from rho_fsm import Agent, Policy, ToolError, rules, tool
from rho_fsm.testing import ScriptedProvider, call
from tests.rules.bank import run

TOOLS = "abcd"


class Call(NamedTuple):
    tool: str
    key: int
    amount: float
    ending: str  # "ok", "error" or "raises".
    seconds: int
    tag: int  # It is also the call's result.


def about(new, past, tools, keyed):
    return [c for c in past if c.tool in tools and (not keyed or c.key == new.key)]


def may_have_acted(calls):
    return [each for each in calls if each.ending != "error"]


def newest(new, past, source, update, undo, keyed):
    for each in reversed(about(new, past, (source, update, undo), keyed)):
        if each.tool == source or each.ending != "error":
            return each.tag if each.ending == "ok" and each.tool != undo else None
    return None


def random_rule(chance, name):
    """A rule, and the oracle's function that says whether it allows a call after some others."""
    one, two, three, four = chance.sample(TOOLS, 4)
    judged = chance.choice([one, one, two])
    keyed, bound = chance.random() < 0.6, chance.choice([0.3, 1, 2, 3])
    same = "key" if keyed else None
    options = {"same": same, "name": name}
    last = rules.latest(two, same=same, updated_by=three, since=four)
    earlier = rules.history([two, three], same=same)

    def total(new, past, amount):
        return sum(map(amount, [*may_have_acted(about(new, past, (one, two), keyed)), new]))

    def exact(each):
        return Fraction(str(each.amount))

    def unlocked(new, past):
        calls = about(new, past, (two, three), keyed)
        calls = [c for c in may_have_acted(calls) if c.tool == three or c.ending == "ok"]
        return bool(calls) and calls[-1].tool == two

    def even(new, past):
        found = newest(new, past, two, three, four, keyed)
        return found is not None and found % 2 == 0

    def within_newest(new, past):
        found = newest(new, past, two, three, four, keyed)
        spent = sum(map(exact, [*may_have_acted(about(new, past, (one,), keyed)), new]))
        return found is not None and spent <= found % 4

    def few(new, past):
        calls = may_have_acted(about(new, past, (two, three), keyed))
        return all(c.ending == "ok" for c in calls) and sum(c.tag for c in calls[-2:]) % 3 != 1

    rule, tools, allows = chance.choice(
        [
            (rules.requires(one, two, since=three, **options), one, unlocked),
            (
                rules.requires(one, two, since=three, unless=lambda amount: amount < 1, **options),
                one,
                lambda new, past: new.amount < 1 or unlocked(new, past),
            ),
            (
                rules.never(judged, after_reading=two, **options),
                judged,
                lambda new, past: not about(new, past, (two,), keyed),
            ),
            (
                rules.at_most(bound, [one, two], of="amount", **options),
                one + two,
                lambda new, past: total(new, past, exact) <= Fraction(str(bound)),
            ),
            (
                rules.at_most(4, [one, two], of=lambda key: key, **options),
                one + two,
                lambda new, past: total(new, past, lambda each: each.key) <= 4,
            ),
            (rules.only_if(judged, lambda x=last: x % 2 == 0, name=name), judged, even),
            (rules.at_most(lambda x=last: x % 4, one, of="amount", **options), one, within_newest),
            (
                rules.only_if(
                    judged, lambda h=earlier: sum(c.result for c in h[-2:]) % 3 != 1, name=name
                ),
                judged,
                few,
            ),
        ]
    )
    return rule, lambda new, past: new.tool not in tools or allows(new, past)


def play(seed):
    """The tags of the calls that ran, those that the oracle allows, and the most at once."""
    chance, ran, busy, tags = random.Random(seed), [], [0], itertools.count()

    async def act(key: int, amount: float, ending: str, seconds: int, tag: int) -> int:
        ran.append(tag)
        busy.append(busy[-1] + 1)
        await asyncio.sleep(seconds)
        busy.append(busy[-1] - 1)
        if ending != "ok":
            raise ToolError("No.") if ending == "error" else OSError()
        return tag

    def random_call():
        ending = chance.choices(["ok", "error", "raises"], [8, 1, 1])[0]
        key, amount = chance.randint(1, 2), chance.choice([0.1, 0.2, 1, 2])
        return Call(chance.choice(TOOLS), key, amount, ending, chance.randint(0, 3), next(tags))

    stated, oracles = zip(
        *[random_rule(chance, f"r{n}") for n in range(chance.randint(1, 3))], strict=True
    )
    batches = [[random_call() for _ in range(chance.randint(1, 7))] for _ in range(4)]
    script = [
        [call(c.tool, **dict(zip(c._fields[1:], c[1:], strict=True))) for c in batch]
        for batch in batches
    ]
    agent = Agent(
        "m",
        provider=ScriptedProvider(script, default="Done."),
        tools=[tool(act, name=name) for name in TOOLS],
        rules=stated,
        policy=Policy(max_tool_concurrency=chance.randint(1, 5)),
    )
    run(agent)
    past = []
    for new in itertools.chain(*batches):
        past += [new] * all(allows(new, past) for allows in oracles)
    return sorted(ran), [each.tag for each in past], max(busy)


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 3000), marks=pytest.mark.slow)]
)
@pytest.mark.timeout(900)
def test_the_same_calls_run_as_one_at_a_time_and_many_overlap(seeds, caplog):
    caplog.set_level("CRITICAL", "rho_fsm")
    overlapped = 0
    for seed in seeds:
        ran, expected, most = play(seed)
        assert ran == expected, seed
        overlapped += most > 1
    assert overlapped > len(seeds) / 2
