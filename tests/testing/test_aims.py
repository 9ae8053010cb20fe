"""The generated model gets to the calls that matter, and a test says when it did not."""

import warnings
from decimal import Decimal

import pytest
from hypothesis import Phase, given, settings
from statemachine import State, StateChart

from rho_fsm import Agent, ToolError, rules
from rho_fsm.testing import Ordeal, Reach, UnreachedWarning, ordeals
from tests.testing.businesses import BUSINESSES, Retail
from tests.testing.shop import Shop
from tests.testing.trials import each_of

ALLOWED = ("allowed", 0, 0)
FOLDERS = ("src/", "lib/")


def attempts(tools, given_rules, *replies, prompt="Go", **settings):
    """The arguments of each call, and whether it ran."""

    def make_agent(provider):
        return Agent("m", provider=provider, tools=tools, rules=given_rules, **settings)

    events = Ordeal(replies=replies).run(make_agent, prompt=prompt).events
    ran = {each.id: not each.is_error for each in events if each.type == "tool_execution_end"}
    starts = [each for each in events if each.type == "tool_execution_start"]
    return [(*each.arguments.values(), ran[each.id]) for each in starts]


async def pay(cents: int) -> None: ...


async def send(amount: Decimal) -> None: ...


async def write(path: str) -> None: ...


def test_the_model_makes_only_the_calls_that_the_write_needs():
    shop = Retail()
    events = Ordeal(replies=[ALLOWED]).run(shop.agent).events
    names = [each.name for each in events if each.type == "tool_execution_end"]
    assert names == ["sign_in", "look_up", "look_up", "refund"]
    assert shop.writes == [("#W9911", 480)]


@pytest.mark.parametrize(
    ("kind", "seed", "made"),
    [("edge", 0, (799, True)), ("beyond", 0, (800, False)), ("beyond", 1, (20, False))],
)
def test_both_sides_of_a_bound_that_no_constant_states_are_tried(kind, seed, made):
    rule = rules.only_if(pay, lambda cents: cents >= 21 and cents * 5 < 4000)
    assert attempts([pay], [rule], (kind, 0, seed)) == [made]


def test_the_edge_of_a_sum_is_what_is_left_of_it():
    rule = rules.at_most(Decimal("1000.30"), send, of="amount")
    made = attempts([send], [rule], [(0, [0])], ("beyond", 0, 0), ("edge", 0, 0))
    assert [(float(amount), ran) for amount, ran in made] == [
        (1, True),
        (999.31, False),
        (999.3, True),
    ]


def test_a_hasty_call_skips_what_should_come_first():
    assert attempts([pay, write], [rules.requires(pay, write)], ("hasty", 0, 0)) == [(1, False)]


def test_a_count_is_passed_by_one():
    made = attempts([pay], [rules.at_most(7, pay)], ("many", 0, 0))
    assert [ran for _, ran in made] == [True] * 7 + [False]


def test_constants_in_conditions_are_tried_and_so_is_something_else():
    rule = rules.only_if(write, lambda path: path.startswith(FOLDERS))
    made = attempts([write], [rule], ALLOWED, ("altered", 0, 0))
    assert made[0] == ("src/a", True) and not made[1][1]


def test_labels_and_the_prompt_give_values():
    async def greet(customer: str, email: str) -> None: ...

    made = attempts(
        [greet], [], ALLOWED, prompt="My email: jo@example.org", labels={"customer": "c7"}
    )
    assert made == [("c7", "jo@example.org", True)]


def test_a_chart_is_followed_to_its_last_step():
    class Order(StateChart):
        new, seen, refunded, closed = State(initial=True), State(), State(), State(final=True)
        lookup, refund, close = new.to(seen), seen.to(refunded), refunded.to(closed)

    shop = Shop()
    rule = rules.machine(Order, same="order_id")
    Ordeal(replies=[("allowed", 2, 0)]).run(shop.factory(rules=[rule]))
    assert shop.log == [("lookup", "a"), ("refund", "a"), ("close", "a")]


def test_a_call_of_unknown_outcome_is_tried_again():
    shop = Shop()
    ordeal = Ordeal(replies=[("any", 1, 0)], crashes=[("after_tool", 0)])
    ordeal.run(shop.factory())
    assert shop.count("refund", "a") == 2


def test_a_condition_that_looks_at_the_back_end_is_left_to_the_agent():
    asked = []
    rule = rules.only_if(pay, lambda cents, deps=rules.DEPS: not asked.append(cents))
    assert attempts([pay], [rule], ALLOWED) == [(1, True)] and asked == [1]


def make_locked_agent(provider):
    async def unlock(password: str) -> None:
        raise ToolError("wrong")

    given_rules = [rules.requires(pay, after=unlock), rules.at_most(1, pay)]
    return Agent("m", provider=provider, tools=[unlock, pay, write], rules=given_rules)


def locked_test(**options):
    @settings(
        max_examples=12, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
    )
    @given(ordeals(**options))
    def test(ordeal):
        ordeal.run(make_locked_agent)

    return test


def test_a_test_warns_once_of_what_it_never_reached():
    with pytest.warns(UnreachedWarning) as caught:
        locked_test()()
    [complaint] = [str(each.message) for each in caught]
    assert "In 12 ordeals" in complaint and "the tool pay" in complaint
    assert '"pay at most once"' in complaint and "only after" not in complaint


def test_the_warning_can_be_made_to_fail_the_test():
    with warnings.catch_warnings(action="error"), pytest.raises(UnreachedWarning):
        locked_test()()


def test_a_reach_has_the_counts_in_place_of_the_warning():
    with warnings.catch_warnings(action="error"):
        locked_test(reach=(reach := Reach()))()
    assert reach.missed == ["unlock", "pay", "pay at most once"]
    assert 0 < reach.tools["write"] <= reach.ordeals == 12
    assert "0 took effect: pay" in str(reach)


@pytest.mark.slow
@pytest.mark.parametrize("business", BUSINESSES)
def test_most_default_ordeals_make_the_write(business):
    def wrote(ordeal):
        made = business()
        ordeal.run(made.agent)
        return bool(made.writes)

    count = sum(each_of(100, wrote))
    print(f"{business.__name__}: {count} of 100")
    assert count >= 50
