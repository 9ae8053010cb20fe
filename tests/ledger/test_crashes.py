"""A process dies before or after each write to its session or its ledger, and at its tool."""

import contextlib
import itertools
from datetime import timedelta

import pytest

from rho_fsm import Approve, Deny, RunError, rules, tool
from rho_fsm.errors import RefusedError, RhoError, SessionError
from rho_fsm.ledger import Ledger, LedgerError
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import call
from tests.ledger.shop import LEAD, ONCE, Shop

FINANCE = rules.only_if("refund", lambda cents: cents <= 800, otherwise=rules.ask("finance"))
RULES = [ONCE, LEAD, FINANCE]
EDIT = {"order": "A", "cents": 950}
STORIES = {
    "two signatures": [Approve(role="lead"), Approve(role="finance")],
    "an edit": [Approve(role="lead"), Approve(EDIT, role="finance"), Approve(role="lead")],
    "a denial": [Deny()],
    "a new message": [None],
}


class Process:
    """Stands between an agent and all that outlives it. Once dead, it changes nothing more."""

    remote = False

    def __init__(self, store, database, dies_at):
        self._store, self._database, self._left = store, database, dies_at
        self.session_id, self.load = store.session_id, store.load
        self.lock, self.unlock = store.lock, store.unlock

    @property
    def is_dead(self):
        return self._left < 0

    def do(self, deed, error):
        self._left -= 1
        result = None if self.is_dead else deed()
        self._left -= 1
        if self.is_dead:
            raise error
        return result

    def append(self, entries):
        self.do(lambda: self._store.append(entries), SessionError("dead"))

    def run(self, mode, work):
        dead = LedgerError("of a dead process", "cannot be reached", "")
        return self.do(lambda: self._database.run(mode, work), dead)


def reply(request):
    is_first = len(request.messages) == 1
    return call("refund", order="A", cents=900) if is_first else "Done."


def agent_for(shop, store, ledger, nested, pay):
    def refund(order: str, cents: int) -> str:
        pay(lambda: shop.paid.append(order))
        return "refunded"

    def delegate(request):
        return call("clerk", task="Go.") if len(request.messages) == 1 else "Done."

    settings = {"ledger": ledger, "rules": RULES}
    if not nested:
        return shop.agent(*[reply] * 9, tools=[refund], session=store, **settings)
    child = shop.agent(*[reply] * 9, tools=[refund], **settings)
    clerk = child.as_tool("clerk", "Refunds.", nested=True)
    return shop.agent(*[delegate] * 9, tools=[clerk], session=store, **settings)


def crash(story, nested, dies_at):
    shop, store = Shop(Ledger(":memory:", patience=timedelta(0))), MemoryStore()
    process, doomed = Process(store, shop.ledger.book.database, dies_at), Ledger(":memory:")
    doomed.book.database = process
    agent = agent_for(shop, process, doomed, nested, lambda pay: process.do(pay, OSError()))
    with contextlib.suppress(RhoError, RunError):
        agent.run_sync("Refund A.")
        for answer in story:
            if process.is_dead:
                break
            if answer is None:
                agent.run_sync("Never mind.", on_pending="cancel")
            else:
                agent.resume_sync({agent.pending[0].id: answer})
    doomed.backlog.clear()
    return shop, agent_for(shop, store, shop.ledger, nested, lambda pay: pay()), process.is_dead


@pytest.mark.parametrize(
    ("story", "nested"),
    [
        ("two signatures", False),
        ("a denial", False),
        ("a new message", False),
        pytest.param("an edit", False, marks=pytest.mark.slow),
        pytest.param("two signatures", True, marks=pytest.mark.slow),
    ],
)
def test_every_call_that_waits_is_listed_and_no_other_can_be_approved(story, nested):
    rows_too_many = 0
    for dies_at in itertools.count():
        shop, agent, died = crash(STORIES[story], nested, dies_at)
        ledger, paid = shop.ledger, len(shop.paid)
        listed = {each.id: each for each in ledger.waiting()}
        for pending in agent.pending:
            assert set(pending.roles) <= set(listed.pop(pending.id).roles), dies_at
        for stale in listed.values():
            rows_too_many += 1
            with contextlib.suppress(RefusedError):
                agent.resume_sync({stale.id: Approve(role="an outsider")})
            # A call may go on for which the log has both signatures.
            signed = [e for e in agent.entries if getattr(e, "custom_type", "") == "rho.approval"]
            roles = {entry.data.get("role") for entry in signed}
            assert len(shop.paid) == paid or roles >= {"lead", "finance"}, dies_at

        with contextlib.suppress(RefusedError):
            agent.resume_sync()
        waiting = [(each.id, each.roles, each.arguments) for each in ledger.waiting()]
        assert waiting == [(each.id, each.roles, each.arguments) for each in agent.pending], dies_at
        in_doubt = {each.id: each.name for each in ledger.unresolved()}
        assert in_doubt == {each.id: each.name for each in agent.unresolved}, dies_at

        # The place is taken exactly if the refund was paid, or may have been.
        is_taken = bool(shop.paid) or "refund" in in_doubt.values()
        assert shop.refund().cause == ("refused" if is_taken else "returned"), dies_at
        assert len(shop.paid) <= 1
        if not died:
            break
    assert dies_at > 12 and rows_too_many


@pytest.mark.parametrize("ledger_is_up", [True, False])
def test_an_idempotent_call_whose_place_was_given_away_is_not_run_again(ledger_is_up):
    shop, store, runs = Shop(Ledger(":memory:")), MemoryStore(), []
    process, doomed = Process(store, shop.ledger.book.database, 1000), Ledger(":memory:")
    doomed.book.database = process

    @tool(idempotent=True)
    def refund(order: str) -> str:
        runs.append(order)
        process._left = -1
        return "lost"

    agent = shop.agent(call("refund", order="A"), tools=[refund], session=process, ledger=doomed)
    with pytest.raises(RunError):
        agent.run_sync("Go.")
    [doubt] = shop.ledger.unresolved()
    shop.ledger.resolve(doubt.session_id, doubt.id, happened=False)
    assert shop.refund().cause == "returned"
    again = shop.agent(
        tools=[refund], session=store, ledger=shop.ledger if ledger_is_up else doomed
    )
    with contextlib.nullcontext() if ledger_is_up else pytest.raises(SessionError, match="ledger"):
        again.resume_sync()
    doomed.backlog.clear()
    assert runs == ["A"]
