"""The example application: as its README tells it, killed at each pause, and by its own tests."""

import asyncio
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import closing

import pytest

from docs.examples.support_desk import Resolution, Shop, agent, make_agent, test_desk
from rho_fsm import Deny, ToolOutput
from rho_fsm.testing import Ordeal, monitored
from tests.docs.desk_process import ANSWERS, RECEIPT
from tests.support.postgres import postgres_url  # noqa: F401
from tests.support.temporal import ROOT, temporal_address, worker_processes  # noqa: F401

DESK = RECEIPT.parent
SETTLED = Resolution(1042, "refunded", 9000)
ACTIONS = [("claim", 1042, 12000), ("refund", 1042, 9000), ("email", 1042, 0)]


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """Every process of the test uses this one."""
    monkeypatch.setenv("SHOP_DB", str(tmp_path / "shop.db"))
    with closing(Shop(tmp_path / "shop.db")) as shop:
        yield shop


def test_the_readme_tells_what_the_commands_print(shop, tmp_path, monkeypatch, capsys):
    (tmp_path / "support_desk").mkdir()
    shutil.copy(RECEIPT, tmp_path / "support_desk")
    monkeypatch.chdir(tmp_path)
    steps = re.findall(r"^\$ python -m (.*)\n(.*)", (DESK / "README.md").read_text(), re.MULTILINE)
    call_id = ""
    for command, expected in steps:
        monkeypatch.setattr(sys, "argv", shlex.split(command.replace("ID", call_id)))
        runpy.run_module("docs.examples.support_desk", run_name="__main__")
        printed = capsys.readouterr().out.strip()
        call_id = printed.split()[0]
        assert printed == expected.replace("ID", call_id)
    assert shop.actions() == ACTIONS


def test_it_uses_only_public_names():
    for path in DESK.glob("*.py"):
        assert not re.search(r"rho_fsm[\w.]*(\._| import .*\b_)|\w\._(?!db|lock)", path.read_text())


def test_it_asks_in_words_when_it_has_no_order(shop):
    desk = make_agent()
    assert desk.run_sync("Hello.").output.startswith("Which order")
    assert desk.run_sync("Order 5.").output.startswith("I cannot find order 5")


def test_a_small_refund_needs_no_approval_and_is_not_paid_again(shop):
    desk, outputs = make_agent(), []
    with monitored(desk):
        for _ in range(2):
            (job,) = desk.run_sync("Order 1041 is torn.").pending
            outputs.append(desk.resume_sync({job.id: ToolOutput("Torn.")}).output)
    assert outputs == [Resolution(1041, "refunded", 1200), Resolution(1041, "declined", 0)]
    assert [row for row in shop.actions() if row[0] == "refund"] == [("refund", 1041, 1200)]


def test_another_customers_order_is_not_touched(shop):
    result = make_agent(labels={"customer": "c8"}).run_sync("Order 1042 is broken.")
    assert (result.output[:24], shop.actions()) == ("I cannot find order 1042", [])


def test_a_second_conversation_does_not_refund_the_order_again(shop):
    for outcome in ("refunded", "declined"):
        desk = make_agent()
        (job,) = desk.run_sync("Order 1041 is torn.").pending
        assert desk.resume_sync({job.id: ToolOutput("Torn.")}).output.outcome == outcome


def test_a_denied_refund_pays_nothing(shop):
    desk, answers = make_agent(), ANSWERS | {"refund": Deny("too old")}
    with monitored(desk):
        result = desk.run_sync("Order 1042 is broken.")
        while result.pending:
            result = desk.resume_sync({call.id: answers[call.name] for call in result.pending})
    assert (result.output.outcome, shop.actions()) == ("declined", [ACTIONS[0], ACTIONS[2]])


@pytest.mark.slow
def test_its_own_proof_passes():
    test_desk.test_the_claims_hold_whatever_the_model_does()


@pytest.mark.slow
def test_its_own_ordeals_pass():
    test_desk.test_a_model_that_makes_up_its_calls()
    test_desk.test_a_model_that_keeps_trying_to_pay()


def test_without_the_rule_against_paying_twice_its_ordeal_fails(monkeypatch):
    monkeypatch.setattr(agent, "RULES", [rule for rule in agent.RULES if "once" not in rule.name])
    with pytest.raises(AssertionError, match="made good twice"):
        test_desk.assert_no_order_is_made_good_twice(Ordeal(crashes=[]), test_desk.GREEDY)


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("store", ["file", "postgres"])
def test_it_is_killed_and_reopened_at_each_pause(store, shop, tmp_path, request):
    place = [tmp_path / "complaint.jsonl"]
    if store == "postgres":
        place = [request.getfixturevalue("postgres_url"), str(uuid.uuid4())]
    command = [sys.executable, "-m", "tests.docs.desk_process", *place]
    for code, printed in [*((-signal.SIGKILL, name) for name in ANSWERS), (0, str(SETTLED))]:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stdout.strip()) == (code, printed), done.stderr
    assert shop.actions() == ACTIONS


@pytest.mark.slow
@pytest.mark.posix
def test_on_temporal_its_worker_is_killed_at_each_pause(shop, tmp_path, request):
    address, url = map(request.getfixturevalue, ["temporal_address", "postgres_url"])
    from rho_fsm.integrations.temporal import connect

    session_id, queue = uuid.uuid4(), f"desk-{uuid.uuid4().hex[:8]}"

    async def step(pending):
        options = {"task_queue": queue, "output": Resolution | str, "timeout": 90}
        async with connect(address, session_id, labels={"customer": "c7"}, **options) as desk:
            if pending:
                return await desk.resume({call.id: ANSWERS[call.name] for call in pending})
            return await desk.run("It came broken.", files=[RECEIPT])

    pending, factory = [], "support_desk:make_agent"
    for waits in [*([name] for name in ANSWERS), []]:
        with worker_processes(1, factory, address, url, queue, tmp_path, cwd=DESK.parent):
            result = asyncio.run(step(pending))
        pending = result.pending
        assert [call.name for call in pending] == waits
    assert (result.output, shop.actions()) == (SETTLED, ACTIONS)
