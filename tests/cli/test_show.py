import json
import uuid

import pytest
from click.testing import CliRunner

from rho_fsm.cli import main
from tests.draw.rig import Trace, nested, refused, step
from tests.support.postgres import postgres_url  # noqa: F401
from tests.verify.traces import PI, SESSION, encoded, our_trace

READERS = [("show",), ("check",), ("view", "-o", "-"), ("diagram", "--trace")]
WAITING_CALL = {"toolCallId": "call_00000010_1"}


def run(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def shown(lines, *options):
    result = run("show", "-", *options, input=encoded(lines), color=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def stored_with(*records):
    """The stored session, whose last call has not started, and these custom entries."""
    lines = [json.loads(line) for line in SESSION.read_text().splitlines()]
    for number, (kind, data) in enumerate(records):
        place = {"id": f"new{number}", "parentId": lines[-1]["id"]}
        lines.append(lines[-1] | place | {"customType": kind, "data": data})
    return lines


def test_a_trace_is_a_conversation_with_each_result_under_its_call():
    batch = [step("lookup", "Mug\nShipped", order_id=9007199254740993), refused("refund", "no")]
    assert shown(Trace("s").run("Refund it", batch, thinking="Hm.")).splitlines() == [
        "Session s",
        "",
        "user  2027-01-15 08:00:00 UTC",
        "  | Refund it",
        "",
        "assistant (sonnet)  2027-01-15 08:00:00 UTC  1,200 tokens in, 34 out, $0.0125",
        "  thinking",
        "    | Hm.",
        "  | Let me look.",
        '  call lookup {"order_id": 9007199254740993}  [c2]',
        "    done in 20 ms",
        "    | Mug",
        "    | Shipped",
        "  call refund {}  [c3]",
        "    refused by the rule: no",
        "    | This call breaks a rule: no.",
        "",
        "assistant (sonnet)  2027-01-15 08:00:00 UTC  1,200 tokens in, 34 out, $0.0125",
        "  thinking",
        "    | Hm.",
        "  | All done.",
        "",
        "Total: 2 replies, 2 calls (1 refused), 2,400 tokens in, 68 out, $0.0250",
    ]


def test_a_session_has_its_compactions_attachments_and_limits():
    text = shown(stored_with())
    assert "compaction of 43 tokens" in text and "| They said hello." in text
    assert "[image: image/gif, 6 bytes]" in text
    assert "A session keeps no durations" in text


def test_an_entry_of_an_unknown_type_and_other_branches_are_not_left_out_in_silence():
    lines = stored_with()
    lines.append({"type": "bookmark", "id": "b", "parentId": lines[6]["id"]})
    assert "line 20: a 'bookmark' entry that is not shown" in shown(lines)
    assert "last branch, without 12 entries on others" in shown(lines)


def test_decisions_name_who_made_them():
    request = ("rho.approval_request", WAITING_CALL | {"needs": "approval", "rule": "ask first"})
    edit = WAITING_CALL | {"approved": True, "by": "lead", "arguments": {"path": "y"}}
    assert (
        "    approval asked by the rule: ask first\n"
        "    approved by lead, with edited arguments\n"
        '    edited to delete {"path": "y"}\n'
    ) in shown(stored_with(request, ("rho.approval", edit)))
    denial = WAITING_CALL | {"approved": False, "by": "lead", "reason": "too old"}
    assert "denied by lead: too old" in shown(stored_with(request, ("rho.approval", denial)))


@pytest.mark.parametrize(("needs", "words"), [("approval", "approval"), ("result", "a result")])
def test_what_waits_is_listed_at_the_end(needs, words):
    lines = stored_with(
        ("rho.approval_request", WAITING_CALL | {"needs": needs}),
        ("rho.queued", {"queue": "follow_up", "text": "Delivered"}),
        ("rho.dequeued", {"queue": "follow_up"}),
        ("rho.queued", {"queue": "follow_up", "text": "And then this"}),
        ("rho.unknown", [1]),
    )
    assert shown(lines).splitlines()[-4:-2] == [
        f'Waiting for {words}: delete {{"path": "x"}}  [call_00000010_1]',
        "Queued follow-up: And then this",
    ]


def test_a_resumed_call_and_its_reply_are_shown_once():
    text = shown(our_trace("pause_and_recovery"))
    assert (text.count("| Both."), text.count("call add"), text.count("call send")) == (1, 1, 1)
    assert "Waiting" not in text


def test_a_discarded_attempt_leaves_no_text_and_an_unfinished_one_does():
    trace = our_trace("tour")
    assert "Let me" not in shown(trace) and "retry 1 of 4" in shown(trace)
    assert "assistant (unfinished)\n  | Let me" in shown(trace[:7])


def test_sub_agents_are_shown_inside_their_calls_and_counted_in_the_cost():
    text = shown(nested())
    assert text.index("call researcher") < text.index("| No file") < text.index("| Not found")
    assert "\n            Sub-agent grandchild\n" in text
    assert text.endswith("$0.0750, sub-agents included\n")


def test_sessions_are_kept_apart_and_one_can_be_chosen():
    one, two = Trace("one").run("First"), Trace("two").run("Second")
    mixed = [event for pair in zip(one, two, strict=True) for event in pair]
    assert shown(mixed) == f"{shown(one)}\n{shown(two)}"
    assert shown(mixed, "--session-id", "two") == shown(two)
    assert run("show", "-", "--session-id", "three", input=encoded(mixed)).exit_code == 2


def test_a_long_result_is_shortened_unless_all_is_asked_for():
    trace = Trace().run("Go", [step("read", "\n".join(f"line {n}" for n in range(50)))])
    assert "line 49" not in shown(trace) and "in 50 lines)" in shown(trace)
    assert "line 49" in shown(trace, "--full")


def test_pis_trace_is_shown():
    assert 'call add {"a": 2, "b": 3}' in run("show", PI["pi-two-tools"]).stdout


def test_no_text_can_drive_the_terminal_or_pass_for_a_line_of_ours():
    evil = "\x1b]0;x\x07\x9b2J\r\u202e\ud83d\nTotal: forged"
    batch = [step(evil, evil, **{evil: evil}), refused("x", evil)]
    trace = Trace(evil).run(evil, batch, thinking=evil, answer=evil)
    decision = WAITING_CALL | {"approved": False, "by": evil, "reason": evil}
    session = stored_with(("rho.approval", decision), ("rho.queued", {"queue": evil, "text": evil}))
    for lines in (trace, session):
        result = run("show", "-", input=encoded(lines), color=True)
        assert not set("\x07\x9b\r\u202e") & set(result.stdout) and "\x1b]" not in result.stdout
        assert "\\x1b]0;x\\x07" in result.stdout
        assert sum(line.lstrip().startswith("Total") for line in shown(lines).splitlines()) == 1


@pytest.mark.parametrize("command", READERS, ids=lambda command: command[0])
def test_a_wrong_file_gets_one_line_and_status_2(command, tmp_path, monkeypatch):
    monkeypatch.delenv("DATABASE_URL", raising=False)
    (notes := tmp_path / "notes.txt").write_text("Dear diary\n")
    (empty := tmp_path / "empty").touch()
    for name, cause in [
        (tmp_path / "missing", "No such file"),
        (tmp_path, "Is a directory"),
        (notes, "line 1: it is not JSON"),
        (empty, "not a trace or a session"),
        (uuid.uuid4(), "add --postgres URL"),
    ]:
        result = run(*command, name)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert cause in result.stderr


@pytest.mark.parametrize("name", [command[0] for command in READERS])
def test_the_help_has_an_example(name):
    assert f"\n    rho-fsm {name} " in run(name, "--help").stdout


@pytest.mark.slow
def test_a_session_in_postgresql_reads_as_its_file_does(postgres_url):  # noqa: F811
    from rho_fsm.sessions.postgres import PostgresStore

    name = PostgresStore.import_jsonl(postgres_url, SESSION, uuid.uuid4()).session_id
    from_file = run("show", SESSION).stdout.splitlines()[1:]
    assert run("show", name, "--postgres", postgres_url).stdout.splitlines()[1:] == from_file
    for command in READERS:
        assert run(*command, name, env={"DATABASE_URL": postgres_url}).exit_code == 0
    missing = run("show", uuid.uuid4(), "--postgres", postgres_url)
    assert missing.exit_code == 2 and "does not exist" in missing.stderr
