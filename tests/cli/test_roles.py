"""Roles, two signatures and deadlines at the terminal, and why a call was refused."""

from tests.cli.test_chat import READY, at_a_terminal, chat
from tests.cli.test_own_agent import KEPT, run, waiting
from tests.cli.test_run import _in_an_empty_folder  # noqa: F401

LARGE = 'call write {"amount": 500}'


def approve(request_id, *roles):
    return run(
        "signed", *KEPT, "--resume", "--approve", request_id, *(f"--role={r}" for r in roles)
    )


def test_two_roles_sign_and_a_repeated_command_is_not_the_second_signature():
    paused = run("signed", LARGE, *KEPT, "--yes")
    assert 'against the rules "over 10" and "over 100"' in paused.stderr
    assert "needs approval by lead and finance; waiting since 20" in paused.stderr
    first = waiting(paused)
    assert "add --role lead" in approve(first).stderr
    second = waiting(approve(first, "lead", "finance"))
    assert f"asked about again, as {second}" in approve(first, "lead", "finance").stderr
    assert waiting(run("signed", "Any news?", *KEPT)) == second
    done = approve(second, "finance")
    assert "write done: wrote 500" in done.stderr and "Any news?" in done.stdout


def test_a_refusal_shows_the_values_that_the_rule_read():
    shown = run("signed", 'call write {"amount": 5000}').stderr
    assert 'refused by the rule "under 1000"' in shown and "amount = 5000" in shown


def test_the_calls_of_a_sub_agent_that_is_not_nested_are_shown():
    shown = run("delegating", 'call clerk {"task": "call noisy"}').stderr
    assert '  < noisy refused by the rule "Hush"' in shown and "None" not in shown


@at_a_terminal
def test_the_chat_asks_for_the_roles_that_it_has_and_leaves_the_rest_waiting():
    with chat("signed", *KEPT, "--role", "lead") as terminal:
        terminal.expect(READY)
        terminal.enter('call write {"amount": 5000}')
        terminal.expect("amount = 5000", "done:")
        terminal.enter("/rules")
        terminal.expect("last refused write", "amount = 5000")
        terminal.enter(LARGE)
        terminal.expect("needs approval by lead and finance", "Allow?")
        terminal.enter("y")
        terminal.expect("paused:", "needs approval by finance", "A new message waits")
        assert terminal.leave() == 0
    with chat("signed", *KEPT, "--role", "finance") as terminal:
        terminal.expect("needs approval by finance", "Allow?")
        terminal.enter("y")
        terminal.expect("wrote 500", "done:")
        assert terminal.leave() == 0


@at_a_terminal
def test_an_unanswered_question_ends_at_its_deadline():
    with chat("hurried", "--role", "lead") as terminal:
        terminal.expect(READY)
        terminal.enter(LARGE)
        terminal.expect("expires 20", "approval expired", "done:")
        assert terminal.leave() == 0


@at_a_terminal
def test_run_asks_once_for_each_role_and_withdraws_a_question_at_its_deadline():
    with chat("signed", LARGE, "--role=lead", "--role=finance", verb="run") as terminal:
        for roles in ("by lead and finance", "by finance"):
            terminal.expect(roles, "Allow?")
            terminal.enter("y")
        terminal.expect("wrote 500")
        assert terminal.status() == 0
    with chat("hurried", LARGE, "--role=lead", verb="run") as terminal:
        terminal.expect("approval expired")
        assert terminal.status() == 0
