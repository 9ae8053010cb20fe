import json
import sys

import pytest
from click.testing import CliRunner

from rho_fsm.cli import main
from rho_fsm.messages import ToolCall
from rho_fsm.testing import call
from tests.recordings.rig import DONE, Recorded, conversations, did
from tests.verify.traces import PI, SESSION, encoded, markup, our_trace, record


def check(*arguments, input=None):
    return CliRunner().invoke(main, ["check", *map(str, arguments)], input=input)


def test_a_good_trace_exits_0():
    result = check(PI["pi-two-tools"])
    assert result.exit_code == 0
    assert result.stdout.startswith("ok: 40 events in 1 run")


def test_a_violation_exits_1_and_is_shown_among_its_neighbours():
    trace = our_trace("tour")
    result = check("-", input=encoded(trace[:7] + trace[8:]))
    assert result.exit_code == 1
    assert result.stdout.startswith("line 8: message-brackets: expected the open assistant")
    assert '     7  message_update         text " me"\n  >  8  message_start' in result.stdout


def test_json_gives_the_report():
    result = check("-", "--json", input=encoded(our_trace("tour")[1:]))
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["violation_count"]) == (1, False, 1)
    (found,) = report["violations"]
    assert (found["line"], found["invariant"]) == (1, "run-brackets")
    assert found["context"][0] == {"line": 1, "type": "turn_start", "summary": "turn 1"}


def test_a_trace_cut_short_needs_partial():
    cut = encoded(our_trace("tour")[:10])
    result = check("-", input=cut)
    assert result.exit_code == 1 and "--partial" in result.stdout
    assert check("-", "--partial", input=cut).exit_code == 0


def test_unreadable_input_exits_2_with_the_cause(tmp_path):
    for result, cause in [
        (check("-", input=b'{"type":"agent_start"}\n\noops\n'), "line 3: it is not JSON"),
        (check("-", input=b""), "not a trace"),
        (check(tmp_path / "missing"), "No such file"),
    ]:
        assert (result.exit_code, result.stdout) == (2, "")
        assert cause in result.stderr


def test_a_session_is_checked_as_far_as_it_can_tell():
    result = check(SESSION)
    assert result.exit_code == 0
    assert result.stdout.startswith("ok: a session of 3 runs, in which tool-brackets and results")
    assert "Only a trace can show run-brackets" in result.stdout
    assert "retries-bounded" in json.loads(check(SESSION, "--json").stdout)["unchecked"]
    assert json.loads(check(PI["pi-aborted"], "--json").stdout)["unchecked"] == []


def test_what_a_session_cannot_tell_is_said_once_for_many():
    assert check(SESSION, SESSION).stdout.count("A session keeps") == 1


def test_a_traces_text_cannot_drive_the_terminal():
    trace = record(markup)
    trace[3]["entry"]["message"]["content"][0]["text"] = "\x1b[2J\nok: forged"
    result = check("-", input=encoded(trace[:4]))
    assert "\\x1b[2J ok: forged" in result.stdout and "\x1b" not in result.stdout


@pytest.fixture
def _shop(tmp_path, monkeypatch):
    (tmp_path / "shop_rules.py").write_text(
        "from tests.recordings.rig import LOOK, NOTIFY\n"
        "print('starting')\n"
        "RULES, NOTHING, NUMBER = [LOOK, NOTIFY], [], 3\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("shop_rules", None)


def audited(source, *arguments):
    return check("-", "--rules", "shop_rules:RULES", *arguments, input=source.read())


@pytest.mark.usefixtures("_shop")
class TestWithRules:
    def test_breaches_are_printed_and_exit_1(self):
        result = audited(conversations(did("a", "lookup"), [*did("\x1b[2J", "refund"), DONE]))
        assert result.exit_code == 1
        assert result.stdout.splitlines() == [
            "conversation 2, line 2: 'refund' (call '\\x1b[2J') broke the rule \"look\"",
            "conversation 2, line 2: a run was done after 'refund' (call '\\x1b[2J') "
            'without satisfying the rule "notify"',
            "2 breaches in 1 conversation",
        ]

    def test_a_tool_that_is_never_called_is_a_warning_and_no_failure(self):
        result = audited(conversations([*did("a", "lookup"), *did("b", "refunds")]))
        assert (result.exit_code, result.stdout) == (
            0,
            "ok: no rule was broken by 2 calls in 1 conversation\n",
        )
        assert "'refund', which is never called: the nearest is 'refunds'" in result.stderr

    def test_a_near_miss_exits_2_unless_the_name_is_said_to_be_absent(self):
        calls = [*did("a", "lookup"), *did("b", "refnud")]
        result = audited(conversations(calls))
        assert (result.exit_code, result.stdout) == (2, "")
        assert "did you mean 'refnud'" in result.stderr
        assert audited(conversations(calls), "--absent", "refund").exit_code == 0

    def test_conditions_get_their_tools_labels_and_time_from_options(self, tmp_path):
        (tmp_path / "shop_rules.py").write_text(
            "from rho_fsm import Agent, rules\n"
            "from rho_fsm.testing import ScriptedProvider\n"
            "from tests.recordings.rig import refund\n"
            "me = rules.label('me')\n"
            "def mine(order, how, me=me, now=rules.NOW): return order == me and now.year == 2030\n"
            "RULES = [rules.only_if('refund', mine, name='mine')]\n"
            "agent = Agent('m', provider=ScriptedProvider([]), tools=[refund])\n"
        )

        def run(*options):
            return audited(conversations(did("a", "refund", "7")), *options)

        given = "--label", "me=7", "--now", "2030-01-31T12:00"
        assert "--label me=VALUE" in run().stderr and "--now 2030" in run(*given[:2]).stderr
        assert "the call has no argument `how`" in run(*given).stdout
        assert run(*given, "--agent", "shop_rules:agent").exit_code == 0
        wrong = run("--label", 'me="7"', *given[2:], "--agent", "shop_rules:agent")
        assert (wrong.exit_code, wrong.stdout.splitlines()[1:4:2]) == (
            1,
            ["  order = 7", "  me = '7'"],
        )
        for bad in [("--label", "me"), ("--now", "today"), ("--failed", "(")]:
            assert (run(*bad).exit_code, bad[0] in run(*bad).stderr) == (2, True)

    def test_failed_says_which_results_are_failures(self):
        messages = did("a", "refund")
        messages[1]["content"] = "Sorry, no."
        assert audited(conversations(messages)).exit_code == 1
        assert audited(conversations(messages), "--failed", "Sorry|Error").exit_code == 0

    def test_a_shared_rule_holds_across_files(self, tmp_path):
        (tmp_path / "shop_rules.py").write_text(
            "from rho_fsm import rules\n"
            "RULES = [rules.at_most(1, 'refund', scope='shared', name='once')]\n"
        )
        for name in "ab":
            (tmp_path / name).write_bytes(conversations(did(name, "refund")).read())
        result = check("a", "b", "--rules", "shop_rules:RULES")
        assert result.exit_code == 1
        assert "line 1 of b: 'refund' (call 'b') broke the rule" in result.stdout

    def test_a_function_that_fails_for_want_of_types_is_told_how_to_get_them(self, tmp_path):
        (tmp_path / "shop_rules.py").write_text(
            "from dataclasses import dataclass\n"
            "from rho_fsm import Agent, rules\n"
            "from rho_fsm.testing import ScriptedProvider\n"
            "@dataclass\n"
            "class Order: cents: int\n"
            "def lookup(order: int) -> Order: ...\n"
            "def refund(order: int): ...\n"
            "found = rules.latest('lookup', same='order')\n"
            "RULES = [rules.only_if('refund', lambda o=found: o.cents > 0)]\n"
            "WRONG = [rules.only_if('refund', lambda order: order.cents > 0)]\n"
            "agent = Agent('m', provider=ScriptedProvider([]), tools=[lookup, refund])\n"
        )
        messages = [*did("a", "lookup"), *did("b", "refund")]
        messages[1]["content"] = '{"cents": 5}'
        shown = audited(conversations(messages)).stdout
        assert "plain JSON" in shown and "tools=agent.ruled_tools (to a command, --agent" in shown
        typed = "--agent", "shop_rules:agent"
        assert audited(conversations(messages), *typed).exit_code == 0
        shown = audited(conversations(messages), *typed, "--rules", "shop_rules:WRONG").stdout
        assert "raised AttributeError" in shown and "--agent" not in shown

    def test_names_are_held_against_all_the_files_together(self, tmp_path):
        for name in ("lookup", "refund", "refnud"):
            (tmp_path / name).write_bytes(conversations(did("a", name)).read())

        def warnings(*files):
            return check(*files, "--rules", "shop_rules:RULES").stderr

        assert warnings("lookup", "lookup").count("'refund', which is never called") == 1
        assert "'refund'" not in warnings("lookup", "refund", "refnud")
        slip = check("lookup", "refnud", "--rules", "shop_rules:RULES")
        assert (slip.exit_code, "did you mean 'refnud'" in slip.stderr) == (2, True)

    def test_json_lists_the_breaches(self):
        result = audited(conversations(did("a", "refund")), "--json")
        breach = {"conversation": 1, "call_id": "a", "tool": "refund", "rule": "look"}
        breach |= {"line": 1, "kind": "forbidden", "certain": True, "values": {}, "file": None}
        breach["reason"] = "First call lookup with order=1. After that, call refund again."
        assert json.loads(result.stdout) == {
            "ok": False,
            "breaches": [breach],
            "conversations": 1,
            "calls": 1,
            "left_out": {},
        }

    def test_a_trace_is_held_against_both_the_invariants_and_the_rules(self):
        report = json.loads(audited(Recorded(call("refund", order=1)).run().trace, "--json").stdout)
        assert (report["ok"], report["violations"], len(report["breaches"])) == (False, [], 2)

        cut = Recorded(call("lookup", order=1)).run()
        del cut.events[-1]
        result = audited(cut.trace, "--json")
        assert (result.exit_code, json.loads(result.stdout)["breaches"]) == (1, [])
        assert audited(cut.trace, "--partial").exit_code == 0

    @pytest.mark.parametrize(
        ("target", "message"),
        [
            ("shop_rules", "expected MODULE:NAME"),
            ("no_such_shop:RULES", "cannot import 'no_such_shop'"),
            ("shop_rules:RULE", "the nearest is 'RULES'"),
            ("shop_rules:NOTHING", "has no rules"),
            ("shop_rules:NUMBER", "a list of rules, not int"),
        ],
    )
    def test_a_wrong_name_exits_2_with_its_cause(self, target, message):
        result = check(SESSION, "--rules", target)
        assert result.exit_code == 2 and message in result.stderr


def test_conversations_without_rules_get_the_advice_to_give_some():
    result = check("-", input=conversations(did("a", "refund")).read())
    assert result.exit_code == 2 and "pass --rules" in result.stderr


def test_several_files_are_each_checked_and_the_worst_decides_the_exit_code(tmp_path):
    good, bad = PI["pi-two-tools"], tmp_path / "bad.jsonl"
    bad.write_bytes(encoded(our_trace("tour")[1:]))
    result = check(bad, good, "--json")
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(each["file"], each["ok"]) for each in reports] == [
        (str(bad), False),
        (str(good), True),
    ]
    assert result.exit_code == 1

    result = check(tmp_path / "missing.jsonl", good)
    assert (result.exit_code, "missing.jsonl" in result.stderr) == (2, True)
    assert f"{good}:\nok: 40 events" in result.stdout


def test_a_lost_end_of_a_call_is_named_with_its_call():
    events = Recorded([ToolCall("c7", "lookup", {"order": 7})]).run().events
    result = check("-", input=encoded([e for e in events if e["type"] != "tool_execution_end"]))
    assert "expected a tool_execution_end for call 'c7' before any result" in result.stdout
