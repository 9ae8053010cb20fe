"""`rho-fsm inbox`, and the options that give an agent a ledger."""

import json

import pytest
from click.testing import CliRunner

from rho_fsm.cli import main
from rho_fsm.testing import call
from tests.ledger.shop import LEAD, Shop


@pytest.fixture
def place(tmp_path):
    return str(tmp_path / "shop.ledger")


def rho(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_it_prints_both_lists_and_a_text_stays_text(shop, place):
    labels = {"customer": 7, "role": "x\n2 waiting"}
    wanted = call("refund", order="\x1b[2J\x9b\u202e\n\u2028", cents=900)
    shop.agent(wanted, rules=[LEAD], labels=labels).run_sync("Go.")
    shop.refund(how="crash")
    shown = rho("inbox", place).stdout
    headings = [line for line in shown.splitlines() if not line.startswith("  ")]
    assert headings == ["1 waiting", "1 unresolved"]
    assert "approval by lead" in shown and shown.isascii() and "\x1b" not in shown

    lists = json.loads(rho("inbox", place, "--json", "--label", "customer=7").stdout)
    [listed] = lists["waiting"]
    assert (listed["labels"], listed["roles"], lists["unresolved"]) == (labels, ["lead"], [])
    assert rho("inbox", place, "--role", "cfo", "--label", "role=y").stdout.startswith("0 waiting")


def test_a_misspelt_path_is_not_an_empty_inbox(tmp_path):
    done = rho("inbox", str(tmp_path / "shop.leger"))
    assert (done.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "there is no ledger at" in done.stderr


def without_a_ledger():
    return Shop(None).agent(call("refund", order="A", cents=900), rules=[LEAD])


def test_run_takes_a_ledger_and_labels(ledger, place, tmp_path):
    own = "--agent", f"{__name__}:without_a_ledger", "--session", str(tmp_path / "chat.jsonl")
    assert rho("run", "Go.", *own, "--ledger", place, "--label", "customer=c7").exit_code == 3
    assert [each.labels for each in ledger.waiting()] == [{"customer": "c7"}]
