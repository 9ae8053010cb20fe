import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from rho_fsm.cli import main
from rho_fsm.testing import assert_valid
from tests.support.server import APIS, Call, Fail, Say, Server

RHO = [sys.executable, "-m", "rho_fsm"]
WRITE = Say(calls=[Call("write", {"path": "note.txt", "content": "hello\n"})])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("RHO_MODEL", "RHO_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def rho(*arguments, **options):
    return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)


def run(server, *arguments, **options):
    return rho("run", "--base-url", server.base_url(), *arguments, **options)


@pytest.mark.parametrize("api", APIS)
def test_the_answer_goes_to_stdout_and_the_rest_to_stderr(api, tmp_path):
    (tmp_path / "a.txt").write_text("alpha")
    script = Say(thinking="hm", calls=[Call("read", {"path": "a.txt"})]), Say(["It is ", "alpha."])
    with Server(Fail(503, headers={"retry-after": "0"}), *script) as server:
        where = ["--base-url", server.base_url(api), "--api", api]
        done = rho("run", "What?", "--model", "any", *where, "--price", "1000", "1000")
    assert (done.exit_code, done.stdout) == (0, "It is alpha.\n")
    for part in ("retry 1/4", "hm\n", "> read", "done: 2 turns, 20 tokens in, 10 out, $0.0300"):
        assert part in done.stderr


def test_an_unknown_price_is_not_shown_as_free():
    with Server("hi") as server:
        assert "cost unknown" in run(server, "hi").stderr


def test_json_is_a_valid_trace_and_a_replay_gives_the_same_bytes():
    script = Say(["é", "😀"], cut=-2), WRITE, Say(["a\u2028", "b"])
    with Server(*script) as server:
        done = run(server, "hi", "--json", "--journal", "j", "--tools", "write", "--yes")
    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert_valid(events)
    assert all(event["session_id"] and event["time"] for event in events)
    assert rho("replay", "j").stdout_bytes == done.stdout_bytes


def test_a_session_file_is_continued():
    with Server("one", "two") as server:
        run(server, "first", "--session", "s.jsonl")
        run(server, "-", "--session", "s.jsonl", input="second")
    assert [m["content"] for m in server.requests[1].body["messages"]] == ["first", "one", "second"]


def test_with_no_terminal_an_approval_pauses_and_resume_goes_on(tmp_path):
    options = ["--tools", "write", "--session", "s.jsonl"]
    with Server(WRITE, "Written.") as server:
        paused = run(server, "write it", *options)
        assert (paused.exit_code, (tmp_path / "note.txt").exists()) == (3, False)
        assert run(server, *options, "--resume").exit_code == 3
        call_id = paused.stderr.split("waiting for approval: ")[1].split()[0]
        assert run(server, *options, "--resume", "--approve", call_id).exit_code == 0
    assert (tmp_path / "note.txt").read_text() == "hello\n"


def test_a_resume_that_forgets_the_tools_or_the_folder_is_refused(tmp_path):
    (tmp_path / "sub").mkdir()
    tools, folder = ["--tools", "write"], ["--cwd", "sub"]
    resume = ["--session", "s.jsonl", "--resume", "--yes"]
    with Server(WRITE, "Written.") as server:
        assert run(server, "write it", "--session", "s.jsonl", *tools, *folder).exit_code == 3
        quoted = shlex.quote(str(tmp_path / "sub"))
        for given, missing in [(folder, "--tools"), (tools, f"--cwd {quoted}")]:
            done = run(server, *resume, *given)
            assert (done.exit_code, missing in done.stderr) == (2, True)
        assert run(server, *resume, *tools, *folder).exit_code == 0
    assert list(tmp_path.rglob("note.txt")) == [tmp_path / "sub/note.txt"]


def test_a_reply_that_is_cut_off_is_said_to_be():
    with Server(Say("half a sen", truncated=True), "whole") as server:
        runs = [run(server, "hi") for _ in range(2)]
    assert [("cut off" in done.stderr, done.exit_code) for done in runs] == [(True, 3), (False, 0)]


def test_a_failure_and_a_cap_have_their_exit_statuses():
    with Server(Fail(401, "bad key sk-secret-0123456789"), Say(calls=[Call("x", {})])) as server:
        failed = run(server, "hi", env={"RHO_API_KEY": "sk-secret-0123456789"})
        assert (failed.exit_code, "bad key" in failed.stderr) == (1, True)
        assert "sk-secret" not in failed.output
        assert run(server, "hi", "--max-iterations", "1").exit_code == 3


def test_model_and_tool_text_cannot_control_the_terminal(tmp_path):
    hostile = "\x1b]0;title\x07\x9b2J\rgone\u202e"
    (tmp_path / "a.txt").write_text(hostile, "utf-8")
    calls = [Call("read", {"path": "a.txt"}), Call(hostile, {})]
    with Server(Say(hostile, thinking=hostile, calls=calls), Fail(400, hostile)) as server:
        output = run(server, "hi").output
    assert "\\x1b]0;title" in output
    assert not set(output) & set("\x1b\x07\x9b\r\u202e")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["hi"], "pass --model"),
        (["hi", "--model", "antropic:x"], "Did you mean 'anthropic:x'"),
        (["hi", "--model", "anthropic:x"], "ANTHROPIC_API_KEY"),
        (["hi", "--model", "ollama:x", "--max-cost", "1"], "price"),
        (["hi", "--model", "ollama:x", "--tools", "raed"], "raed"),
        (["hi", "--model", "ollama:x", "--session", "notes.txt"], "notes.txt"),
        (["hi", "--model", "ollama:x", "--journal", "notes.txt"], "not a journal"),
        (["hi", "--base-url", "localhost"], "http"),
        (["--model", "ollama:x", "--session", "a/new.jsonl", "--resume"], "nothing to resume"),
        (["", "--model", "ollama:x"], "empty"),
        (["hi", "--temporal", "127.0.0.1:1", "--system", "x"], "--system"),
        ([], "PROMPT"),
    ],
)
def test_a_mistake_is_refused_at_once_and_changes_no_file(tmp_path, arguments, advice):
    (tmp_path / "notes.txt").write_text("my notes\n")
    done = rho("run", *arguments)
    assert (done.exit_code, done.stdout, advice in done.stderr) == (2, "", True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "notes.txt": "my notes\n"
    }


@pytest.mark.posix
def test_ctrl_c_is_a_clean_stop(tmp_path):
    with Server(Say(["partial", "never"], stall=2)) as server:
        command = [*RHO, "run", "hi", "--base-url", server.base_url(), "--session", "s.jsonl"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout.read(7) == b"partial"
            process.send_signal(signal.SIGINT)
            assert b"Traceback" not in process.communicate()[1]
    last = json.loads((tmp_path / "s.jsonl").read_text().splitlines()[-1])["message"]
    assert (process.returncode, last["stopReason"]) == (130, "aborted")


@pytest.mark.posix
@pytest.mark.parametrize(
    ("typed", "status", "written"),
    [(b"y\n", 0, True), (b"not now\n", 0, False), (b"\x04", 3, False)],
)
def test_at_a_terminal_each_approval_is_asked_with_its_diff(tmp_path, typed, status, written):
    ours, theirs = os.openpty()
    os.write(ours, b"y\n")  # Typed before the call is shown, so it answers nothing.
    with Server(WRITE, "ok") as server:
        command = [*RHO, "run", "hi", "--base-url", server.base_url(), "--tools", "write"]
        with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            os.close(theirs)
            screen = b""
            while b"Allow?" not in screen:
                screen += os.read(ours, 4096)
            os.write(ours, typed)
    os.close(ours)
    assert b"| +hello" in screen
    assert (process.returncode, (tmp_path / "note.txt").exists()) == (status, written)
    assert ("not now" in json.dumps(server.requests[-1].body)) is (typed == b"not now\n")


def test_the_demo_goes_through_every_phase_and_says_that_its_model_is_scripted():
    done = rho("demo")
    assert done.exit_code == 0
    for part in (
        "model is scripted",
        "8 of 8",
        "19 invariants hold",
        "because of the rule",
        "refunded 40",
        "retry",
        "overflow",
        "--model",
    ):
        assert part in done.stdout


def test_a_prompt_on_standard_input_is_utf_8():
    with Server("ok") as server:
        assert run(server, "-", input=b"caf\xe9").exit_code == 2
        run(server, "-", input="café".encode("utf-8-sig"))
    assert [request.body["messages"][0]["content"] for request in server.requests] == ["café"]


@pytest.mark.posix
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_not_taken_for_a_stop():
    with Server("ok") as server, open("/dev/full", "w") as full:
        command = [*RHO, "run", "hi", "--json", "--base-url", server.base_url()]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("No space left")) == (2, 1)
