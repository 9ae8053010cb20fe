"""The public API as a typed program uses it. It is checked by strict mypy, and never run."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, assert_type

import httpx
from hypothesis.strategies import SearchStrategy

from rho_fsm import (
    Agent,
    Approve,
    Deny,
    Policy,
    Price,
    Result,
    RunError,
    ToolContext,
    ToolError,
    ToolOutput,
    core,
    draw,
    events,
    external_tool,
    from_json,
    peer,
    providers,
    replay,
    rules,
    runtime,
    sessions,
    testing,
    to_json,
    tool,
    tools,
    verify,
    web,
)
from rho_fsm.answers import Decision, PendingCall
from rho_fsm.embed import Embedded
from rho_fsm.entries import Entry
from rho_fsm.integrations import mcp, otel, temporal
from rho_fsm.ledger import Ledger, ListedCall
from rho_fsm.messages import Message, Text, ToolCall
from rho_fsm.outcomes import Outcome
from rho_fsm.sessions.postgres import PostgresStore


@dataclass
class City:
    name: str


@tool(needs_approval=True, exclusive=True, idempotent=True, timeout=5)
def count(word: str, context: ToolContext[dict[str, int]]) -> int:
    context.update(word)
    return context.deps[word]


@tool
async def look(context: ToolContext) -> ToolOutput:
    return ToolOutput("seen", details={}, images=[Path("a.png")], terminate=context.stopping)


class Echo:
    async def stream(
        self, request: providers.Request
    ) -> AsyncIterator[providers.Delta | providers.Reply]:
        assert_type(request.tools, tuple[providers.ToolSpec, ...])
        if not request.messages:
            raise providers.ProviderError("nothing to echo", "fatal")
        yield providers.Delta("text", "hi")
        yield providers.Reply((Text("hi"),))


async def guard(call: ToolCall) -> str | None:
    return None


def recent(messages: list[Message]) -> list[Message]:
    return messages


async def agents() -> None:
    assert_type(count("a", ToolContext(deps={"a": 1})), int)
    choices: list[providers.Provider] = [
        Echo(),
        providers.OpenAIChat(base_url="url", api_key="key", client=httpx.AsyncClient()),
        providers.OpenAIResponses(headers={"a": "b"}),
        providers.Anthropic(extra_body={"temperature": 0}),
        providers.Azure(base_url="url", api_key=lambda: "token", api="anthropic"),
        providers.Bedrock(region="eu-west-1", endpoint="runtime"),
        providers.Vertex(project="project", location="global"),
    ]
    workspace: list[tools.Tool] = tools.workspace_tools(".", ["read"])
    agent = Agent(
        "model",
        provider=choices[0],
        tools=[count, look, *workspace],
        session=Path("session.jsonl"),
        policy=Policy(max_cost=1),
        prices={"model": Price(input=1, output=2, tiers=[(200_000, Price(2, 4))])},
        before_tool_call=guard,
        after_tool_call=lambda call, output: output,
        transform_context=recent,
        keep_details=tools.keep_todos,
    )
    async with agent:
        try:
            result = await agent.run("hi", images=[b""], wait_for_approval=True)
        except RunError as error:
            result = error.result
        assert_type(await agent.resume({call.id: True for call in result.pending}), Result[None])
        assert_type(result.usage.cost, float | None)
        async for event in agent.stream("hi"):
            if event.type == "message_update":
                assert_type(event.delta, str)
            match from_json(to_json(event)):
                case events.AgentEnd(_, unsent):
                    assert_type(unsent, list[str])
        agent.subscribe(lambda session_id, event: agent.steer(event.type))()
        for send in (agent.follow_up, agent.notify, agent.approve, agent.deny, agent.set_model):
            send("text")
        agent.stop(after_turn=True)
        agent.pause()
        agent.set_effort(None)
        agent.set_tools([agent.as_tool("helper", "Helps.", needs_approval=True)])
        await agent.wait()
        await agent.compact("keep names")
        assert_type(await agent.side_ask("why?"), str)
        assert_type((agent.phase, agent.session_id, agent.entries), tuple[str, str, list[Entry]])
        print(tools.todos_of(agent.entries), list(replay("journal")))

    assert_type(Agent("model", output=City).run_sync("hi").output, City)
    assert_type(Agent("model", output=list[str]).run_sync("hi").output, list[str])


def stores() -> None:
    kept: list[sessions.SessionStore] = [sessions.MemoryStore(), sessions.FileStore("path")]
    Agent("model", session=sessions.fork(kept[1], PostgresStore("url"), at="id"))
    sessions.from_messages([{"role": "user", "content": "hi"}], PostgresStore("url", timeout=30))


def pure(log: list[Entry]) -> None:
    model = core.ModelInfo("model", "model")
    setup = core.Setup(model, toolset=core.Toolset((core.ToolInfo("count"),)))
    state, prompt = core.State(setup, core.outline_of(log)), core.inputs.Prompt("hi")
    assert_type(core.refusal(state, prompt), str | None)
    step: core.Step = core.step(state, prompt)
    for effect in step.effects:
        if isinstance(effect, core.effects.Summarize) and core.may_start(step.state, effect):
            assert_type(core.build_summary_request(log, effect), providers.Request)
        core.step(step.state, core.inputs.ModelFailed(effect.id, core.Failure("fatal", "no")))
    assert_type(core.build_messages(log, model), tuple[Message, ...])
    print(core.awaited(state), core.blocked_on_approval(state), core.Lifecycle.states)


def checks() -> None:
    def short(state: core.State, input: core.inputs.Input, step: core.Step) -> bool:
        return len(step.events) < 100

    invariant: verify.Invariant = short
    scenario = verify.Scenario(name="small", policy=Policy())
    report: verify.Report = verify.verify(Policy(), invariants=[invariant], scenarios=[scenario])
    found: verify.Counterexample = report.violations[0]
    print(isinstance(found.moves[0][0], verify.Crash), found.invariant in verify.INVARIANTS)
    trace: verify.TraceReport = verify.check_trace("trace.jsonl", partial=True)
    broken: verify.TraceViolation = trace.violations[0]
    assert_type(broken.context, list[verify.TraceLine])
    try:
        verify.EventMonitor().see(events.AgentStart())
    except verify.Violation as violation:
        print(violation.invariant in verify.EVENT_INVARIANTS)
    print(draw.render(draw.lifecycle("dot"), "svg"), draw.sequence("trace"), draw.page("trace"))
    print(draw.aggregate("trace", "dot", session_id="one"), trace.unchecked)


class TestMyStore(testing.StoreContract):
    def new_store(self) -> sessions.SessionStore:
        return sessions.MemoryStore()

    def reopen(self, store: sessions.SessionStore) -> sessions.SessionStore:
        return store


def own_tests() -> None:
    script: list[testing.Line] = ["hi", testing.call("count", word="a"), [1.5, "late"]]
    agent = Agent("model", provider=testing.ScriptedProvider(script))
    assert_type(agent.resume_sync().truncated, bool)
    assert_type(agent.stream("hi").result(), Result[None])
    with testing.monitored(agent) as seen:
        assert_type(testing.run_on_virtual_time(agent.run("hi")), Result[None])
    testing.assert_valid(seen)
    assert_type(testing.event_streams(), SearchStrategy[list[events.Event]])
    ordeal: testing.Ordeal = testing.ordeals().example()
    ordeal.run(lambda provider: Agent("model", provider=provider), ["hi"])
    ordeal.run(lambda provider, session: Agent("model", provider=provider, session=session))
    for session_id, timed in testing.sample_streams(1, seed=2, tools=["search"]):
        assert_type((session_id, timed[0]), tuple[str, tuple[float, events.Event]])


async def integrations() -> None:
    async with mcp.mcp_tools(["server"], needs_approval=True) as served:
        agent = Agent("model", tools=served)
        assert_type(served, mcp.McpTools)
        served.subscribe(agent.set_tools)()
        otel.instrument(agent, capture_content=True)()
    async with peer.Hub("model") as hub, peer.Client.attach(hub) as client:
        try:
            assert_type(await client.submit("hi"), peer.wire.Stopped)
        except peer.PeerError as error:
            print(error)
    try:
        async with temporal.serve(agent, "address", "url"), temporal.connect("address") as remote:
            assert_type(remote, temporal.RemoteAgent)
            assert_type(await remote.run("hi"), Result[Any])
    except temporal.UnavailableError:
        print(temporal.SessionWorkflow)


def building_blocks(entries: list[Entry], model: core.ModelInfo, state: core.State) -> None:
    assert_type(core.Conversation(entries).messages(model), tuple[Message, ...])
    assert_type(core.context_of(core.branch(entries)), list[Entry])
    assert_type(state.outline.open, core.OpenCalls | None)
    if (message := core.message_of(entries[0])) and message.role == "assistant":
        core.without_reasoning(message, keep_call_signatures=False)
    core.check_cap(Policy(), None)
    assert_type(core.phases_entered(state, core.inputs.Stop()), list[str])
    options: tools.ToolOptions = {"exclusive": True}
    assert_type(tools.to_tool(tool(count, **options)), tools.Tool)
    assert_type(tools.output_tool(City)[0], tools.Tool)
    assert_type(tools.takes_prose(City | str), bool)
    assert_type(tools.external_tool("ask", "Asks.", {"type": "object"}), tools.Tool)
    assert_type(tools.preview_change(".", tools.WORKSPACE_TOOLS[0], {}), str)
    tools.workspace_tools(".", tools.READ_ONLY_TOOLS)
    print(temporal.TASK_QUEUE, verify.Checker)
    verify.Monitor.of(state.setup).finish()
    verify.check_context([])
    verify.expect(entries, "my-invariant", "some entries")


class Steps(runtime.Instrument):
    def starting(self, effect: core.effects.Effect) -> None:
        print(effect)


async def rules_and_people(session: runtime.SessionView, state: core.State) -> None:
    stated: list[rules.Rule] = [
        rules.requires("refund", after=count, same="order_id"),
        rules.never("send", after=["read"], otherwise="ask"),
        rules.at_most(2, "*", same="*", scope="prompt"),
        rules.must("test", after="edit", name="tested"),
        rules.machine(core.Lifecycle, may_end_in=["idle"], hide=True),
    ]
    outside = external_tool("ask", "Ask a person.", {"type": "object"})
    agent = Agent("model", tools=[outside], rules=stated, check_input=str.strip)
    agent.instrument(Steps())()
    assert_type(agent.pending, list[PendingCall])
    assert_type(agent.rule_states, dict[str, list[core.RuleState]])
    await agent.resume({"a": Approve({"n": 1}, by="me"), "b": Deny("no"), "c": ToolOutput("x")})
    assert_type(verify.verify(agent, claims=stated).dead_tools, list[str])
    verify.Scenario(name="s", policy=Policy(), tools=(verify.ExploredTool(core.ToolInfo("t")),))
    assert_type(rules.audit(stated, "trace.jsonl", partial=True), list[rules.Breach])
    assert_type(agent.unresolved, list[ToolCall])
    assert_type(agent.fill_ledger(), int)
    assert_type(draw.calls(), str)
    print(draw.agent(agent, "dot"), draw.page("trace", rules=stated), peer.Hub(agent))
    agent.configure(session="other.jsonl", system=agent.settings["system"])
    print(peer.wire.ToolResultRequest)
    assert_type(core.CALL_LIFE[0], core.CallTransition)
    assert_type(core.outline_of(session.log, stated), core.Outline)
    assert_type(core.stored_call(core.child_log(session.log, "a"), "b"), ToolCall)
    assert_type(core.decisions_in(core.inputs.Approve("a")), Sequence[Decision])
    assert_type(core.edited_calls(state, core.inputs.Stop()), list[PendingCall])
    outcome: Outcome = "unknown"
    print(core.pending_calls(state), core.rule_states(state), core.unresolved_calls(state))
    print(core.BEHAVIOURS[core.LATEST_REVISION], core.messages_to_summarize)
    assert_type(core.is_awaited(state, 1), bool)
    assert_type(core.step_by_table(state, core.inputs.Stop()), core.Step)
    raise ToolError(outcome)


async def values_and_a_ledger(entries: list[Entry]) -> None:
    order = rules.latest("look_up", same="order_id")
    stated = [
        rules.only_if("refund", lambda cents: cents < 50, otherwise=rules.ask("lead")),
        rules.at_most(lambda o=order: o.cents, "refund", of="cents", scope="shared"),
    ]
    ledger = Ledger("shop.ledger")
    agent = Agent("model", rules=stated, ledger=ledger, labels={"customer": "c7"})
    for waiting in ledger.waiting(role="lead"):
        assert_type(waiting, ListedCall)
        await agent.resume({waiting.id: Approve(by="me", role="lead", shown=waiting)})
    embedded = Embedded("model", tools=[count], rules=stated[:1])
    embedded.open("chat", entries).post(core.inputs.Prompt("Hello"))
    print(verify.verify(embedded).proved, draw.agent(embedded))


def web_front_ends(seen: list[events.Event]) -> None:
    web.ag_ui(lambda request, thread_id: Agent("model"), may_answer=lambda request, call: "lead")
    web.vercel(lambda request, thread_id: Agent("model"), sdk_version=6, keep_alive=5)
    assert_type(web.to_ag_ui(seen, thread_id="t") + web.to_vercel(seen), list[dict[str, Any]])
