"""A client that leaves, or stops reading, never leaves work half done."""

import asyncio
import contextlib
import json

import pytest

from rho_fsm import Agent, Policy, ToolContext, rules, tool
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.verify import check_trace
from tests.web.site import Site, last_snapshot
from tests.web.support import run_input, user

NO_GRACE = Policy(stop_grace=0)


class Bank:
    """The client leaves while `debit` is running."""

    def __init__(self):
        self.done, self.leaves = [], asyncio.Event()

    async def debit(self) -> str:
        self.leaves.set()
        await asyncio.sleep(0.02)
        self.done.append("debit")
        return "Debited."

    def credit(self) -> str:
        self.done.append("credit")
        return "Credited."

    def site(self, *script, **settings):
        tools = [tool(self.debit, exclusive=True), self.credit]
        return Site(*script, tools=tools, policy=NO_GRACE, **settings)


def visit(client, site, leaves, how="disconnects"):
    """Send a message. Once `leaves` is set, the server learns of it as `how` says."""
    unread = [{"type": "http.request", "body": json.dumps(client.say("Go")).encode()}]

    async def receive():
        if unread:
            return unread.pop()
        await (leaves if how == "disconnects" else asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if how == "stalls":
            await leaves.wait()

    async def main():
        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": "/", "headers": headers}
        app = client.app(site.make_agent, **site.options)
        request = asyncio.create_task(app(scope, receive, send))
        if how == "cancels":
            await leaves.wait()
            request.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await request

    asyncio.run(asyncio.wait_for(main(), 20))


def ending(site):
    """How the run ended, for a request that is sent again, which takes nothing up."""
    repeat = run_input(user("Go"), {"id": "a", "role": "assistant"})
    return site.events(repeat)[-1]["outcome"]["type"]


@pytest.mark.parametrize("how", ["disconnects", "cancels"])
def test_the_calls_of_a_reply_finish_and_the_model_is_not_asked_again(client, how):
    bank = Bank()
    site = bank.site([call("debit"), call("credit")], "Unwanted.")
    visit(client, site, bank.leaves, how)
    assert (bank.done, len(site.model.requests)) == (["debit", "credit"], 1)
    assert ending(site) == "cancelled"


@pytest.mark.parametrize("how", ["disconnects", "cancels"])
def test_the_run_goes_on_until_no_call_is_owed(client, how):
    bank = Bank()
    owed = rules.must("credit", after="debit")
    site = bank.site(call("debit"), "Forgot.", call("credit"), "Unwanted.", rules=[owed])
    visit(client, site, bank.leaves, how)
    assert (bank.done, list(site.model.script)) == (["debit", "credit"], ["Unwanted."])


def test_a_sub_agent_finishes(client):
    bank, model = Bank(), ScriptedProvider([call("debit"), call("credit"), "Moved."])
    child = Agent("m", provider=model, tools=[bank.debit, bank.credit], policy=NO_GRACE)
    move = child.as_tool("move", "Moves money.", nested=True)
    visit(client, Site(call("move", task="Go"), tools=[move], policy=NO_GRACE), bank.leaves)
    assert bank.done == ["debit", "credit"]


def test_a_reply_is_cut_when_the_grace_period_ends(client, monkeypatch):
    monkeypatch.setattr("rho_fsm.web._leaving.GRACE_SECONDS", 0.05)
    leaves = asyncio.Event()
    site = Site(lambda request: leaves.set() or ["Slowly", 600])
    visit(client, site, leaves)
    assert ending(site) == "cancelled"


@pytest.mark.parametrize("scope", ["session", "shared"])
def test_a_call_waits_for_the_page_to_return_and_a_rule_counts_it_once(client, scope, tmp_path):
    bank, leaves = Bank(), asyncio.Event()
    ruled = {"rules": [rules.at_most(1, "credit", scope=scope)], "ledger": tmp_path / "ledger.db"}
    site = bank.site(lambda request: leaves.set() or [0.02, call("credit")], "Done.", **ruled)
    visit(client, site, leaves)
    assert (ending(site), bank.done) == ("cancelled", [])
    site.events(run_input())
    assert last_snapshot(site.events(run_input()))[-2:] == ["Credited.", "Done."]
    assert bank.done == ["credit"] and check_trace(site.store).ok


def test_a_call_beside_one_to_an_unknown_tool_waits_for_the_page_too(client):
    bank, leaves = Bank(), asyncio.Event()
    site = bank.site(lambda request: leaves.set() or [0.02, call("credit"), call("?")], "Done.")
    visit(client, site, leaves)
    assert bank.done == []
    site.events(run_input())
    assert bank.done == ["credit"] and check_trace(site.store).ok


def test_a_call_that_waits_is_not_cancelled_if_the_grace_period_ends_meanwhile(client, monkeypatch):
    monkeypatch.setattr("rho_fsm.web._leaving.GRACE_SECONDS", 0)
    bank = Bank()
    site = bank.site([call("debit"), call("pay", cents=99)])
    visit(client, site, bank.leaves)
    assert ending(site) == "interrupt"


def test_no_page_undoes_the_hosts_own_stop(client):
    bank, leaves, agents = Bank(), asyncio.Event(), []

    def reply(request):
        leaves.set()
        agents[0].stop(after_turn=True)
        return [0.02, call("credit")]

    site = bank.site(reply, "Unwanted.")
    make_agent = site.make_agent
    site.make_agent = lambda *given: agents.append(make_agent(*given)) or agents[-1]
    visit(client, site, leaves)
    assert (site.events(run_input())[-1]["outcome"]["type"], bank.done) == ("cancelled", [])


def test_stop_on_disconnect_can_be_turned_off(client):
    bank = Bank()
    site = bank.site(call("debit"), "Done.", options={"stop_on_disconnect": False})
    visit(client, site, bank.leaves)
    assert ending(site) == "success"


def test_a_client_that_stops_reading_holds_up_no_tool_and_counts_as_gone(client, monkeypatch):
    monkeypatch.setattr("rho_fsm.web._response.UNREAD_BYTES", 1_000)
    finished = asyncio.Event()

    async def chatty(context: ToolContext) -> str:
        for _ in range(1_500):
            context.update("working")
            await context.caught_up()
            await asyncio.sleep(0)
        finished.set()
        return "Done."

    site = Site(call("chatty"), "Unwanted.", tools=[chatty])
    visit(client, site, finished, "stalls")
    assert (finished.is_set(), ending(site)) == (True, "cancelled")
