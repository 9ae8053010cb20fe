"""The reference reducer, judged by what the session has stored and what waits."""

from functools import reduce

import pytest

from rho_fsm import Agent, Approve, rules
from rho_fsm.entries import MessageEntry
from rho_fsm.formats import records
from rho_fsm.providers import ProviderError
from rho_fsm.testing import Bubble, ChatWindow, ScriptedProvider, call, monitored, sample_streams
from tests.testing.shop import SHIP, Shop
from tests.testing.trials import each_of


def window_after(events):
    return reduce(ChatWindow.after, events, ChatWindow())


def test_text_grows_and_a_retry_takes_it_back():
    dropped = ProviderError("dropped", "transient", retry_after=0)
    agent = Agent("m", provider=ScriptedProvider([["Let me", dropped], "Hello there"]))
    with monitored(agent) as events:
        agent.run_sync("Hi")
    windows = [window_after(events[: at + 1]) for at in range(len(events))]
    shown = [(each.bubbles[-1].text, each.retrying) for each in windows if each.bubbles]
    assert list(dict.fromkeys(shown)) == [
        *(("Hi", False), ("Let", False), ("Let me", False)),
        *(("Hi", True), ("Hello", False), ("Hello there", False)),
    ]
    assert windows[-1] == ChatWindow((Bubble("user", "Hi"), Bubble("assistant", "Hello there")))


def test_a_card_follows_its_call_across_a_pause_and_an_edit():
    script = [["Sure.", call("refund", order_id="a")], "Done."]
    agent = Shop().factory({"needs_approval": True})(ScriptedProvider(script))
    with monitored(agent) as events:
        agent.run_sync("Go")
        [waiting] = window_after(events).cards
        agent.resume_sync({waiting.id: Approve({"order_id": "c"})})
    window = window_after(events)
    assert waiting.status == "needs_approval"
    assert [each.text for each in window.bubbles] == ["Go", "Sure.", "Done."]
    [card] = window.cards
    assert (card.arguments["order_id"], card.status, card.result) == ("c", "ended", "refunded")


def test_nothing_is_left_in_motion_at_the_end_of_a_run():
    for _, timed in sample_streams(40):
        window = ChatWindow()
        for _, event in timed:
            window = window.after(event)
            if event.type == "agent_end":
                assert not (window.busy or window.retrying or window.compacting)
                assert not any(each.streaming for each in window.bubbles)
                left = {each.status for each in window.cards} - {"ended"}
                assert "running" not in left and not (left and event.reason == "done")
                assert left or event.reason != "paused"


@pytest.mark.parametrize("count", [8, pytest.param(80, marks=pytest.mark.slow)])
def test_the_window_agrees_with_the_agent_after_each_run(count):
    def trial(ordeal):
        windows, shop, pairs = [ChatWindow()], Shop(), []

        def make_agent(provider):
            child = shop.factory({"needs_approval": True}, [SHIP])(provider)
            more = [SHIP, child.as_tool("helper", "Helps.", nested=True)]
            ask = rules.never("close", otherwise="ask")
            agent = shop.factory(more_tools=more, rules=[ask])(provider)

            def on_event(session_id, event):
                windows.append(windows[-1].after(event))
                if event.type == "agent_end":
                    pairs.append((shown_in(windows[-1]), stored_in(agent)))

            agent.subscribe(on_event)
            return agent

        ordeal.run(make_agent)
        assert pairs
        for (bubbles, cards, dialogs), (said, results, pending) in pairs:
            assert bubbles == said and cards.keys() == results.keys()
            assert all(results[call_id].endswith(text) for call_id, text in cards.items())
            # A call that has been answered may be held up by another that has not.
            assert dialogs.items() >= pending.items() and bool(dialogs) == bool(pending)

    each_of(count, trial)


def shown_in(window):
    results = {each.id: each.result for each in window.cards if each.status == "ended"}
    waiting = {each.id: each.status for each in window.cards if each.status.startswith("needs")}
    return [(each.role, each.text) for each in window.bubbles], results, waiting


def stored_in(agent):
    messages = [each.message for each in agent.entries if isinstance(each, MessageEntry)]
    said = [(each.role, each.text) for each in messages if each.role != "toolResult" and each.text]
    results = {each.call_id: each.text for each in messages if each.role == "toolResult"}
    early = [records.record_in(each) for each in agent.entries]
    results |= {r.message.call_id: r.message.text for r in early if type(r) is records.ToolResult}
    return said, results, {each.id: f"needs_{each.needs}" for each in agent.pending}
