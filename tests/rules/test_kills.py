"""Wherever the process is killed, the back end never sees two refunds."""

import subprocess
import sys
import uuid

import pytest

from tests.support.postgres import postgres_url  # noqa: F401

pytestmark = pytest.mark.posix

PROGRAM = """
import os, signal, sys
from rho_fsm import Agent, rules
from rho_fsm.testing import ScriptedProvider, call

ledger, moment, *place = sys.argv[1:]

def die_at(now):
    if now == moment:
        os.kill(os.getpid(), signal.SIGKILL)

def refund(order_id: str) -> str:
    die_at("in the tool, before it pays")
    with open(ledger, "a") as file:
        file.write("paid\\n")
    die_at("in the tool, after it pays")
    return "refunded"

if len(place) == 2:
    from rho_fsm.sessions.postgres import PostgresStore
    place = [PostgresStore(*place)]
insisting = ScriptedProvider([[call("refund", order_id="7")] * 2] * 2, default="Done.")
stated = [rules.at_most(1, "refund", same="order_id")]
agent = Agent("m", provider=insisting, tools=[refund], rules=stated, session=place[0])
agent.subscribe(lambda _, event: die_at(event.type))
agent.subscribe(
    lambda _, e: e.type == "message_end" and e.entry.message.role == "assistant" and die_at("reply")
)
print((agent.resume_sync() if agent.entries else agent.run_sync("Refund 7")).reason)
"""
PAID = {
    "reply": 1,
    "tool_execution_start": 0,  # Nobody can know that it had not paid, so it is not tried again.
    "in the tool, before it pays": 0,
    "in the tool, after it pays": 1,
    "tool_execution_end": 1,
    "turn_end": 1,
}


@pytest.mark.parametrize("moment", PAID)
@pytest.mark.parametrize("store", ["file", pytest.param("postgres", marks=pytest.mark.slow)])
def test_a_refund_is_never_repeated_after_a_kill(store, moment, tmp_path, request):
    (ledger := tmp_path / "ledger").touch()
    place = [tmp_path / "s.jsonl"]
    if store == "postgres":
        place = [request.getfixturevalue("postgres_url"), str(uuid.uuid4())]

    def run(moment):
        command = [sys.executable, "-c", PROGRAM, ledger, moment, *place]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True)

    assert run(moment).returncode == -9
    assert run("never").stdout == "done\n"
    assert ledger.read_text().count("paid") == PAID[moment]
