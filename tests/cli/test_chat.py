import json
import signal
import subprocess
import sys

import pytest

from rho_fsm.cli._chat._layout import rendered
from rho_fsm.cli._chat._markdown import Blocks
from rho_fsm.testing import assert_valid
from tests.cli.agents import NESTED
from tests.cli.terminal import BACKSPACE, CTRL_C, CTRL_U, UP, chat, words
from tests.cli.test_run import _in_an_empty_folder, rho  # noqa: F401

READY = "idle | "


def at_a_terminal(test):
    return pytest.mark.posix(pytest.mark.slow(test))


def piped(text, *options, agent="make"):
    return rho("chat", "--agent", f"tests.cli.agents:{agent}", *options, input=text)


@at_a_terminal
def test_typing_steers_and_ctrl_c_stops_the_run_but_not_the_chat():
    with chat("make") as terminal:
        terminal.expect(READY)
        terminal.enter("slowly 2")
        terminal.expect("Thinking it over.", "streaming")
        terminal.enter("go left")
        terminal.expect("Finished.", "you> go left", "You said go left in message 3", "done: 2")
        terminal.enter("slowly 600")
        terminal.expect("Thinking it over.")
        terminal.enter("not yet read")
        terminal.expect("queued")
        terminal.type(CTRL_C)
        terminal.expect("stopped: 1 turn", "not yet read")
        terminal.enter("!")  # The message that the run never took is back in the input line.
        terminal.expect("You said not yet read!", "done: 1")
        terminal.enter("first\rsecond")
        terminal.expect("You said second", "done:")
        assert terminal.leave() == 0


@at_a_terminal
def test_an_approval_is_edited_and_the_chat_goes_on_after_a_restart():
    with chat("shop", "--session", "s.jsonl") as terminal:
        terminal.expect(READY)
        terminal.enter("Refund order 7")
        terminal.expect("refund wants to run", '"amount": 80.0', "Allow?")
        assert terminal.leave() == 0
    with chat("shop", "--session", "s.jsonl") as terminal:
        terminal.expect("you> Refund order 7", "refund wants to run", "Allow?")
        terminal.enter("e")
        terminal.expect('"amount": 80.0}')
        terminal.enter(BACKSPACE * 5 + '"lots"}')
        terminal.expect("are invalid", "wants to run")
        terminal.enter("e")
        terminal.expect('"amount": 80.0}')
        terminal.enter(BACKSPACE * 5 + "40}")
        terminal.expect("Refunded 40.00", "The refund is paid", "done:")
        assert terminal.leave() == 0
    with chat("shop", "--session", "s.jsonl") as terminal:
        terminal.expect(READY)
        terminal.type(UP)
        terminal.expect("Refund order 7")
        terminal.enter("")
        terminal.expect('refused by the rule "refund at most once', "done:")
        terminal.enter("/rules")
        terminal.expect('"7": 1 used')
        assert terminal.leave() == 0
    assert "approved by lead, with edited arguments" in rho("show", "s.jsonl").stdout


@at_a_terminal
@pytest.mark.parametrize("agent", ["make", "remote"])
def test_a_live_call_is_denied_edited_nested_or_answered_from_outside(agent):
    with chat(agent) as terminal:
        terminal.expect(READY)
        terminal.type('call write {"amount": 1}\rhalf a thought')
        terminal.expect("write wants to run", "Allow?")
        terminal.enter("too dear")
        terminal.expect("Result:", "too dear", "done: 2 turns, 100 tokens in, 10 out")
        terminal.enter("")  # The draft that the question interrupted is back.
        terminal.expect("You said half a thought", "done:")
        terminal.enter(NESTED)
        terminal.expect("clerk > write wants to run", "Allow?")
        terminal.enter("e")
        terminal.expect('{"amount": 3}')
        terminal.enter(BACKSPACE)
        terminal.expect("not JSON")
        terminal.enter(CTRL_U + '{"amount": "x"}')
        terminal.expect("are invalid")
        terminal.enter(CTRL_U + '{"amount": 2}')
        terminal.expect("< write done: wrote 2", "done: 2")
        terminal.enter("call sign")
        terminal.expect("sign waits for its result", "result>")
        terminal.enter("signed")
        terminal.expect("Result: signed", "done:")
        terminal.enter('call write {"amount": 1}')
        terminal.expect("Allow?")
        terminal.type(CTRL_C)
        terminal.expect("stopped:")
        assert terminal.leave() == 0


@at_a_terminal
def test_escape_sequences_stay_text_and_failures_leave_the_chat_usable():
    with chat("guarded", "--yes") as terminal:
        terminal.expect(READY)
        terminal.enter("hostile")
        terminal.expect(r"\x1b]0;title", "> noisy", "done: 2")
        terminal.enter("overload")
        terminal.expect("retry 1/1", "discarded", "error: overloaded", "failed:")
        terminal.enter("/nonsense")
        terminal.expect("see /help")
        terminal.enter("a secret")
        terminal.expect("it holds a secret")
        terminal.enter(CTRL_U + NESTED)
        terminal.expect("wrote 3", "done: 2")
        terminal.enter("slowly 600")
        terminal.expect("Thinking it over.")
        terminal.process.send_signal(signal.SIGTERM)
        terminal.expect("stopped:")
        assert terminal.status() == 0
    assert not set(terminal.raw) & set("\x07\x9b\u202e") and "\x1b]" not in terminal.raw


@at_a_terminal
def test_a_rule_that_asks_is_named_and_commands_work(tmp_path):
    (tmp_path / "a.txt").write_text("alpha")
    with chat("asking") as terminal:
        terminal.expect(READY)
        terminal.enter("/attach a.txt\rcall noisy")
        terminal.expect("a.txt", "you> call noisy", "a.txt", 'against the rule "Keep quiet"')
        terminal.enter("y")
        terminal.expect("done: 2")
        terminal.enter("call sign")
        terminal.expect("result>")
        terminal.type(CTRL_C)
        terminal.expect("/resume asks again")
        terminal.enter("/resume")
        terminal.expect("result>")
        terminal.enter("/fail no pen")
        terminal.expect("sign failed: no pen", "done: 2")
        terminal.enter("/compact")
        terminal.expect("compaction skipped")
        terminal.enter("/exit")
        assert terminal.status() == 0


def test_each_piped_line_is_a_prompt_and_the_output_is_plain():
    done = piped("\ufeffone\r\n\n/help\ntwo".encode())
    assert (done.exit_code, done.stdout.splitlines()) == (
        0,
        [
            "You said **one** in message 1.",
            "You said **/help** in message 3.",
            "You said **two** in message 5.",
        ],
    )
    assert piped(b"caf\xe9\n").exit_code == 2
    assert_valid(list(map(json.loads, piped("call noisy\ntwo\n", "--json").stdout.splitlines())))


def test_a_piped_line_never_answers_or_cancels_a_call_that_waits():
    done = piped('call write {"amount": 1}\ny\n', "--session", "s.jsonl")
    assert (done.exit_code, done.stdout, "--approve ID" in done.stderr) == (3, "", True)


def test_only_a_chat_at_a_terminal_loads_prompt_toolkit():
    code = "import sys, rho_fsm.cli._chat, rho_fsm.cli._run; print('prompt_toolkit' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


REPLY = """# Plan

1. One

2. Two

```python
a = 1

b = list<int>
```

| x | y |
|---|---|
| 1 | 2 |

Use <b> and *this*.

<div>
kept
</div>
"""


@pytest.mark.parametrize("size", [1, 3, 7, 1000])
def test_a_streamed_reply_is_printed_as_the_whole_would_be(size):
    blocks = Blocks()
    parts = [blocks.add(REPLY[at : at + size]) for at in range(0, len(REPLY), size)]
    assert "Plan" in "".join(parts) and any("One" in part and "Two" in part for part in parts)
    shown = words("".join(rendered(part, 60) for part in [*parts, blocks.take()]))
    assert shown == words(rendered(REPLY, 60))
    assert "Use<b>andthis." in shown and "<div>kept" in shown


def test_markdown_cannot_write_a_control_character_or_a_link():
    shown = rendered("&#x202e; &#13; &#27;[2J \x1b[2J [a](http://b)", 60)
    assert not set(shown) & set("\u202e\r") and "\x1b]" not in shown and "\x1b[2J" not in shown


@at_a_terminal
def test_yes_leaves_a_rule_to_the_person():
    with chat("asking", "--yes") as terminal:
        terminal.expect(READY)
        terminal.enter("call noisy")
        terminal.expect("Keep quiet", "Allow?")
        terminal.enter("y")
        terminal.expect("done: 2")
        assert terminal.leave() == 0
