"""A batch gets the verdicts of its calls one at a time, and still overlaps where it can."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rho_fsm import Policy, rules
from rho_fsm.testing import call, monitored, run_on_virtual_time
from tests.rules.rig import Checkout, Shop, refusers

TOOLS = ["add_item", "pay", "ship", "refund"]
CHECKOUT = {(0, "add_item"): 1, (1, "add_item"): 1, (1, "pay"): 2, (2, "ship"): 3}

some_tools = st.lists(st.sampled_from(TOOLS), min_size=1, max_size=2, unique=True)
stated_rules = st.tuples(
    st.sampled_from(["requires", "never", "at_most", "machine"]),
    some_tools,
    some_tools,
    st.integers(0, 3),
    st.sampled_from([None, "order"]),
)
calls = st.tuples(
    st.sampled_from(TOOLS),
    st.integers(1, 2),
    st.sampled_from(["ok", "ok", "ok", "is_error", "tool_error", "raises"]),
    st.integers(0, 3),
)


def make(number, form, tools, after, count, same):
    options = {"same": same, "name": str(number)}
    if form == "machine":
        return rules.machine(Checkout, **options)
    if form == "at_most":
        return rules.at_most(count, tools, **options)
    return getattr(rules, form)(tools, after=after, **options)


def allows(stated, past, name, order):
    """What each form means, said of the calls that have run. It uses no table of the library's."""
    form, tools, after, count, same = stated
    past = [(tool, sure) for tool, other, sure in past if not same or other == order]
    if form == "machine":
        states = {0}
        for tool, sure in past:
            states = {CHECKOUT.get((s, tool), s) for s in states} | (set() if sure else states)
        return name == "refund" or all((state, name) in CHECKOUT for state in states)
    if name not in tools:
        return True
    if form == "requires":
        return any(tool in after and sure for tool, sure in past)
    if form == "never":
        return not any(tool in after for tool, _ in past)
    return sum(tool in tools for tool, _ in past) < count


def one_at_a_time(stated, batches):
    past, verdicts = [], []
    for name, order, ending, _ in (each for batch in batches for each in batch):
        objecting = (str(n) for n, each in enumerate(stated) if not allows(each, past, name, order))
        verdicts.append(next(objecting, None))
        if verdicts[-1] is None and ending in ("ok", "raises"):
            past.append((name, order, ending == "ok"))
    return verdicts


def run(stated, script, **policy):
    shop = Shop()
    agent = shop.agent(*script, rules=stated, policy=Policy(**policy))
    with monitored(agent):
        return shop, run_on_virtual_time(agent.run("Go"))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(stated_rules, min_size=1, max_size=3),
    st.lists(st.lists(calls, min_size=1, max_size=6), min_size=1, max_size=2),
    st.sampled_from([8, 2]),
)
def test_the_verdicts_are_those_of_running_the_calls_one_at_a_time(stated, batches, slots):
    script = [[call(n, order=o, ending=e, seconds=s) for n, o, e, s in batch] for batch in batches]
    made = [make(number, *each) for number, each in enumerate(stated)]
    _, result = run(made, script, max_tool_concurrency=slots)
    assert refusers(result.entries) == one_at_a_time(stated, batches)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(stated_rules, st.lists(calls, max_size=3), calls, calls)
def test_two_calls_overlap_just_when_either_order_would_do(stated, earlier, first, second):
    def ok(each):
        return (*each[:2], "ok", 0)

    def verdicts(*last):
        return one_at_a_time([stated], [earlier, last])[len(earlier) :]

    script = [[call(n, order=o, ending=e)] for n, o, e, _ in earlier]
    script += [
        [call(n, order=o, seconds=1, tag=t) for t, (n, o, _, _) in ((1, first), (2, second))]
    ]
    shop, _ = run([make(0, *stated)], script)
    overlapped = [kind for kind, tag in shop.timeline if tag][:2] == ["start", "start"]
    either_order = verdicts(ok(first), ok(second)) == verdicts(ok(second), ok(first)) == [None] * 2
    assert overlapped == either_order


@pytest.mark.parametrize(("count", "together"), [(3, 3), (2, 2), (1, 1)])
def test_as_many_calls_overlap_as_a_cap_is_sure_to_allow(count, together):
    shop, _ = run([rules.at_most(count, "refund")], [[call("refund", seconds=1)] * 3])
    assert [kind for kind, _ in shop.timeline] == ["start"] * together + ["end"] * together


def test_a_call_that_has_to_wait_holds_up_no_other():
    stated = [rules.requires("refund", after="look_up"), rules.at_most(9, "*")]
    script = [[call(name, seconds=1) for name in ("look_up", "refund", "edit")]]
    assert [name for name, _ in run(stated, script)[0].ran] == ["look_up", "edit", "refund"]
