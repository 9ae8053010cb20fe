"""What happens while a call waits, or runs without saying what it is about, still counts."""

import asyncio
from datetime import timedelta

import pytest

from rho_fsm import Agent, Approve, ToolError, ToolOutput, external_tool, rules, tool
from rho_fsm.base import times
from rho_fsm.ledger import Ledger
from rho_fsm.sessions import fork
from rho_fsm.testing import ScriptedProvider, call

HOUR = timedelta(hours=1)
CHECK = external_tool("check", "", {"type": "object", "properties": {}})
ABOUT_1 = ToolOutput('{"id": 1}')


class Clock:
    now = 1_900_000_000_000

    def skip(self, hours):
        self.now += hours * 3_600_000


@pytest.fixture
def clock():
    token = times.CLOCK.set(lambda: clock.now)
    yield (clock := Clock())
    times.CLOCK.reset(token)


def agent_with(tools, stated, *script, **options):
    provider = ScriptedProvider(script, default="Done.")
    return Agent("m", provider=provider, tools=tools, rules=stated, **options)


def causes(agent, name):
    messages = [entry.message for entry in agent.entries if entry.type == "message"]
    return [each.cause for each in messages if each.role == "toolResult" and each.name == name]


def edit(id: int): ...
def push(id: int): ...
def quote(): ...


def test_a_role_that_must_sign_again_after_two_edits_has_its_deadline(clock):
    cfo = rules.only_if(push, lambda id: id < 10, otherwise=rules.ask("cfo", HOUR))
    lead = rules.only_if(push, lambda id: id < 100, otherwise=rules.ask("lead"))
    agent = agent_with([push], [lead, cfo], call("push", id=50))
    (waiting,) = agent.run_sync("Go").pending
    agent.resume_sync({waiting.id: Approve({"id": 500}, role="cfo")})
    (waiting,) = agent.resume_sync({waiting.id: Approve({"id": 900}, role="lead")}).pending
    assert waiting.roles == ("cfo",)
    clock.skip(2)
    assert agent.pending == []


def test_a_late_result_with_the_key_unlocks_no_later_prompt():
    rule = rules.requires(push, after="check", same="id", scope="prompt")
    agent = agent_with([CHECK, push], [rule], call("check"), "Done.", call("push", id=1))
    (waiting,) = agent.run_sync("Go").pending
    agent.run_sync("Something else")
    agent.resume_sync({waiting.id: ABOUT_1})
    assert causes(agent, "push") == ["refused"]


@pytest.mark.parametrize(("edited", "cause"), [(1, "refused"), (2, "returned")])
def test_another_sessions_call_undoes_one_that_has_yet_to_give_its_key(edited, cause):
    rule = rules.requires(push, after="check", since=edit, same="id", scope="shared")
    given, ledger = ([CHECK, edit, push], [rule]), Ledger(":memory:")
    agent = agent_with(*given, call("check"), call("push", id=1), ledger=ledger)
    (waiting,) = agent.run_sync("Go").pending
    agent_with(*given, call("edit", id=edited), ledger=ledger).run_sync("Go")
    agent.resume_sync({waiting.id: ABOUT_1})
    assert causes(agent, "push") == [cause]


CHECKED = rules.latest("check", same="id", since=edit)


@pytest.mark.parametrize(
    "rule",
    [
        rules.requires(push, after="check", since=edit, same="id"),
        rules.only_if(push, lambda checked=CHECKED: True),
    ],
)
@pytest.mark.parametrize(("does", "cause"), [(call("edit", id=1), "refused"), ("No.", "returned")])
def test_a_sub_agents_call_undoes_one_that_has_yet_to_give_its_key(rule, does, cause):
    child = agent_with([edit], [], does).as_tool("ask", "Ask.")
    batch = [call("check"), call("ask", task="Go")]
    agent = agent_with([CHECK, child, push], [rule], batch, call("push", id=1))
    (waiting,) = agent.run_sync("Go").pending
    agent.resume_sync({waiting.id: ABOUT_1})
    assert causes(agent, "push") == [cause]


FRESH = [
    rules.requires("pay", after=quote, within=HOUR),
    rules.only_if("pay", lambda now=rules.NOW: now.timestamp() < Clock.now / 1000 + 3600),
]


@pytest.mark.parametrize("rule", FRESH)
@pytest.mark.parametrize("rivals", ["sessions", "sub-agents", "a session and a sub-agent"])
@pytest.mark.parametrize("hours", [0, 2])
def test_a_call_that_waited_for_a_rival_is_judged_at_the_time_that_it_runs(
    clock, rule, rivals, hours
):
    paid, has_quote = [], asyncio.Event()

    async def pay(fails: bool):
        if not fails:
            return paid.append(1)
        await has_quote.wait()
        await asyncio.sleep(0.1)
        clock.skip(hours)
        raise ToolError("Declined.")

    @tool(name="quote")
    async def late_quote():
        await asyncio.sleep(0.05)
        has_quote.set()

    first = [pay], [], call("pay", fails=True)
    second = [late_quote, pay], [rule], call("quote"), call("pay", fails=False)
    shared, ledger = rules.at_most(1, pay, scope="shared"), Ledger(":memory:")

    def above(stated, *children, **options):
        tools = [agent_with(*each).as_tool(f"ask{at}", "Ask.") for at, each in enumerate(children)]
        return agent_with(tools, stated, [call(t.name, task="Go") for t in tools], **options)

    def on_ledger(tools, stated, *script):
        return agent_with(tools, [*stated, shared], *script, ledger=ledger)

    async def main():
        if rivals == "sub-agents":
            return await above([rules.at_most(1, pay)], first, second).run("Go")
        other = (
            on_ledger(*second) if rivals == "sessions" else above([shared], second, ledger=ledger)
        )
        await asyncio.gather(on_ledger(*first).run("Go"), other.run("Go"))

    asyncio.run(main())
    assert paid == ([] if hours else [1])


def test_sub_agents_that_must_be_judged_again_do_not_keep_each_other_waiting(tmp_path):
    paid = []

    async def pay():
        paid.append(1)

    fresh = [rules.only_if(pay, lambda now=rules.NOW: True)]
    tools = [agent_with([pay], fresh, call("pay")).as_tool(f"ask{at}", "Ask.") for at in range(6)]
    shared, batch = rules.at_most(5, pay, scope="shared"), [call(t.name, task="Go") for t in tools]
    with Ledger(tmp_path / "ledger") as ledger:
        agent = agent_with(tools, [shared], batch, ledger=ledger)
        asyncio.run(asyncio.wait_for(agent.run("Go"), 10))
        assert (len(paid), ledger.unresolved()) == (5, [])


def test_a_fork_keeps_what_an_approval_overruled():
    rule = rules.only_if(push, lambda id: id < 10, otherwise=rules.ask("lead"))
    source = agent_with([push], [rule], call("push", id=50))
    (waiting,) = source.run_sync("Go").pending
    source.resume_sync({waiting.id: Approve(role="lead")})
    forked = fork(source.store, at=source.entries[1].id)
    agent = agent_with([push], [rule], session=forked)
    agent.resolve(waiting.id, happened=True)
    assert agent.run_sync("Go").pending == []
    assert rules.audit([rule], forked) == []


@pytest.mark.parametrize(
    ("id", "hours", "cause"), [(2, 0, "returned"), (1, 0, "refused"), (2, 48, "refused")]
)
def test_a_fork_closes_a_call_with_the_arguments_and_time_that_it_had(clock, id, hours, cause):
    given = (
        [tool(edit, needs_approval=True), push],
        [rules.requires(push, edit, same="id", within=HOUR)],
    )
    source = agent_with(*given, call("edit", id=1))
    (waiting,) = source.run_sync("Go").pending
    source.resume_sync({waiting.id: Approve({"id": 2})})
    clock.skip(hours)
    agent = agent_with(
        *given, call("push", id=id), session=fork(source.store, at=source.entries[1].id)
    )
    agent.resolve(waiting.id, happened=True)
    agent.run_sync("Go")
    assert causes(agent, "push") == [cause]
