from typing import get_args

import pytest
from hypothesis import Phase, find, given, seed, settings

from rho_fsm import Agent, Policy, from_json, rules, to_json, tool
from rho_fsm.errors import ConfigError
from rho_fsm.events import EndReason
from rho_fsm.formats.codec import EVENT_TYPES
from rho_fsm.ledger import Ledger
from rho_fsm.testing import Ordeal, ScriptedProvider, assert_valid, event_streams, sample_streams
from rho_fsm.testing._brief import Events
from rho_fsm.testing._stand_in import stream_of
from rho_fsm.tools import to_tool
from tests.testing import chat_window
from tests.testing.shop import SHIP, Shop

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def test_streams_are_legal_and_soon_reach_every_event_and_every_reason():
    types, reasons = set(), set()

    @SEEDED
    @given(event_streams())
    def look(events):
        assert_valid(events)
        assert [from_json(to_json(event) | {"extra": 1}) for event in events] == events
        types.update(event.type for event in events)
        reasons.update(event.reason for event in events if event.type == "agent_end")

    look()
    assert (types, len(types)) == (
        set(EVENT_TYPES) - {"tool_call_update", "tool_result_request"},
        18,
    )
    assert reasons == set(get_args(EndReason)) - {"token_cap"}


def test_a_stream_shrinks_to_little_more_than_what_is_looked_for():
    def has_retry(events):
        return any(event.type == "retry" for event in events)

    assert len(find(event_streams(), has_retry, settings=SEEDED)) <= 12


def sampled_events(tools, count=60):
    streams = [[event for _, event in timed] for _, timed in sample_streams(count, 0, tools)]
    for events in streams:
        assert_valid(events)
    return [event for events in streams for event in events]


def test_streams_use_the_given_tools_with_their_options_and_arguments_that_fit():
    tools = [to_tool(each) for each in Shop().tools(needs_approval=True)]
    events = sampled_events([*tools, "ping"])
    starts = [event for event in events if event.type == "tool_execution_start"]
    assert {start.name for start in starts} == {"lookup", "refund", "close", "ping"}
    for one in tools:
        assert not any(one.validate(each.arguments) for each in starts if each.name == one.name)
    asked = {event.name for event in events if event.type == "tool_approval_request"}
    assert asked == {"refund", "ping"}
    assert all(event.type != "tool_result_request" for event in events)


def test_an_external_tool_brings_requests_for_results_and_gets_them():
    events = sampled_events([SHIP])
    assert any(event.type == "tool_result_request" for event in events)
    assert any(event.type == "tool_execution_end" and not event.is_error for event in events)


@pytest.mark.slow
def test_the_strategy_takes_tools_too():
    def refunds(events):
        return [each for each in events if each.type == "tool_execution_start"]

    found = find(event_streams(tools=Shop().tools()[1:2]), refunds, settings=SEEDED)
    assert [(each.name, each.arguments) for each in refunds(found)] == [
        ("refund", {"order_id": "a"})
    ]


def test_with_no_tools_the_model_calls_none():
    assert not any(event.type.startswith("tool_") for event in sampled_events([]))


@pytest.mark.parametrize("tools", ["search", len, [3]])
def test_tools_that_are_no_list_of_tools_are_refused(tools):
    with pytest.raises(ConfigError, match="tool"):
        event_streams(tools=tools)


def window_test(bug, seed_number):
    """It has Hypothesis's default number of examples, and stops at the first failure."""

    @seed(seed_number)
    @settings(database=None, deadline=None, phases=[Phase.generate], report_multiple_bugs=False)
    @given(event_streams())
    def test(events):
        chat_window.check(chat_window.Window(bug), events)

    return test


@pytest.mark.slow
@pytest.mark.parametrize("bug", chat_window.BUGS)
def test_each_bug_planted_in_a_reducer_is_found_with_every_seed(bug):
    for seed_number in range(10):
        with pytest.raises(AssertionError):
            window_test(bug, seed_number)()


@pytest.mark.slow
def test_the_reducer_without_a_bug_passes_with_the_same_seeds():
    for seed_number in range(10):
        window_test(None, seed_number)()


@pytest.mark.slow
def test_a_failing_property_is_a_short_story():
    @settings(SEEDED, report_multiple_bugs=False)
    @given(event_streams())
    def test(events):
        chat_window.check(chat_window.Window(chat_window.BUGS[0]), events)

    with pytest.raises(AssertionError) as caught:
        test()
    printed = "\n".join(caught.value.__notes__)
    assert "message_start assistant, message_update 'a'" in printed
    assert len(printed.splitlines()) <= 20


def desk():
    """Its code raises, and its model would fail."""

    def never(*values):
        raise SystemExit("the user's code was run")

    def pay(cents: int) -> None:
        never()

    def look(order_id: str) -> int:
        never()

    clerk = Agent("m", provider=ScriptedProvider(), tools=[tool(pay, needs_approval=never)])
    reader = Agent("m", provider=ScriptedProvider(), tools=[look])
    return Agent(
        "m",
        provider=ScriptedProvider(),
        tools=[clerk.as_tool("clerk", "Pays.", nested=True), reader.as_tool("reader", "Reads.")],
        rules=[
            rules.only_if(pay, lambda total=rules.latest(look): never(), name="within the total"),
            rules.at_most(1, pay, scope="shared", otherwise=rules.ask("lead"), name="once"),
        ],
        ledger=Ledger(":memory:"),
        policy=Policy(stream_tool_calls=True),
        before_tool_call=never,
    )


@pytest.mark.slow
def test_an_agents_streams_have_its_children_its_rules_and_its_streamed_arguments():
    seen = set()

    @settings(SEEDED, max_examples=60)
    @given(event_streams(agent=desk()))
    def look(events):
        assert_valid(events)
        assert "SystemExit" not in repr(list(events))
        for event in map(to_json, events):
            carried = event.get("partial") if isinstance(event.get("partial"), dict) else {}
            seen.update([event["type"], *event.get("roles", ()), f"carried {carried.get('type')}"])
            seen.update(each["rule"] for each in carried.get("objections", ()))
            seen.add(f"child {event.get('child', {}).get('name')}")

    look()
    assert {"tool_call_update", "lead", "within the total", "child look"} <= seen
    assert {"carried tool_execution_end", "carried retry", "carried agent_end"} <= seen


def test_an_agents_stream_is_the_same_each_time():
    ordeal = Ordeal([("cut", 1)], replies=[("allowed", 0, 0), ("again", 0, 0)])
    first, second = (stream_of(desk(), 3, ordeal, [1, 2]) for _ in range(2))
    assert str(Events(first)) == str(Events(second))
    assert any(each.type == "tool_approval_request" for each in first)


@pytest.mark.parametrize("options", [{"agent": desk}, {"agent": desk(), "tools": []}])
def test_only_one_agent_is_taken(options):
    with pytest.raises(ConfigError, match="agent="):
        event_streams(**options)
