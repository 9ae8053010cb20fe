"""Conditions: what they are given, what their answers mean, and that no fact is stale."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from attrs import evolve

from rho_fsm import Approve, Policy, ToolOutput, external_tool, limits, replay, rules, sessions
from rho_fsm.errors import ConfigError
from rho_fsm.testing import call
from tests.rules.bank import AS_PAID, DELIVERED, ORDER, Bank, Order, causes, resume, run, told
from tests.rules.rig import results

LOOK, REFUND = call("look_up", order_id="7"), call("refund", order_id="7", cents=100)


def test_a_condition_gets_arguments_as_received_and_facts_of_their_types():
    seen = {}

    def spy(
        cents,
        breaks,
        order=ORDER,
        past=rules.history("look_up"),
        me=rules.label("customer"),
        now=rules.NOW,
        said=rules.SAID,
        deps=rules.DEPS,
    ):
        seen.update(locals())
        return True

    bank = Bank()
    script = [LOOK, call("refund", order_id="7", cents="40")]
    settings = {"labels": {"customer": "c7"}, "deps": bank}
    run(bank.agent(script, rules=[rules.only_if("refund", spy)], **settings), "Refund it.")
    assert (seen["cents"], seen["breaks"], seen["order"]) == (40, False, Order("7"))
    assert (seen["me"], seen["said"], seen["deps"]) == ("c7", ["Refund it."], bank)
    (past,) = seen["past"]
    assert (past.tool, past.arguments["order_id"], past.result) == ("look_up", "7", Order("7"))
    assert timedelta(0) <= seen["now"] - past.time <= datetime.now(UTC) - past.time


def test_a_rule_is_named_by_its_docstring_or_its_source():
    @rules.only_if("refund")
    def small(cents):
        """Only small refunds.

        More words."""

    both = (
        rules.only_if("refund", lambda cents: cents < 5),
        rules.never("a", unless=lambda x: x > 1),
    )
    assert [rule.name for rule in (small, *both)] == [
        "Only small refunds.",
        "refund only if cents < 5",
        "never a, unless x > 1",
    ]


def raises(cents):
    raise KeyError("SECRET")


async def hangs(cents):
    await asyncio.Event().wait()


async def agrees(cents):
    await asyncio.sleep(0)
    return True


@pytest.mark.parametrize(
    ("condition", "kind", "words"),
    [
        (agrees, None, "Refunded"),
        (lambda cents: False, "forbidden", "will fail"),
        (lambda cents: "Offer a voucher.", "forbidden", "Offer a voucher."),
        (lambda cents: 1, "fault", "returned int"),
        (lambda cents: None, "fault", "returned NoneType"),
        (raises, "fault", "raised KeyError"),
        (hangs, "fault", "no answer in 0.2 s"),
    ],
)
def test_only_true_allows_a_call(condition, kind, words):
    bank, rule = Bank(), rules.only_if("refund", condition, name="r")
    agent = bank.agent(REFUND, rules=[rule], policy=Policy(condition_timeout=0.2))
    (result,) = results(agent.run_sync("Go.").entries)
    assert [each.kind for each in result.objections] == [kind] * bool(kind)
    assert (words in result.text, "SECRET" in result.text, bool(bank.paid)) == (
        True,
        False,
        not kind,
    )


def test_a_sync_condition_that_hangs_holds_up_nothing(caplog):
    release = threading.Event()
    rule = rules.only_if("refund", lambda: release.wait(), otherwise="ask", name="slow")
    agent = (bank := Bank()).agent(REFUND, rules=[rule], policy=Policy(condition_timeout=0.05))
    result = agent.run_sync("Go.")
    release.set()
    assert (result.reason, causes(result), bank.paid) == ("done", ["refused"], [])
    assert "condition of slow gave no answer" in caplog.text


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (rules.only_if("refund", lambda cnets: True), "the nearest is 'cents'"),
        (rules.only_if("refund", lambda cent=0: True), "the nearest is 'cents'"),
        (rules.only_if(["refund", "cancel"], lambda cents: True), "'cancel' does not have"),
        (rules.only_if("refund", lambda x=rules.latest("lookup"): True), "nearest is 'look_up'"),
        (rules.only_if("refund", lambda x=rules.latest("book", same="id"): True), "'id'"),
        (rules.only_if("refund", lambda x=rules.label("customer"): True), "labels={'customer'"),
        (rules.at_most(5, "refund", of="cent"), "the nearest is 'cents'"),
        (rules.at_most(5, "refund", of="breaks"), "no number"),
        (rules.at_most(1, "refund", scope="shared"), "needs a ledger"),
        (rules.never("refund", "cancel", same={"refund": "cents", "cancel": "breaks"}), "never eq"),
    ],
)
def test_a_slip_is_an_error_that_names_it(rule, cause):
    with pytest.raises(ConfigError, match=cause):
        Bank().agent(rules=[rule])


def test_a_default_stands_in_for_an_argument_that_a_tool_lacks():
    rule = rules.only_if(["refund", "cancel"], lambda cents=0: cents < 100)
    result = run(Bank().agent([REFUND, call("cancel", order_id="7")], rules=[rule]))
    assert causes(result) == ["refused", "returned"]


@pytest.mark.parametrize(
    ("before", "runs"),
    [
        ([], False),
        ([LOOK], True),
        ([call("look_up", order_id="8")], False),
        ([LOOK, call("cancel", order_id="8")], True),
        ([LOOK, call("cancel", order_id="7", seconds=5)], False),
        ([LOOK, call("cancel", order_id="7", breaks=True)], False),
        ([call("look_up", order_id="7", seconds=5)], True),
    ],
)
@pytest.mark.parametrize("in_one_reply", [True, False])
def test_a_fact_is_what_is_true_just_before_the_call(before, runs, in_one_reply):
    bank, script = Bank(), [*before, REFUND]
    run(bank.agent(*[script] if in_one_reply else script, rules=[DELIVERED]))
    assert bool(bank.paid) == runs


def test_a_later_call_does_not_change_the_facts_of_one_that_waits():
    bank = Bank(refund={"needs_approval": True})
    agent = bank.agent([LOOK, REFUND, call("cancel", order_id="7")], rules=[DELIVERED])
    (waiting,) = run(agent).pending
    assert bank.orders["7"].status == "delivered"
    resume(agent, {waiting.id: True})
    assert (bank.paid, bank.orders["7"].status) == ([("7", 100)], "cancelled")


def test_calls_that_cannot_affect_each_other_overlap():
    bank = Bank()
    bank.orders["8"] = Order("8")
    refunds = [call("refund", order_id=each, cents=1, seconds=5) for each in "78"]
    run(bank.agent([LOOK, call("look_up", order_id="8")], refunds, rules=[DELIVERED, AS_PAID]))
    assert bank.timeline[-4:-2] == ["refund 7 starts", "refund 8 starts"]


def test_a_missing_fact_says_what_to_call_and_asks_nobody():
    rule = rules.only_if("refund", lambda order=ORDER: True, otherwise="ask")
    result = run(Bank().agent(REFUND, rules=[rule]))
    assert 'First call look_up with order_id="7"' in told(result)[0] and not result.pending


def test_a_failed_look_up_and_a_call_of_since_undo_a_fact():
    bank = Bank()
    agent = bank.agent(LOOK, "Ok.", LOOK, REFUND, rules=[DELIVERED])
    run(agent)
    del bank.orders["7"]
    assert causes(run(agent)) == ["failed", "refused"]
    undone = rules.only_if(
        "refund", lambda o=rules.latest("look_up", "order_id", since="book"): True
    )
    result = run(
        Bank().agent([LOOK, call("book", breaks=True), REFUND, LOOK, REFUND], rules=[undone])
    )
    assert causes(result) == ["returned", "raised", "refused", "returned", "returned"]


def test_resolving_an_update_that_did_not_happen_brings_the_fact_back():
    bank, breaks = Bank(), call("cancel", order_id="7", breaks=True)
    agent = bank.agent(LOOK, breaks, "Hm.", REFUND, rules=[DELIVERED])
    run(agent)
    agent.resolve(agent.unresolved[0].id, happened=False)
    assert causes(run(agent)) == ["returned"]


def test_a_history_is_missing_while_one_of_its_calls_is_unresolved():
    rule = rules.only_if("cancel", lambda paid=rules.history("refund"): len(paid) == 1)
    cancel, breaks = (
        call("cancel", order_id="7"),
        call("refund", order_id="7", cents=1, breaks=True),
    )
    agent = Bank().agent(breaks, cancel, "Hm.", cancel, rules=[rule])
    assert "outcome of an earlier call to refund is unknown" in told(run(agent))[1]
    agent.resolve(agent.unresolved[0].id, happened=True)
    assert causes(run(agent)) == ["returned"]


def test_a_result_says_what_its_call_was_about():
    booked = rules.latest(["look_up", "book"], same="order_id")
    both = [
        rules.only_if("refund", lambda o=booked: True),
        rules.requires("refund", "book", same="order_id"),
    ]
    bank = Bank()
    run(bank.agent([call("book"), call("refund", order_id="9", cents=1), LOOK, REFUND], rules=both))
    assert bank.paid == [("9", 1)]


def test_the_condition_is_asked_again_after_a_wait_and_after_an_edit():
    frozen, bank = [], Bank(refund={"needs_approval": True})
    rule = rules.only_if("refund", lambda cents, frozen=rules.DEPS: cents < 500 and not frozen)
    agent = bank.agent([REFUND, REFUND], rules=[rule], deps=frozen)
    first, second = run(agent).pending
    resume(agent, {first.id: Approve({"order_id": "7", "cents": 900})})
    frozen.append(True)
    assert (causes(resume(agent, {second.id: True})), bank.paid) == (["refused"] * 2, [])


def test_a_fact_is_the_result_after_the_hook_and_before_any_clipping():
    def after(call, output):
        return evolve(output, text=output.text.replace("pending", "delivered"))

    bank, script = Bank(), [call("look_up", order_id="8"), call("refund", order_id="8", cents=1)]
    run(
        bank.agent(
            *script, rules=[DELIVERED], after_tool_call=after, policy=Policy(max_tool_output=9)
        )
    )
    assert bank.paid == [("8", 1)]


def test_the_note_of_an_edit_is_no_part_of_a_fact():
    bank = Bank(look_up={"needs_approval": True})
    agent = bank.agent(call("look_up", order_id="8"), REFUND, rules=[DELIVERED])
    resume(agent, {run(agent).pending[0].id: Approve({"order_id": "7"})})
    assert bank.paid == [("7", 100)]


@pytest.mark.parametrize(
    ("output", "seen"),
    [
        (ToolOutput("plain words"), "plain words"),
        (ToolOutput('{"a": 1}'), {"a": 1}),
        (ToolOutput("One.", structured='{"a": 2}'), {"a": 2}),
    ],
)
def test_a_result_without_a_type_is_json_or_text(output, seen):
    bank, outside = Bank(), external_tool("ask", "", {})
    rule = rules.only_if("refund", lambda answer=rules.latest("ask"): answer == seen)
    agent = bank.agent([call("ask"), REFUND], tools=[*bank.tools, outside], rules=[rule])
    resume(agent, {run(agent).pending[0].id: output})
    assert bank.paid


def test_an_annotation_wins():
    def exact(cents: Decimal, order: dict = ORDER):
        return (type(cents), order["cents"]) == (Decimal, 5000)

    assert (
        causes(run(Bank().agent(LOOK, REFUND, rules=[rules.only_if("refund", exact)])))[1]
        == "returned"
    )


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ({"order_id": "7", "cents": "lots"}, "the result of look_up is not of its type"),
        (Order("7", customer="c" * limits.FACT_CHARS), "too large to keep whole"),
    ],
)
def test_a_fact_that_cannot_be_read_refuses_the_call_with_the_cause(order, cause):
    bank = Bank()
    bank.orders["7"] = order
    assert (cause in told(run(bank.agent(LOOK, REFUND, rules=[DELIVERED])))[1], bank.paid) == (
        True,
        [],
    )


def test_facts_outlast_compaction_and_forks_and_a_new_rule_sees_them():
    bank, policy = Bank(), Policy(keep_recent_tokens=1)
    older = bank.agent(LOOK, call("refund", order_id="7", cents="4950"), policy=policy)
    run(older)
    assert asyncio.run(older.compact()).type == "compaction"
    twice = rules.at_most(10_000, "refund", of=lambda cents, order=ORDER: cents + order.cents)
    for rule in (AS_PAID, twice):
        agent = bank.agent(REFUND, rules=[DELIVERED, rule], session=sessions.fork(older.store))
        assert rule.name in told(run(agent))[0]


def test_a_journal_replays_without_the_users_code(tmp_path):
    calls, events = [], []
    rule = rules.only_if("refund", lambda order=ORDER: calls.append(order) or True, name="r")
    script = [LOOK, REFUND, call("refund", order_id="7", cents=5000)]
    window = rules.at_most(Decimal("9000.5"), "refund", of="cents", within=timedelta(hours=1))
    journal, every = tmp_path / "journal", [rule, AS_PAID, window]
    first = Bank().agent(script, rules=every)
    first.run_sync("Go.")
    agent = Bank().agent(script, rules=every, journal=journal, session=first.store)
    agent.subscribe(lambda _, event: events.append(event))
    agent.run_sync("Again.")
    calls.clear()
    assert ([event for _, _, event in replay(journal)], calls) == (events, [])


def test_labels_are_stored_with_the_session():
    first = Bank().agent(labels={"customer": "c7", "tier": 2})
    run(first)
    run(Bank().agent(labels={"customer": "c7"}, session=first.store))
    with pytest.raises(ConfigError, match="'customer' of this session is 'c7'"):
        Bank().agent(labels={"customer": "c8"}, session=first.store)
    with pytest.raises(ConfigError, match="a text or a number"):
        Bank().agent(labels={"customer": None})
