"""What the commands have in common, when they are given an agent or a label."""

import click
import pytest
from click.testing import CliRunner

from rho_fsm import Agent, rules
from rho_fsm.cli import main
from rho_fsm.cli._labels import label_option
from rho_fsm.testing import ScriptedProvider

KEYLESS = f"{__name__}:keyless"


def refund(order_id: str) -> str:
    return "refunded"


def keyless():
    return Agent("anthropic:claude-sonnet-5-5", tools=[refund], rules=[rules.at_most(1, "refund")])


def scripted():
    return Agent("scripted", provider=ScriptedProvider(["Hello."]))


@pytest.fixture
def no_key(monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("command", ["verify", "diagram", "sample"])
def test_only_a_command_that_calls_the_model_needs_its_key(command, no_key):
    done = CliRunner().invoke(main, [command, "--agent", KEYLESS])
    assert done.exit_code == 0 and done.stdout, done.output
    done = CliRunner().invoke(main, ["chat", "--agent", KEYLESS], input="")
    assert done.exit_code == 2 and "no API key for anthropic" in done.stderr


@pytest.mark.parametrize(
    ("text", "value"),
    [("7", 7), ("-2.5", -2.5), ('"7"', "7")]
    + [(text, text) for text in ("c7", "007", "1.10", "4e2", "true", "a=b", "")],
)
def test_a_label_is_a_number_only_if_that_keeps_its_spelling(text, value):
    command = click.command()(label_option("")(lambda label: print(repr(label))))
    assert CliRunner().invoke(command, ["--label", f"n={text}"]).stdout == f"{ {'n': value}!r}\n"


def test_a_session_goes_on_whether_its_label_is_given_as_a_number_or_a_text(tmp_path):
    def run(label):
        options = ["--agent", f"{__name__}:scripted", "--session", str(tmp_path / "s.jsonl")]
        return CliRunner().invoke(main, ["run", "Hi.", *options, "--label", label]).exit_code

    assert [run('customer="7"'), run("customer=7"), run("customer=8")] == [0, 0, 2]
