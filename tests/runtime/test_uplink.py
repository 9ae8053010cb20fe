"""Calls and events that go past the agents in between come out as if they had gone through."""

import asyncio
import itertools

import pytest
from attrs import evolve

from rho_fsm import Agent, Policy, ToolContext, ToolOutput, external_tool, limits, rules, tool
from rho_fsm.formats import records
from rho_fsm.messages import ToolCall
from rho_fsm.runtime import Instrument
from rho_fsm.runtime._actions import Actions
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider, call, monitored, run_on_virtual_time
from tests.rules.bank import Bank

ONCE = rules.at_most(1, "refund", same="order_id")
ASK = ToolCall("ask", "helper", {"task": "Go."})
WIRE = external_tool("wire", "Wires money.", {"type": "object", "properties": {}})


class Watching(Instrument):
    def for_child(self):
        return self


def refund(order="7", **more):
    return call("refund", order_id=order, cents=100, **more)


def helper(tools, *steps, options=None, **settings):
    def answer(request):
        done = sum(message.role == "assistant" for message in request.messages)
        return steps[done] if done < len(steps) else request.messages[-1].text

    child = Agent("m", provider=ScriptedProvider(default=answer), tools=tools, **settings)
    return child.as_tool("helper", "Helps.", nested=True, **options or {})


def history(goes_through, deepest, stop_after=None, timeout=None, **options):
    """Four agents. The second calls the third, and then tries the refund itself."""
    bank, seen = Bank(**options), []
    between = {"rules": [rules.at_most(99, "*")] if goes_through else []}
    below = helper([*bank.tools, WIRE], *deepest)
    below = helper([below], ASK, options={"timeout": timeout}, **between)
    below = helper([below, *bank.tools], ASK, evolve(refund(), id="own"), **between)
    root = bank.agent(ASK, tools=[below], rules=[ONCE], session=MemoryStore(session_id="root"))
    root.subscribe(lambda session, event: seen.append(event))
    if goes_through:
        root.instrument(Watching())

    async def work():
        if stop_after is not None:
            asyncio.get_running_loop().call_later(stop_after, root.stop)
        result = await root.run("Go.")
        while result.pending:
            given = {"approval": True, "result": ToolOutput("Wired.")}
            result = await root.resume({each.id: given[each.needs] for each in result.pending})
        return result.reason

    with monitored(root):
        reason = run_on_virtual_time(work())
    ends = records.of_kind(records.ChildEnd, root.entries)
    return {
        "reason": reason,
        "paid": bank.paid,
        "starts": list(records.of_kind(records.ChildStart, root.entries)),
        "ends": sorted((e.message.call_id, e.message.outcome, e.message.cause) for e in ends),
        "unresolved": sorted(each.id for each in root.unresolved),
        "events": [path(e.partial) for e in seen if e.type == "tool_execution_update"],
    }


def path(line):
    step = line["session_id"], line["type"], line.get("id"), line.get("name"), sorted(line)
    return [step, *(path(line["partial"]) if isinstance(line.get("partial"), dict) else [])]


CASES = {
    "plain": ([refund()], {}),
    "in parallel": ([[refund(seconds=2), refund(seconds=1), refund("8")]], {}),
    "in doubt": ([refund(breaks=True)], {}),
    "approved": ([refund(), refund("8")], {"refund": {"needs_approval": True}}),
    "outside": ([[call("wire"), refund(seconds=1)]], {}),
    "timed out": ([[refund(seconds=9), refund(), call("wire")]], {"timeout": 3}),
    "stopped": ([[refund(seconds=2), refund(), call("wire")]], {"stop_after": 1}),
    "abandoned": ([[refund(seconds=999), refund(), call("wire")]], {"stop_after": 1}),
}


@pytest.mark.parametrize(("deepest", "options"), CASES.values(), ids=CASES)
def test_the_root_cannot_tell_whether_the_agents_in_between_took_part(deepest, options):
    past, through = (history(way, deepest, **options) for way in (False, True))
    assert past == through
    assert past["paid"].count(("7", 100)) <= 1
    ended = [call_id for call_id, *_ in past["ends"]]
    assert len(set(ended)) == len(ended) and {each.call_id for each in past["starts"]} <= {*ended}
    assert max(map(len, past["events"])) == 3


def test_only_the_root_stores_a_call_from_two_levels_down():
    bank = Bank(refund={"needs_approval": True})
    root = bank.agent(ASK, tools=[helper([helper(bank.tools, refund())], ASK)])
    root.run_sync("Go.")
    root.resume_sync({root.pending[0].id: True})
    assert str(root.entries).count("rho.child_end") == 2


def test_a_call_ends_as_unknown_if_its_agents_driver_breaks_under_it(monkeypatch):
    """The agent in between goes on, and must not wait for that call for ever."""

    def written(self, outcome, stored=Actions._written):
        if "Refunded." in str(self.stepper.waiting.entries):
            asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)
            raise MemoryError
        stored(self, outcome)

    monkeypatch.setattr(Actions, "_written", written)
    found = history(False, [refund()])
    assert (found["reason"], found["paid"]) == ("done", [("7", 100)])
    assert [cause for *_, cause in found["ends"]].count("refused") == 1
    assert max(each.count("/") for each in found["unresolved"]) == 3


def test_a_slow_reader_holds_back_an_agent_far_below():
    made = 0

    @tool
    async def chatter(context: ToolContext) -> None:
        nonlocal made
        for made in range(20 * limits.STREAM_BACKLOG):
            context.update(made)
            await context.caught_up()

    async def work():
        root = Bank().agent(ASK, tools=[helper([helper([chatter], call("chatter"))], ASK)])
        async for _ in root.stream("Go."):
            if made:
                await asyncio.sleep(1)
                return made

    assert run_on_virtual_time(work()) < 4 * limits.STREAM_BACKLOG


def test_no_event_overtakes_the_start_of_the_call_that_it_is_an_update_of():
    """A slow reader leaves the middle agent's own events waiting, as its child begins."""
    words = "word " * (limits.STREAM_BACKLOG - 8)

    async def work(more):
        middle = helper([helper([], "Done.")], [words + "word " * more, ASK])
        lines = []
        async for event in Bank().agent(ASK, tools=[middle]).stream("Go."):
            await asyncio.sleep(1)
            lines += [event.partial["type"]] if event.type == "tool_execution_update" else []
        return lines.index("tool_execution_start") < lines.index("tool_execution_update")

    assert all(run_on_virtual_time(work(more)) for more in range(0, 12, 3))


def test_no_event_goes_past_a_wrapper_that_filters_it():
    below, seen = helper([], "SECRET"), []

    async def quietly(arguments, context):
        await below.invoke(arguments, evolve(context, update=lambda partial: None))
        return ToolOutput("Done.")

    root = Bank().agent(ASK, tools=[helper([evolve(below, invoke=quietly)], ASK)])
    root.subscribe(lambda session, event: seen.append(event))
    root.run_sync("Go.")
    assert "Done." in str(seen) and "SECRET" not in str(seen)


def test_a_stop_at_any_moment_ends_each_call_once():
    """The second agent gives up at once, while a verdict is still on its way down to the sixth."""

    async def work(bank, moment):
        below = helper(bank.tools, refund(seconds=1))
        for _ in range(3):
            below = helper([below], ASK, rules=[ONCE])
        root = bank.agent(ASK, tools=[helper([below], ASK, policy=Policy(stop_grace=0))])
        run = asyncio.create_task(root.run("Go."))
        for _ in range(moment):
            await asyncio.sleep(0)
        root.stop()
        await run
        return [each.message.call_id for each in records.of_kind(records.ChildEnd, root.entries)]

    for moment in itertools.count(2):
        ended = run_on_virtual_time(work(bank := Bank(), moment))
        assert len(set(ended)) == len(ended), moment
        if bank.timeline:
            break
