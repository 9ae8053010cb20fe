import io
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from rho_fsm import Agent, Approve, Deny, ToolOutput, external_tool, rules, tool
from rho_fsm.errors import ConfigError, FormatError
from rho_fsm.rules import Breach, audit
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call
from tests.recordings.rig import (
    DONE,
    LOOK,
    NOTIFY,
    ONCE,
    USER,
    Recorded,
    answer,
    asks,
    conversations,
    did,
    lines,
    lookup,
    notify,
    refund,
)
from tests.verify.traces import PI, SESSION

RETAIL = Path(__file__).resolve().parents[3] / "shared" / "conversations" / "retail.jsonl"
ASK = rules.at_most(1, "refund", same="order", otherwise="ask", name="ask")
both_forms = pytest.mark.parametrize("form", ["session", "trace"])


def found(checked, source):
    return [(each.call_id, each.rule) for each in audit(checked, source)]


def broken(checked, source):
    return [each.rule for each in audit(checked, source)]


# Other programs' conversations


@pytest.mark.skipif(not RETAIL.exists(), reason="the recordings are not beside this clone")
def test_the_retail_conversations_have_exactly_the_known_breaches():
    final = ["modify_pending_order_items", "exchange_delivered_order_items"]
    writes = [*final, "cancel_pending_order", "return_delivered_order_items"]
    writes += ["modify_pending_order_address", "modify_pending_order_payment"]
    personal = [*writes, "get_user_details", "get_order_details", "modify_user_address"]
    checked = [
        rules.requires(personal, after=["find_user_id_by_email", "find_user_id_by_name_zip"]),
        rules.requires(writes, after="get_order_details", same="order_id"),
        rules.never(writes, after=final, same="order_id"),
    ]
    breaches = audit(checked, RETAIL)
    assert [
        " ".join(f"{each.conversation}:{each.call_id}" for each in breaches if each.rule == r.name)
        for r in checked
    ] == ["29:c1 29:c2 29:c3 52:c1 53:c1 88:c1 88:c3 92:c1 107:c1", "", "36:c11 50:c9"]


def test_each_conversation_starts_afresh_and_is_known_by_its_place():
    good, bad = [*did("a", "lookup"), *did("b", "refund")], did("c", "refund")
    spaced = conversations(good, [], bad).read().replace(b"\n", b"\r\n\r\n")
    source = io.BytesIO(b"\xef\xbb\xbf" + spaced)
    assert audit([LOOK, ONCE], source) == [Breach(3, "c", "refund", "look", line=5)]


def test_anthropics_form_is_read_and_a_failed_call_neither_breaks_nor_satisfies_a_rule():
    def used(call_id, name, failed):
        use = {"type": "tool_use", "id": call_id, "name": name, "input": {"order": 1}}
        result = {"type": "tool_result", "tool_use_id": call_id, "is_error": failed}
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]

    messages = [*used("a", "lookup", True), *used("b", "refund", True), *used("c", "refund", False)]
    assert found([LOOK, ONCE], conversations(messages)) == [("c", "look")]


def test_a_batch_counts_in_call_order_whatever_the_order_of_its_results():
    batch = asks(("a", "refund", 1), ("b", "lookup", 1), ("c", "lookup", 2), ("d", "refund", 2))
    assert found([LOOK], conversations([batch, *map(answer, "dcba")])) == [("a", "look")]


def test_calls_that_share_an_id_are_separate_calls():
    batch = [asks(*[("x", "refund", 1)] * 3), answer("x", failed=True), answer("x"), answer("x")]
    assert found([ONCE], conversations([*batch, *did("x", "refund")])) == [("x", "once")] * 2


def test_a_call_without_a_result_is_no_breach_but_may_make_a_later_call_one(caplog):
    messages = [asks(("a", "refund", 1)), USER, *did("b", "refund")]
    assert [
        (each.call_id, each.rule, each.certain)
        for each in audit([LOOK, ONCE], conversations(messages))
    ] == [("b", "look", True), ("b", "once", False)]
    assert "a call of unknown outcome broke a rule if it took effect" in caplog.text
    assert "conversation 1: refund (a)" in caplog.text


def test_an_allowed_call_of_unknown_outcome_gets_a_warning(caplog):
    messages = [asks(("a", "refund", 1), ("b", "unruled", 1)), USER]
    assert audit([ONCE], conversations(messages)) == []
    assert "a call that a rule counts may or may not have taken effect" in caplog.text


def test_a_rule_for_one_prompt_starts_afresh_at_each_user_message():
    rule = rules.at_most(1, "refund", scope="prompt", name="prompt")
    messages = [USER, *did("a", "refund"), USER, *did("b", "refund", 2), *did("c", "refund", 3)]
    assert found([rule], conversations(messages)) == [("c", "prompt")]


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ([DONE], [("a", "owed", True)]),
        ([DONE, USER, DONE], [("a", "owed", True)]),
        ([DONE, USER, *did("b", "notify"), DONE], [("a", "owed", True)]),
        ([*did("b", "notify", 2), DONE], [("a", "owed", True)]),
        ([*did("b", "final_result")], [("a", "owed", True)]),
        ([asks(("b", "notify", 1)), USER, DONE], [("a", "owed", False)]),
        ([*did("b", "notify"), DONE], []),
        ([DONE, *did("b", "notify"), DONE], []),  # The model went on by itself.
        ([], []),  # The conversation is not finished.
    ],
)
def test_a_debt_is_a_breach_once_when_a_run_is_done(rest, expected):
    breaches = audit([NOTIFY], conversations([USER, *did("a", "refund"), *rest]))
    assert [(each.call_id, each.kind, each.certain) for each in breaches] == expected


@pytest.mark.parametrize(("scope", "count"), [("session", 1), ("prompt", 2)])
def test_a_debt_that_no_call_caused_names_no_call(scope, count):
    rule = rules.must("notify", scope=scope, name="n")
    breaches = audit([rule], conversations([USER, DONE, USER, DONE]))
    assert breaches == [Breach(1, None, None, "n", 1, "owed")] * count


@pytest.mark.parametrize("typed", ["refnud", "refun", "reffund", "refumd", "Refund", "re_fund"])
def test_a_near_miss_for_a_tool_is_an_error_unless_it_is_said_to_be_absent(typed, caplog):
    checked, calls = [rules.at_most(1, typed)], did("a", "refund")
    with pytest.raises(ConfigError, match=f"did you mean 'refund'.*--absent {typed}"):
        audit(checked, conversations(calls))
    assert (audit(checked, conversations(calls), absent=[typed]), caplog.messages) == ([], [])


def test_a_near_miss_for_an_argument_is_an_error():
    with pytest.raises(ConfigError, match=r"argument 'ordr'.*did you mean 'order'"):
        audit([rules.at_most(1, "lookup", same="ordr")], conversations(did("a", "lookup")))


@pytest.mark.parametrize(
    ("named", "called", "failed"),
    [
        ("get_order", "get_orders", False),
        ("getOrders", "getOrder", False),
        ("get_order", "cancel_order", False),
        ("set_order", "get_order", False),
        ("lock_card", "unlock_card", False),
        ("pay_2030", "pay_2031", False),
        ("refund", "refnud", True),  # The slip is the model's.
    ],
)
def test_a_sibling_that_is_never_called_is_only_a_warning(named, called, failed, caplog):
    assert audit([rules.at_most(1, named)], conversations(did("a", called, failed=failed))) == []
    assert f"a rule names the tool {named!r}, which is never called" in caplog.text


# Our own traces and sessions


@both_forms
def test_an_agent_without_rules_is_judged_by_what_took_effect(form):
    script = [call("lookup", order=1, how="fail"), call("refund", order=1, how="fail")]
    recorded = Recorded(*script, [call("refund", order=1)] * 2).run()
    expected = ["look", "look", "once", "notify"]
    assert broken([LOOK, ONCE, NOTIFY], getattr(recorded, form)) == expected


def test_a_session_file_is_read_by_its_path(tmp_path):
    Recorded(call("refund", order=1), session=tmp_path / "s.jsonl").run()
    (breach,) = audit([LOOK], tmp_path / "s.jsonl")
    assert breach.call_id in (tmp_path / "s.jsonl").read_text().splitlines()[breach.line - 1]


@pytest.mark.parametrize("path", [SESSION, PI["pi-two-tools"]], ids=["released", "pi"])
def test_released_sessions_and_pis_traces_are_read(path):
    assert audit([rules.at_most(0, "*")], path)
    assert not audit([rules.at_most(100, "*")], path)


@pytest.mark.parametrize(("happened", "certain"), [(None, [False]), (True, [True]), (False, [])])
def test_what_the_host_found_out_later_settles_an_earlier_call(happened, certain):
    session = Recorded(call("refund", order=1, how="crash"), call("refund", order=1)).run().session
    if happened is not None:
        host = Recorded(session=session, rules=[rules.at_most(5, "refund")]).agent
        host.resolve(host.unresolved[0].id, happened=happened)
    assert [each.certain for each in audit([ONCE], session)] == certain


def test_a_session_knows_what_a_tool_received_and_did_whatever_a_hook_said():
    recorded = Recorded(
        call("refund", order="1"),
        call("refund", order=1),
        rules=[rules.at_most(5, "refund", same="order")],
        after_tool_call=lambda call, output: ToolOutput("withheld", is_error=True),
    ).run()
    assert broken([ONCE], recorded.session) == ["once"]


@both_forms
def test_edited_arguments_are_the_ones_that_count(form):
    tools = [lookup, tool(refund, needs_approval=True)]
    recorded = Recorded(call("lookup", order=1), call("refund", order=1), tools=tools).run()
    recorded.agent.resume_sync({recorded.agent.pending[0].id: Approve({"order": 2})})
    assert broken([LOOK], getattr(recorded, form)) == ["look"]


@both_forms
@pytest.mark.parametrize(("decision", "expected"), [(Approve(), ["once"]), (Deny(), [])])
def test_an_approval_overrules_only_a_rule_that_asks(form, decision, expected):
    recorded = Recorded([call("refund", order=1)] * 2, rules=[ASK]).run()
    recorded.agent.resume_sync({recorded.agent.pending[0].id: decision})
    assert broken([ASK, ONCE], getattr(recorded, form)) == expected


@both_forms
def test_a_rule_that_asks_is_broken_if_nobody_was_asked(form):
    recorded = Recorded([call("refund", order=1)] * 2).run()
    assert broken([ASK], getattr(recorded, form)) == ["ask"]


@both_forms
def test_calls_that_a_later_run_announces_again_count_once(form):
    tools = [refund, external_tool("notify", "Tell.", {"type": "object"})]
    recorded = Recorded([call("refund", order=1), call("notify", order=1)], tools=tools).run()
    recorded.agent.resume_sync()
    recorded.agent.resume_sync({recorded.agent.pending[0].id: ToolOutput("sent")})
    checked = [ONCE, NOTIFY, rules.at_most(0, "*", name="any")]
    assert broken(checked, getattr(recorded, form)) == ["any", "any"]


@both_forms
@pytest.mark.parametrize(("idempotent", "certain"), [(False, False), (True, True)])
def test_a_call_that_a_crash_cut_short_is_one_call(form, idempotent, certain):
    first = Recorded(call("refund", order=1)).run()
    started = [getattr(entry, "custom_type", "") for entry in first.session.load()]
    stored = first.session.load()[: started.index("rho.tool_start") + 1]
    told = first.events[: [e["type"] for e in first.events].index("tool_execution_end")]
    tools = [tool(refund, idempotent=idempotent)]
    second = Recorded(call("refund", order=1), tools=tools, session=MemoryStore(stored))
    second.agent.resume_sync()
    second.events = [event | {"session_id": "s"} for event in told + second.events]
    assert [each.certain for each in audit([ONCE], getattr(second, form))] == [certain]


@both_forms
def test_a_sub_agents_calls_are_audited_with_its_parents(form):
    script = ScriptedProvider([call("refund", order=1), "Refunded."])
    child = Agent("m", provider=script, tools=[tool(refund, needs_approval=True)])
    tools = [refund, child.as_tool("helper", "Help.", nested=True)]
    recorded = Recorded(call("helper", task="Go."), call("refund", order=1), tools=tools).run()
    recorded.agent.resume_sync({recorded.agent.pending[0].id: Approve()})
    assert broken([ONCE, LOOK], getattr(recorded, form)) == ["look", "once", "look"]


def test_the_sessions_of_one_trace_are_kept_apart():
    one, two = Recorded(call("lookup", order=1)).run(), Recorded(call("refund", order=1)).run()
    mixed = lines(*one.events[:3], *two.events, *one.events[3:])
    assert [each.conversation for each in audit([LOOK], mixed)] == [2]


@both_forms
@pytest.mark.parametrize("rest", [["Done.", call("notify", order=1)], []], ids=["paid", "never"])
def test_a_run_that_was_sent_back_to_work_was_not_done(form, rest):
    recorded = Recorded(call("refund", order=1), *rest, rules=[NOTIFY]).run()
    assert audit([NOTIFY], getattr(recorded, form)) == []


@both_forms
def test_a_typed_result_comes_last_and_ends_the_run(form):
    @attrs.define
    class Answer:
        text: str

    batch = [call("final_result", text="ok"), call("refund", order=1)]
    recorded = Recorded(batch, output=Answer).run()
    checked = [rules.requires("final_result", after="refund"), NOTIFY]
    assert broken(checked, getattr(recorded, form)) == ["notify"]


@pytest.mark.parametrize("seed", range(25))
def test_the_audit_agrees_with_the_back_end_and_finds_nothing_where_rules_were_enforced(seed):
    rng = random.Random(seed)

    def script(ways):
        def one():
            name = rng.choice(["lookup", "refund", "notify"])
            return call(name, order=rng.randint(1, 2), how=rng.choice(ways))

        return [[one() for _ in range(rng.randint(0, 3))] or "Done." for _ in range(12)]

    free = Recorded(*script(["", "", "fail"])).run(prompts=3)
    expected, done = [], []
    for event in free.events:  # These tools never wait, so they run in call order.
        if event["type"] == "tool_execution_start" and not event["arguments"]["how"]:
            name, order = event["name"], event["arguments"]["order"]
            if name == "refund":
                expected += [(event["id"], "look")] * (("lookup", order) not in done)
                expected += [(event["id"], "once")] * (("refund", order) in done)
            done.append((name, order))
    assert found([LOOK, ONCE], free.session) == found([LOOK, ONCE], free.trace) == expected

    checked = [LOOK, ONCE, NOTIFY, rules.at_most(2, "*", same="*", scope="prompt")]
    ruled = Recorded(*script(["", "", "fail", "crash"]), rules=checked).run(prompts=3)
    assert audit(checked, ruled.session) == audit(checked, ruled.trace) == []


# Wrong input


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a trace or a session"),
        ('{"messages": []}\n{"messages": [', "line 2: it is not JSON"),
        ('{"messages": []}\n{"type": "agent_start"}', "line 2: it has no 'messages'"),
        (json.dumps({"messages": [USER]}, indent=2)[:-2], "line 7: it is not JSON"),
        ('{"turns": []}', r"line 1: its keys are \['turns'\], which is a form that rho-fsm does"),
        ('{"type": "thread.started"}', "'thread.started' is of a form that rho-fsm does not know"),
        ('{"messages": "Hello"}', "line 1: expected a list of messages"),
        (json.dumps({"messages": [answer("x")]}), r"line 1: messages\[0\]: the result for 'x'"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_cause(text, message):
    with pytest.raises(FormatError, match=message):
        audit([ONCE], io.BytesIO(text.encode()))


@pytest.mark.parametrize(
    ("checked", "source", "message"),
    [
        (ONCE, SESSION, "takes a list"),
        ([notify], SESSION, "takes what rho_fsm.rules makes"),
        ([ONCE], [], "the list of sources is empty"),
        ([ONCE], [7], "a session's store, not a int"),
        ([ONCE], io.StringIO(), "a file opened with 'rb'"),
    ],
)
def test_a_wrong_argument_gets_its_cause(checked, source, message):
    with pytest.raises(ConfigError, match=message):
        audit(checked, source)


@pytest.mark.posix
def test_a_pipe_is_read():
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(conversations(did("a", "refund")).read())
    with open(reader, "rb") as pipe:
        assert found([LOOK], pipe) == [("a", "look")]


def test_importing_rules_loads_no_reader():
    code = "import sys, rho_fsm.rules; sys.exit('rho_fsm.recordings.reader' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
