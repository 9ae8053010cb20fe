"""`run --agent`, `--file`, and the kinds of call that can wait."""

import json
import re

import pytest

from rho_fsm.sessions import FileStore
from rho_fsm.testing import assert_valid
from tests.cli.agents import NESTED, deciders
from tests.cli.test_run import _in_an_empty_folder, rho  # noqa: F401
from tests.support.server import Call, Say, Server

KEPT = ("--session", "s.jsonl")


def run(agent, *arguments, **options):
    return rho("run", "--agent", f"tests.cli.agents:{agent}", *arguments, **options)


def waiting(done, what="approval"):
    assert done.exit_code == 3
    return re.search(rf"waiting for {what}: (\S+)", done.stderr)[1]


def test_its_rules_hold_from_one_command_to_the_next():
    assert "The refund is" in run("shop", "Refund order 8", *KEPT).stdout
    again = run("shop", "Refund order 8", *KEPT, "--yes")
    assert 'refund refused by the rule "refund at most once' in again.stderr


def test_no_default_and_no_variable_changes_it():
    assert run("make", "hi", env={"RHO_MODEL": "anthropic:x"}).stdout.startswith("You said")
    assert "retry 1/1" in run("make", "overload", "--max-iterations", "9").stderr
    assert "retry 1/2" in run("make", "overload", "--max-retries", "2").stderr


def test_options_that_are_given_change_it():
    with Server("one", "two") as server:
        run("make", "hi", "--base-url", server.base_url())
        changes = ["--model", "big", "--system", "New.", "--tools", "read", "--price", "1e3", "1e3"]
        done = run("make", "hi", "--base-url", server.base_url(), *changes)
    own = ["write", "noisy", "sign", "clerk"]
    assert [
        (b["model"], b["messages"][0]["content"], [t["function"]["name"] for t in b["tools"]])
        for b in (request.body for request in server.requests)
    ] == [("m", "Be mine.", own), ("big", "New.", [*own, "read"])]
    assert "$0.0150" in done.stderr


def test_its_own_session_is_used_unless_another_is_given(tmp_path):
    paused = run("stored", 'call write {"amount": 1}', "--max-retries", "0")
    assert "same options, --resume and --approve" in paused.stderr
    assert "wrote 1" in run("stored", "--resume", "--approve", waiting(paused)).stdout
    before = (tmp_path / "own.jsonl").read_bytes()
    assert "in message 1" in run("stored", "hi", *KEPT).stdout
    assert (tmp_path / "own.jsonl").read_bytes() == before


def test_its_session_may_be_in_a_remote_store():
    assert "wrote 3" in run("remote", NESTED, "--yes", "--max-retries", "0").stdout


def test_what_a_tool_prints_stays_out_of_the_json_which_a_replay_repeats():
    done = run("make", "call noisy", "--json", "--journal", "j")
    assert_valid(list(map(json.loads, done.stdout.splitlines())))
    assert "a tool's print" in done.stderr and rho("replay", "j").stdout == done.stdout


def test_an_external_call_is_answered_with_a_result():
    assert "pass --session FILE to give the result" in run("make", "call sign").stderr
    paused = run("make", "call sign", *KEPT, "--yes")
    call_id = waiting(paused, "its result")
    assert "--result ID TEXT" in paused.stderr and "--approve" not in paused.stderr
    assert run("make", *KEPT, "--resume", "--approve", call_id).exit_code == 2
    done = run("make", *KEPT, "--resume", "--result", call_id, "signed")
    assert (done.exit_code, done.stdout) == (0, "Result: signed\n")


def test_a_nested_agents_call_is_approved_by_its_id_or_by_yes():
    call_id = waiting(run("make", NESTED, *KEPT))
    assert "/" in call_id
    for done in run("make", *KEPT, "--resume", "--approve", call_id), run("make", NESTED, "--yes"):
        assert "\n  < write done: wrote 3\n" in done.stderr and "session_id" not in done.stderr


def stored_deciders():
    return deciders(FileStore("s.jsonl").load())


def test_yes_does_not_overrule_a_rule_but_a_named_person_does():
    assert waiting(run("asking", "call noisy"))
    paused = run("asking", "call noisy", "--yes", *KEPT)
    assert '"Keep quiet"' in paused.stderr and "or --yes" not in paused.stderr
    assert waiting(run("asking", "--resume", "--yes", *KEPT)) == waiting(paused)
    done = run("asking", "--resume", "--approve", waiting(paused), *KEPT, env={"LOGNAME": "ada"})
    assert (done.exit_code, stored_deciders()) == (0, ["ada"])


def test_yes_does_not_overrule_a_nested_agents_rule():
    paused = run("asking_below", NESTED, "--yes")
    assert "/" in waiting(paused) and '"Write nothing"' in paused.stderr


def test_yes_answers_the_rest_of_a_batch_in_which_a_rule_asks():
    paused = run("asking_in_a_batch", "go", "--yes", *KEPT)
    assert re.findall(r"waiting for approval: \S+ (\w+)", paused.stderr) == ["noisy"]
    assert stored_deciders() == ["--yes", "--yes"]


def test_yes_is_recorded_for_a_workspace_tool_too():
    done = run("shop", "Refund order 7", "--yes", *KEPT)
    assert (done.exit_code, stored_deciders()) == (0, ["--yes"])
    with Server(Say(calls=[Call("write", {"path": "a", "content": "b"})]), "ok") as server:
        rho("run", "hi", "--base-url", server.base_url(), "--tools", "write", "--yes", *KEPT)
    assert stored_deciders() == ["--yes", "--yes"]


def test_a_token_cap_and_a_typed_result_are_shown():
    capped = run("capped", "call noisy")
    assert (capped.exit_code, "token_cap: 1 turn" in capped.stderr) == (3, True)
    assert json.loads(run("typed", 'call final_result {"value": [1, 2]}').stdout) == [1, 2]


def test_files_are_attached(tmp_path):
    (tmp_path / "a.txt").write_text("alpha")
    (tmp_path / "b.pdf").write_bytes(b"%PDF-1.4\n")
    with Server("ok") as server:
        rho("run", "hi", "--base-url", server.base_url(), "--file", "a.txt", "--file", "b.pdf")
    sent = json.dumps(server.requests[0].body["messages"])
    assert "alpha" in sent and "application/pdf" in sent


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["mkae", "hi"], "the nearest is 'make'"),
        (["HOSTILE", "hi"], "must be an Agent"),
        (["make", "hi", "--cwd", "."], "--cwd goes with --tools"),
        (["make", "hi", "--tools", "write"], "two tools are named 'write'"),
        (["make", "hi", "--max-cost", "1"], "--price"),
        (["make", "hi", "--model", "big"], "PREFIX:NAME"),
        (["make", "hi", "--temporal", "127.0.0.1:1"], "--agent does not go with --temporal"),
        (["make", "hi", "--file", "missing.pdf", *KEPT], "missing.pdf"),
        (["make", "--resume", "--file", "a"], "--file goes with a PROMPT"),
        (["make", "--resume", "--result", "a", "x", "--deny", "a"], "no other answer"),
        (["make", "--resume"], "nothing to resume"),
        (["guarded", "a secret", *KEPT], "it holds a secret"),
    ],
)
def test_a_mistake_is_refused_with_its_cause_and_writes_nothing(arguments, advice, tmp_path):
    done = run(*arguments)
    assert (done.exit_code, done.stdout, advice in done.stderr) == (2, "", True), done.stderr
    assert not list(tmp_path.iterdir())
