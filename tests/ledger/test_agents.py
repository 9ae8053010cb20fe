"""Agents that share a ledger."""

import asyncio
import shutil
import threading
from datetime import timedelta

import pytest

from rho_fsm import Approve, Policy, ToolOutput, external_tool, rules, sessions, tool
from rho_fsm.base import times
from rho_fsm.base.loops import running_loop
from rho_fsm.entries import CustomEntry
from rho_fsm.errors import RefusedError
from rho_fsm.ledger import Ledger
from rho_fsm.testing import call
from tests.ledger.shop import LEAD, ONCE, Shop, results


def test_a_second_session_cannot_refund_the_same_order(shop):
    causes = [shop.refund(order).cause for order in "AAB"]
    assert causes == ["returned", "refused", "returned"]
    assert shop.paid == [("A", 100), ("B", 100)]
    assert shop.ledger.unresolved() == []


def test_a_call_that_failed_frees_its_place(shop):
    assert [shop.refund(how=how).cause for how in ("fail", "pay")] == ["failed", "returned"]


def test_two_chats_wait_for_the_lead_who_approves_both_and_one_is_paid(shop):
    settings = {"rules": [ONCE, LEAD], "labels": {"customer": "c7"}}
    chats = [shop.agent(call("refund", order="A", cents=900), **settings) for _ in range(2)]
    assert [chat.run_sync("Refund it.").reason for chat in chats] == ["paused", "paused"]
    waiting = shop.ledger.waiting("lead", customer="c7")
    assert [(each.session_id, each.arguments["cents"]) for each in waiting] == [
        (chat.session_id, 900) for chat in chats
    ]
    assert shop.ledger.waiting("finance") == shop.ledger.waiting(customer="c8") == []
    for chat, each in zip(chats, waiting, strict=True):
        chat.resume_sync({each.id: Approve(by="lead@example.com", role="lead")})
    assert [results(chat)[0].cause for chat in chats] == ["returned", "refused"]
    assert (shop.paid, shop.ledger.waiting()) == ([("A", 900)], [])


@pytest.mark.parametrize("happened", [True, False])
def test_the_session_takes_up_what_the_ledger_was_told(shop, happened):
    agent = shop.agent(call("refund", order="A", how="crash"))
    agent.run_sync("Refund it.")
    [doubt] = shop.ledger.unresolved()
    assert (doubt.session_id, doubt.name, doubt.may_be_running) == (
        agent.session_id,
        "refund",
        False,
    )
    assert not shop.refund().objections[0].certain

    shop.ledger.resolve(doubt.session_id, doubt.id, happened=happened)
    shop.ledger.resolve(doubt.session_id, doubt.id, happened=happened)
    assert shop.ledger.unresolved() == []
    assert shop.refund().cause == ("refused" if happened else "returned")

    agent.run_sync("Well?")
    agent.run_sync("And now?")
    assert agent.unresolved == []
    assert [e.custom_type for e in agent.entries if e.type == "custom_message"] == ["rho.resolved"]


@pytest.mark.parametrize("has_run_since", [False, True])
def test_a_call_that_was_resolved_too_early_can_be_found_to_have_happened(shop, has_run_since):
    agent = shop.agent(call("refund", order="A", how="crash"))
    agent.run_sync("Refund it.")
    [doubt] = shop.ledger.unresolved()
    shop.ledger.resolve(doubt.session_id, doubt.id, happened=False)
    if has_run_since:
        agent.run_sync("Well?")
    shop.ledger.resolve(doubt.session_id, doubt.id, happened=True)
    with pytest.raises(RefusedError, match="is not unresolved: it took effect"):
        shop.ledger.resolve(doubt.session_id, doubt.id, happened=False)
    assert shop.refund(session=agent.store).cause == shop.refund().cause == "refused"
    assert (len(shop.paid), shop.ledger.unresolved()) == (1, [])


def test_the_ledger_hears_what_the_session_was_told(shop):
    agent = shop.agent(call("refund", order="A", how="crash"))
    agent.run_sync("Refund it.")
    agent.resolve(agent.unresolved[0].id, happened=False)
    assert shop.ledger.unresolved() == []
    assert shop.refund().cause == "returned"


def test_renaming_a_rule_or_changing_its_limit_forgets_nothing(shop):
    shop.refund(rules=[])
    twice = rules.at_most(2, "refund", same="order", scope="shared", name="twice")
    assert [shop.refund(rules=[rule]).cause for rule in (ONCE, twice, twice)] == [
        "refused",
        "returned",
        "refused",
    ]


def test_a_label_keeps_customers_apart(shop):
    rule = rules.at_most(1, "refund", same=rules.label("customer"), scope="shared")
    causes = [shop.refund(rules=[rule], labels={"customer": each}).cause for each in (7, 8, "7")]
    assert causes == ["returned", "returned", "refused"]


def test_an_amount_is_worked_out_for_the_calls_of_agents_without_the_function(shop):
    rule = rules.at_most(1000, "refund", of=lambda cents: 2 * cents, scope="shared")
    for stated in ([], [rule], [], [rule], []):
        assert shop.refund(cents=100, rules=stated).cause == "returned"
    assert shop.refund(cents=1, rules=[rule]).objections[0].values["used"] == "1000"


def test_an_amount_that_cannot_be_worked_out_leaves_no_room(shop):
    def amount(cents, rate=rules.DEPS):
        return cents * rate

    settings = {"rules": [rules.at_most(1000, "refund", amount, same="order", scope="shared")]}
    shop.refund(rules=[])
    assert "cannot be worked out" in shop.refund(deps=1, **settings).text
    assert shop.refund("B", deps=1, **settings).cause == "returned"


def test_a_request_names_every_rule_and_an_approved_call_counts(shop):
    asking = [
        rules.at_most(1, "refund", scope="shared", otherwise=rules.ask("lead"), name="count"),
        rules.at_most(
            150, "refund", "cents", scope="shared", otherwise=rules.ask("cfo"), name="sum"
        ),
    ]
    shop.refund(rules=asking)
    agent = shop.agent(call("refund", order="B"), rules=asking)
    [pending] = agent.run_sync("Refund it.").pending
    assert (pending.rules, shop.ledger.unresolved()) == (("count", "sum"), [])
    agent.resume_sync({pending.id: Approve(role="lead")})
    assert [each.roles for each in shop.ledger.waiting()] == [("cfo",)]
    agent.resume_sync({pending.id: Approve(role="cfo")})
    assert shop.refund("B").cause == "refused"
    assert (len(shop.paid), shop.ledger.waiting()) == (2, [])


def test_a_call_leaves_the_inbox_at_its_deadline(shop, monkeypatch):
    rule = rules.never("refund", otherwise=rules.ask("lead", expires=timedelta(hours=1)))
    shop.agent(call("refund", order="A"), rules=[rule]).run_sync("Refund it.")
    [listed] = shop.ledger.waiting()
    monkeypatch.setattr(times, "now", lambda: times.to_milliseconds(listed.expires))
    assert shop.ledger.waiting() == []


@pytest.mark.parametrize(("how", "cause"), [("fail", "returned"), ("pay", "refused")])
def test_a_call_waits_for_the_running_call_that_its_verdict_depends_on(shop, how, cause):
    async def race():
        shop.gate = asyncio.Event()
        first, second = [shop.agent(call("refund", order="A", how=each)) for each in (how, "pay")]
        runs = [asyncio.create_task(first.run("Go."))]
        await shop.begun.wait()
        runs.append(asyncio.create_task(second.run("Go.")))
        await asyncio.sleep(0.1)
        assert results(second) == []
        shop.gate.set()
        await asyncio.gather(*runs)
        return results(second)[0]

    assert asyncio.run(race()).cause == cause
    assert len(shop.paid) == 1


def test_a_call_that_has_run_for_too_long_counts_as_of_unknown_outcome(place):
    async def race(shop):
        shop.gate = asyncio.Event()
        first, second = [shop.agent(call("refund", order="A")) for _ in range(2)]
        running = asyncio.create_task(first.run("Go."))
        await shop.begun.wait()
        await second.run("Go.")
        assert [each.may_be_running for each in await shop.ledger.unresolved_async()] == [True]
        shop.gate.set()
        await running
        return results(second)[0]

    with Ledger(place, patience=timedelta(milliseconds=50)) as ledger:
        assert "is unknown" in asyncio.run(race(Shop(ledger))).text


def test_a_stop_ends_the_wait_and_leaves_nothing_reserved(shop):
    async def race():
        shop.gate = asyncio.Event()
        first, second = [shop.agent(call("refund", order="A", how="fail")) for _ in range(2)]
        runs = [asyncio.create_task(first.run("Go."))]
        await shop.begun.wait()
        runs.append(asyncio.create_task(second.run("Go.")))
        await asyncio.sleep(0.05)
        second.stop()
        assert (await runs[1]).reason == "stopped"
        shop.gate.set()
        await runs[0]

    asyncio.run(race())
    assert shop.ledger.unresolved() == []
    assert shop.refund().cause == "returned"


def test_the_calls_of_one_reply_share_a_limit(shop):
    agent = shop.agent([call("refund", order="A", how=how) for how in ("fail", "pay", "pay")])
    agent.run_sync("Go.")
    assert [each.cause for each in results(agent)] == ["failed", "returned", "refused"]
    assert len(shop.paid) == 1


def test_an_external_call_waits_and_a_late_result_settles_it(shop):
    schema = {"type": "object", "properties": {"order": {"type": "string"}}}
    refund = external_tool("refund", "Refund an order by hand.", schema)
    agent = shop.agent(call("refund", order="A"), tools=[refund])
    agent.run_sync("Go.")
    [listed] = shop.ledger.waiting()
    assert (listed.needs, shop.ledger.unresolved()) == ("result", [])
    with pytest.raises(RefusedError, match="waits for an answer"):
        shop.ledger.resolve(listed.session_id, listed.id, happened=False)
    assert shop.refund().cause == "refused"

    agent.run_sync("Never mind.", on_pending="cancel")
    assert (shop.ledger.waiting(), [c.id for c in shop.ledger.unresolved()]) == ([], [listed.id])
    agent.give_result(listed.id, ToolOutput("declined", is_error=True))
    assert shop.refund().cause == "returned"


@pytest.mark.parametrize("resolver", ["ledger", "agent"])
def test_a_result_for_a_call_that_was_resolved_is_refused_with_the_cause(shop, resolver):
    refund = external_tool("refund", "Refund by hand.", {"type": "object", "properties": {}})
    agent = shop.agent(call("refund"), tools=[refund], rules=[])
    [pending] = agent.run_sync("Go.").pending
    agent.run_sync("Never mind.", on_pending="cancel")
    if resolver == "ledger":
        shop.ledger.resolve(agent.session_id, pending.id, happened=False)
    else:
        agent.resolve(pending.id, happened=False)
    with pytest.raises(RefusedError, match=r"too late.* been resolved"):
        agent.give_result(pending.id, ToolOutput("paid"))
    with pytest.raises(RefusedError, match=r"too late.* been resolved.* ledger\.resolve"):
        agent.resume_sync({pending.id: ToolOutput("paid")})
    with pytest.raises(RefusedError, match=r"unknown outcome: .* been resolved"):
        agent.resolve(pending.id, happened=True)


def test_a_waiting_call_leads_to_its_sessions_file_wherever_that_last_ran(shop, tmp_path):
    wish, moved = call("refund", order="A", cents=900), tmp_path / "moved.jsonl"
    for session in (tmp_path / "chat.jsonl", None):
        shop.agent(wish, rules=[LEAD], session=session).run_sync("Go.")
    files = [each.session_file for each in shop.ledger.waiting()]
    assert files == [str(tmp_path / "chat.jsonl"), None]
    shop.agent(rules=[LEAD], session=shutil.move(files[0], moved)).resume_sync()
    listed = shop.ledger.waiting()[0]
    agent = shop.agent(rules=[LEAD], session=listed.session_file)
    agent.resume_sync({listed.id: Approve(role="lead")})
    assert shop.paid == [("A", 900)]


def test_a_fork_neither_lists_nor_resolves_the_calls_of_its_source(shop):
    agent = shop.agent(call("refund", order="A", how="crash"))
    agent.run_sync("Go.")
    twin = shop.agent(session=sessions.fork(agent.store))
    twin.resolve(twin.unresolved[0].id, happened=False)
    assert [each.session_id for each in shop.ledger.unresolved()] == [agent.session_id]


def test_a_session_restored_from_a_backup_cannot_make_its_call_again(shop, tmp_path):
    path, backup = tmp_path / "chat.jsonl", tmp_path / "backup.jsonl"
    agent = shop.agent(call("refund", order="A", cents=900), rules=[LEAD], session=path)
    answer = {agent.run_sync("Go.").pending[0].id: Approve(role="lead")}
    shutil.copy(path, backup)
    agent.resume_sync(answer)
    restored = shop.agent(rules=[LEAD], session=backup)
    restored.resume_sync(answer)
    assert "has been made before" in results(restored)[0].text
    assert len(shop.paid) == 1


def test_a_waiting_call_has_the_labels_that_its_session_stored(shop):
    first = shop.agent(rules=[LEAD], labels={"customer": "c7"})
    first.run_sync("Hello.")
    shop.agent(call("refund", order="A", cents=900), rules=[LEAD], session=first.store).run_sync(
        "Go"
    )
    assert [each.labels for each in shop.ledger.waiting()] == [{"customer": "c7"}]


def test_the_ledger_stays_through_configure_and_a_side_question_leaves_it_alone(shop, place):
    agent = shop.agent("Hi.", call("refund", order="A", cents=900), rules=[LEAD], ledger=place)
    store = agent.store
    agent.configure(system="Be brief.")
    assert agent.ledger == agent.settings["ledger"] == shop.ledger
    assert agent.store is agent.settings["session"] is store
    agent.run_sync("Hello.")
    agent.run_sync("Go.")
    assert asyncio.run(agent.side_ask("What now?")) == "Done."
    assert [each.session_id for each in shop.ledger.waiting()] == [agent.session_id]


def test_no_transaction_runs_on_the_event_loop(shop, monkeypatch):
    database, on_a_loop = shop.ledger.book.database, []
    run = database.run

    def watched(mode, work):
        on_a_loop.append(running_loop() is not None)
        return run(mode, work)

    async def use_everything():
        agent = shop.agent(call("refund", order="A", cents=900, how="crash"), rules=[ONCE, LEAD])
        await agent.run("Go.")
        [listed] = await shop.ledger.waiting_async("lead")
        await agent.resume({listed.id: Approve(role="lead")})
        agent.resolve(listed.id, happened=True)
        await agent.wait()
        await shop.ledger.resolve_async(listed.session_id, listed.id, happened=True)
        assert await shop.ledger.unresolved_async() == []

    monkeypatch.setattr(database, "run", watched)
    asyncio.run(use_everything())
    assert len(on_a_loop) > 8 and not any(on_a_loop)


def test_pruning_forgets_settled_calls_and_keeps_the_others(shop, monkeypatch):
    shop.refund("old")
    shop.refund("unknown", how="crash")
    later = times.now() + 1000
    monkeypatch.setattr(times, "now", lambda: later)
    shop.refund("new")
    assert shop.ledger.prune(before=times.to_datetime(later)) == 1
    causes = [shop.refund(order).cause for order in ("old", "unknown", "new")]
    assert causes == ["returned", "refused", "refused"]


def test_a_notice_does_not_wait_for_the_ledger_and_the_next_run_still_does(shop):
    async def go_on():
        agent.notify("The bank has called.")
        assert agent.entries[-1].text == "The bank has called."
        await agent.run("Well?")

    agent = shop.agent(call("refund", order="A", how="crash"))
    agent.run_sync("Go.")
    shop.ledger.resolve(agent.session_id, agent.unresolved[0].id, happened=True)
    asyncio.run(go_on())
    assert agent.unresolved == []


def test_an_unlisted_call_comes_back_if_its_session_runs_again(shop):
    agent = shop.agent(call("refund", order="A", cents=900), rules=[LEAD])
    agent.run_sync("Go.")
    shop.ledger.unlist(agent.session_id)
    assert shop.ledger.waiting() == []
    agent.resume_sync()
    assert len(shop.ledger.waiting()) == 1


def test_a_branch_from_before_a_calls_start_does_not_free_its_place(shop):
    agent = shop.agent(call("refund", order="A", how="crash"))
    agent.run_sync("Go.")
    prompt, reply, start = agent.entries[:3]
    entries = [prompt, reply, start, CustomEntry("fork", reply.id, 1, "mark")]
    store = sessions.MemoryStore(entries, agent.session_id)
    again = shop.agent(session=store)
    again.run_sync("Never mind.")
    again.run_sync("Well?")
    assert results(again)[0].cause == "cancelled"
    assert shop.refund().cause == "refused"


@pytest.mark.parametrize("how", ["timeout", "stop", "in a sub-agent"])
def test_a_call_whose_thread_runs_on_is_listed_as_possibly_running(shop, how):
    def refund(order: str) -> str:
        if how == "stop":
            agent.stop()
        assert release.wait(30)
        return "refunded"

    release, script = threading.Event(), call("refund", order="A")
    tools = [tool(refund, timeout=None if how == "stop" else 0.05)]
    if how == "in a sub-agent":
        child = shop.agent(script, tools=tools, rules=(), ledger=None)
        tools, script = [child.as_tool("ask", "Ask.")], call("ask", task="Go.")
    agent = shop.agent(script, tools=tools, policy=Policy(stop_grace=0.01))
    agent.run_sync("Refund it.")
    listed = [(each.name, each.may_be_running) for each in shop.ledger.unresolved()]
    release.set()
    assert listed == [("refund", True)]
    assert shop.refund().cause == "refused"
