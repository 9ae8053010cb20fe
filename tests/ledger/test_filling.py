"""Calls that a session made without its ledger count under shared rules all the same."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from rho_fsm import Approve, ToolOutput, external_tool, rules, sessions, tool
from rho_fsm.base import times
from rho_fsm.errors import ConfigError
from rho_fsm.ledger import Ledger, LedgerError
from rho_fsm.testing import call
from tests.ledger.shop import LEAD, ONCE, results

STORED = Path(__file__).parents[1] / "stored"
NO_LEDGER = {"ledger": None, "rules": ()}
SUM = rules.at_most(1000, "refund", of="cents", scope="shared")
FIELDS = {"order": {"type": "string"}, "cents": {"type": "integer"}}
BY_HAND = external_tool("refund", "Refund by hand.", {"type": "object", "properties": FIELDS})


def chat(shop, *script, **settings):
    """Returns the session."""
    agent = shop.agent(*script, **settings)
    agent.run_sync("Go.")
    return agent.store


def old_chat(shop, order="A", cents=100, how="pay", **settings):
    return chat(shop, call("refund", order=order, cents=cents, how=how), **NO_LEDGER | settings)


def used(shop, rule=SUM):
    return int(shop.refund("big", 5000, rules=[rule]).objections[0].values["used"])


def test_making_a_rule_shared_does_not_let_a_chat_refund_again(shop):
    store = old_chat(shop, rules=[rules.at_most(1, "refund", same="order")])
    assert shop.refund(session=store).cause == "refused"
    assert shop.refund().cause == "refused"
    assert shop.paid == [("A", 100)]


def test_a_ledger_can_be_filled_from_old_sessions_without_a_run(shop):
    stores = [old_chat(shop, how, how=how) for how in ("pay", "fail", "crash")]
    before = [list(store.load()) for store in stores]
    for expected in (1, 0):
        assert [shop.agent(session=store).fill_ledger() for store in stores] == [expected] * 3
    assert [list(store.load()) for store in stores] == before
    causes = [shop.refund(order).cause for order in ("pay", "fail", "crash")]
    assert causes == ["refused", "returned", "refused"]
    with pytest.raises(ConfigError, match="pass ledger="):
        shop.agent(**NO_LEDGER).fill_ledger()


@pytest.mark.parametrize("resolver", ["ledger", "agent"])
def test_an_old_call_of_unknown_outcome_is_listed_and_can_be_resolved(shop, resolver):
    agent = shop.agent(session=old_chat(shop, how="crash"))
    agent.fill_ledger()
    [doubt] = shop.ledger.unresolved()
    if resolver == "ledger":
        shop.ledger.resolve(doubt.session_id, doubt.id, happened=False)
    else:
        agent.resolve(doubt.id, happened=False)
    agent.run_sync("Well?")
    assert (agent.unresolved, shop.ledger.unresolved(), used(shop)) == ([], [], 0)


@pytest.mark.parametrize("made_with", ["no ledger", "this ledger", "a lost ledger"])
def test_a_call_counts_once_in_all_the_copies_of_its_session(shop, made_with):
    ledger = {"no ledger": None, "this ledger": shop.ledger, "a lost ledger": Ledger(":memory:")}
    store = old_chat(shop, ledger=ledger[made_with])
    for copy in (sessions.fork(store), store, sessions.MemoryStore(store.load()), store):
        chat(shop, session=copy)
        assert used(shop) == 100


def test_equal_calls_of_two_sessions_both_count(shop):
    for store in [old_chat(shop), old_chat(shop)]:
        chat(shop, session=store)
    assert used(shop) == 200


def test_calls_between_two_that_the_ledger_has_are_added(shop):
    store = old_chat(shop, "A", 1, ledger=shop.ledger)
    old_chat(shop, "B", 20, session=store)
    old_chat(shop, "C", 300, session=store, ledger=shop.ledger)
    assert used(shop) == 321


@pytest.mark.parametrize("had_them", [True, False])
def test_pruned_calls_do_not_come_back(shop, monkeypatch, had_them):
    ledger = shop.ledger if had_them else None
    store = old_chat(shop, "A", 1, ledger=ledger)
    old_chat(shop, "B", 20, "crash", session=store, ledger=ledger)
    later = times.now() + 1000
    monkeypatch.setattr(times, "now", lambda: later)
    for before in (later, 1):
        shop.ledger.prune(before=times.to_datetime(before))
    chat(shop, session=store)
    assert used(shop) == 20


def test_an_old_call_keeps_its_time(shop, monkeypatch):
    hourly = rules.at_most(1000, "refund", of="cents", within=timedelta(hours=1), scope="shared")
    stores, began = [], times.now()
    for minutes, cents in [(0, 1), (50, 20), (70, 300)]:
        monkeypatch.setattr(times, "now", lambda minutes=minutes: began + minutes * 60_000)
        stores.append(old_chat(shop, cents=cents))
    assert used(shop, hourly) == 0
    for store in reversed(stores):
        chat(shop, session=store)
    assert used(shop, hourly) == 320


def test_an_old_call_cannot_satisfy_a_rule_that_a_later_call_has_undone(shop):
    def change(order: str) -> str:
        return "changed"

    rule = rules.requires("refund", after="look_up", since="change", same="order", scope="shared")
    settings = {"rules": [rule], "tools": [*shop.tools, change]}
    store = chat(shop, call("look_up", order="A"), **NO_LEDGER)
    chat(shop, call("change", order="A"), **settings)
    assert shop.refund(session=store, **settings).cause == "refused"
    shop.ledger.prune(before=times.to_datetime(1))  # It counts all the calls again.
    assert shop.refund(**settings).cause == "refused"
    chat(shop, call("look_up", order="A"), **settings)
    assert shop.refund(**settings).cause == "returned"


@pytest.mark.parametrize("read_only", [True, False])
def test_a_read_is_added_once_a_shared_rule_names_its_tool(shop, read_only):
    store = chat(shop, call("look_up", order="A"), call("refund", order="B"))
    assert shop.agent(session=store).fill_ledger() == 0
    rule = rules.never("refund", after_reading="look_up", scope="shared")
    tools = [shop.tools[0], tool(shop.tools[1], read_only=read_only)]
    assert shop.refund(session=store, rules=[rule], tools=tools).cause == "refused"


def test_an_old_call_has_its_stored_labels_or_else_the_agents(shop):
    each = rules.at_most(1, "refund", same=rules.label("customer"), scope="shared")
    shop.agent(session=old_chat(shop), rules=[each], labels={"customer": 7}).fill_ledger()
    shop.agent(session=old_chat(shop, labels={"customer": 8})).fill_ledger()
    causes = [shop.refund(rules=[each], labels={"customer": c}).cause for c in (7, 8, 9)]
    assert causes == ["refused", "refused", "returned"]


def test_an_old_call_counts_as_it_was_edited_and_by_a_new_function(shop):
    agent = shop.agent(call("refund", order="A", cents=900), ledger=None, rules=[LEAD])
    [pending] = agent.run_sync("Go.").pending
    agent.resume_sync({pending.id: Approve({"order": "A", "cents": 30}, role="lead")})
    chat(shop, session=agent.store)
    assert used(shop, rules.at_most(1000, "refund", lambda cents: 2 * cents, scope="shared")) == 60


@pytest.mark.parametrize("nested", [True, False])
def test_a_sub_agents_old_call_counts(shop, nested):
    child = shop.agent(call("refund", order="A"), **NO_LEDGER)
    tools = [child.as_tool("ask", "Ask.", nested=nested)]
    chat(shop, session=chat(shop, call("ask", task="Go."), tools=tools, **NO_LEDGER))
    assert shop.refund().cause == "refused"


@pytest.mark.parametrize(("is_error", "cause"), [(True, "returned"), (False, "refused")])
def test_an_outside_call_that_began_before_the_ledger_holds_its_place(shop, is_error, cause):
    tools = [BY_HAND]
    store = chat(shop, call("refund", order="A"), tools=tools, **NO_LEDGER)
    agent = shop.agent(session=store, tools=tools)
    agent.fill_ledger()
    assert shop.refund().cause == "refused"
    agent.resume_sync({agent.pending[0].id: ToolOutput("So.", is_error=is_error)})
    assert (shop.refund().cause, shop.ledger.unresolved()) == (cause, [])


@pytest.mark.parametrize("asked_under", [None, ":memory:"])
def test_filling_lists_the_calls_that_wait_so_that_they_can_be_approved(shop, asked_under):
    earlier = {"ledger": Ledger(asked_under), "rules": [ONCE, LEAD]} if asked_under else {}
    stores = [old_chat(shop, cents=900, **{"rules": [LEAD]} | earlier) for _ in "ab"]
    agents = [shop.agent(session=store, rules=[ONCE, LEAD]) for store in stores]
    assert [agent.fill_ledger() for agent in agents] == [0, 0]
    for agent, listed in zip(agents, shop.ledger.waiting("lead"), strict=True):
        agent.resume_sync({listed.id: Approve(role="lead")})
    assert (shop.paid, shop.ledger.waiting()) == ([("A", 900)], [])


@pytest.mark.parametrize("how", ["fail", "crash"])
def test_a_correction_reaches_the_session_and_so_an_audit_and_the_next_ledger(shop, how):
    agent = shop.agent(call("refund", order="A", how=how))
    agent.run_sync("Go.")
    earlier = sessions.fork(agent.store)
    for happened in (False, True):
        shop.ledger.resolve(agent.session_id, results(agent)[0].call_id, happened)
        agent.run_sync("Well?")
    other = old_chat(shop)
    assert [each.certain for each in rules.audit([ONCE], [earlier, agent.store, other])] == [True]
    replacement = Ledger(":memory:")
    shop.agent(session=agent.store, ledger=replacement).fill_ledger()
    assert shop.refund(ledger=replacement).cause == "refused"


def test_earlier_calls_can_be_given_a_label_by_their_session(shop):
    def label(recorded):
        recorded.labels["customer"] = {store.session_id: "c7"}[recorded.session_id]

    each = rules.at_most(1, "refund", same=rules.label("customer"), scope="shared")
    store = old_chat(shop, ledger=shop.ledger)
    assert shop.ledger.rewrite(label) == 1
    causes = [shop.refund(rules=[each], labels={"customer": c}).cause for c in ("c7", "c8")]
    assert causes == ["refused", "returned"]


def test_imported_calls_are_added_only_on_request(shop):
    function = {"name": "refund", "arguments": '{"order": "A", "cents": 100}'}
    made = {"id": "c", "type": "function", "function": function}
    history = [
        {"role": "user", "content": "Refund it."},
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c", "content": "refunded"},
    ]
    store = chat(shop, session=sessions.from_messages(history))
    assert used(shop) == 0
    assert [shop.agent(session=store).fill_ledger() for _ in range(2)] == [1, 0]
    assert shop.refund(session=store).cause == "refused"
    alike = [sessions.from_messages(history) for _ in range(20)]
    assert sum(shop.agent(session=each).fill_ledger() for each in alike) == 20


def test_a_typed_result_is_not_added(shop):
    agent = shop.agent(call("final_result", value=7), output=int)
    assert (agent.run_sync("Go.").output, agent.fill_ledger()) == (7, 0)


@pytest.mark.parametrize("is_error", [True, False])
def test_an_open_call_that_a_fork_added_first_is_settled_by_its_source(shop, is_error):
    tools = [BY_HAND]
    store = chat(shop, call("refund", order="A", cents=100), tools=tools, **NO_LEDGER)
    twin = shop.agent(session=sessions.fork(store), tools=tools)
    twin.fill_ledger()
    agent = shop.agent(session=store, tools=tools)
    agent.resume_sync({agent.pending[0].id: ToolOutput("So.", is_error=is_error)})
    assert twin.fill_ledger() == 0
    assert (used(shop), shop.ledger.unresolved()) == (0 if is_error else 100, [])


def test_a_call_that_a_fork_added_in_doubt_takes_its_sources_answer(shop):
    store = old_chat(shop, how="crash")
    shop.agent(session=sessions.fork(store)).fill_ledger()
    agent = shop.agent(session=store)
    agent.resolve(agent.unresolved[0].id, happened=False)
    agent.fill_ledger()
    assert (used(shop), shop.ledger.unresolved()) == (0, [])


def test_copies_that_fill_at_once_add_each_call_once(shop):
    store = chat(shop, *[call("refund", order=str(n), cents=1) for n in range(8)], **NO_LEDGER)
    agents = [shop.agent(session=sessions.fork(store)) for _ in range(4)]
    assert used(shop) == 0
    with ThreadPoolExecutor(len(agents)) as pool:
        assert sum(pool.map(lambda agent: agent.fill_ledger(), agents)) == 8
    assert used(shop) == 8


def test_a_call_that_ended_after_the_time_of_a_pruning_is_added(shop, monkeypatch):
    agent = shop.agent(call("refund", order="A"), tools=[BY_HAND], **NO_LEDGER)
    [pending], began = agent.run_sync("Go.").pending, times.now()
    monkeypatch.setattr(times, "now", lambda: began + 2000)
    agent = shop.agent(session=agent.store, tools=[BY_HAND], **NO_LEDGER)
    agent.resume_sync({pending.id: ToolOutput("Paid.")})
    shop.ledger.prune(before=times.to_datetime(began + 1000))
    assert shop.refund(session=agent.store).cause == "refused"


@pytest.mark.parametrize("made_with", [None, ":memory:"])
@pytest.mark.parametrize(("failures", "cause"), [(1, "refused"), (2, "unavailable")])
def test_no_call_is_judged_until_the_earlier_ones_are_added(shop, made_with, failures, cause):
    def add_or_fail(lacking):
        if lacking[1].booking.call.arguments["order"] == "B" and next(attempts) < failures:
            raise LedgerError("here", "is full", "no room")
        return add(lacking)

    ledger = made_with and Ledger(made_with)
    store = old_chat(shop, "B", session=old_chat(shop, ledger=ledger), ledger=ledger)
    attempts, add, shop.ledger.book.add = itertools.count(), shop.ledger.book.add, add_or_fail
    assert shop.refund("B", session=store).cause == cause
    assert (shop.refund("B", session=store).cause, used(shop)) == ("refused", 200)


def test_a_ledger_that_loses_its_calls_gets_them_again_at_the_next_run(shop):
    def forget(transaction):
        for table in ("calls", "registers"):
            transaction.write(f"DELETE FROM rho_fsm_ledger_{table}")

    store = chat(shop, call("refund", order="A"), call("refund", order="B"))
    for _ in range(2):
        chat(shop, session=store)
    shop.ledger.book.database.run("alone", forget)
    assert shop.refund("A", session=store).cause == "refused"


def test_a_pruned_ledger_that_is_restored_gets_an_added_call_again(shop):
    def restore(transaction):
        transaction.write("DELETE FROM rho_fsm_ledger_calls")
        transaction.write("DELETE FROM rho_fsm_ledger_registers WHERE address <> '~pruned'")

    shop.ledger.prune(before=times.to_datetime(1000))
    store = chat(shop, session=old_chat(shop))
    shop.ledger.book.database.run("alone", restore)
    assert shop.refund(session=store).cause == "refused"


def test_a_run_reads_only_the_calls_since_the_last_one(shop, monkeypatch):
    store, sizes, lacks = sessions.MemoryStore(), [], shop.ledger.book.lacks
    monkeypatch.setattr(shop.ledger.book, "lacks", lambda c: sizes.append(len(c)) or lacks(c))
    for order in "ABCDEF":
        shop.refund(order, session=store)
    assert max(sizes) == 2


@pytest.mark.parametrize("made_with", [None, ":memory:"])
def test_if_copies_disagree_the_call_took_effect(shop, made_with):
    store = old_chat(shop, how="crash", ledger=made_with and Ledger(made_with))
    copies = {False: sessions.fork(store), True: store}
    for happened, copy in copies.items():
        agent = shop.agent(session=copy, **NO_LEDGER)
        agent.resolve(agent.unresolved[0].id, happened)
        shop.agent(session=copy).fill_ledger()
    assert used(shop) == 100


def test_a_call_that_was_added_in_doubt_counts_once_and_can_be_corrected(shop):
    store = old_chat(shop, how="crash")
    for copy in (store, sessions.fork(store)):
        chat(shop, session=copy)
    [doubt] = shop.ledger.unresolved()
    for happened in (False, True):
        shop.ledger.resolve(doubt.session_id, doubt.id, happened)
        chat(shop, session=store)
        chat(shop, session=sessions.fork(store))
        assert used(shop) == 100 * happened


@pytest.mark.parametrize("had_it", [True, False])
def test_a_call_that_was_resolved_and_pruned_comes_back_from_no_copy(shop, monkeypatch, had_it):
    store = old_chat(shop, how="crash", ledger=shop.ledger if had_it else None)
    earlier, began = sessions.fork(store), times.now()
    monkeypatch.setattr(times, "now", lambda: began + 2000)
    agent = shop.agent(session=store)
    agent.resolve(agent.unresolved[0].id, happened=True)
    assert shop.ledger.prune(before=times.to_datetime(began + 1000)) == 1
    assert [shop.agent(session=each).fill_ledger() for each in (store, earlier)] == [0, 0]


def test_a_session_of_an_earlier_release_counts_as_it_does_under_a_rule_of_its_own(shop, tmp_path):
    def refund(order: int, how: str = "") -> str:
        return "ok"

    def counted(scope):
        rule = rules.at_most(100, "refund", of=lambda order: 10 ** (order - 1), scope=scope)
        path = shutil.copy(STORED / "rules-2.jsonl", tmp_path / f"{scope}.jsonl")
        ledger = shop.ledger if scope == "shared" else None
        agent = shop.agent(
            call("refund", order=9), tools=[refund], rules=[rule], session=path, ledger=ledger
        )
        agent.run_sync("Go.", on_pending="cancel")
        return results(agent)[-1].objections[0].values["used"]

    assert counted("shared") == counted("session") != "0"
