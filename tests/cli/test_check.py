import json

from click.testing import CliRunner

from rho_fsm.cli import main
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


def test_a_traces_text_cannot_drive_the_terminal():
    trace = record(markup)
    trace[3]["entry"]["message"]["content"][0]["text"] = "\x1b[2J\nok: forged"
    result = check("-", input=encoded(trace[:4]))
    assert "\\x1b[2J ok: forged" in result.stdout and "\x1b" not in result.stdout
