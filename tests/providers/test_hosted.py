"""Tools that the vendor runs: on the wire, in the session, in the caps and before the rules."""

import pytest
from hypothesis import given, settings

from rho_fsm import Agent, Policy, Price, RunError, rules, tool
from rho_fsm.errors import ConfigError
from rho_fsm.messages import AssistantMessage, Text
from rho_fsm.providers import Bedrock, Vertex
from rho_fsm.recordings.audit import audit
from rho_fsm.testing import Reach, ordeals
from rho_fsm.tools import code_execution, web_search
from rho_fsm.verify import verify
from rho_fsm.web import to_ag_ui, to_vercel
from tests.providers.rig import ask, play, playing
from tests.providers.test_recordings import FOLDER
from tests.providers.vendor_rig import (
    MODELS,
    PAGE,
    SEARCH,
    Vendor,
    message,
    response,
    run,
    searching,
)
from tests.support.server import Call, Say
from tests.web.support import of_type, violations

every_vendor = pytest.mark.parametrize("api", SEARCH)
NOT_AFTER_READING = rules.never("send", after_reading="web_search")


def send(to: str = "") -> str:
    return "Sent."


def causes(result):
    return [
        e.message.cause
        for e in result.entries
        if e.type == "message" and e.message.role == "toolResult"
    ]


def first_reply(api, body):
    if api == "responses":
        return body["input"][1:3]
    return body["messages"][1]["content"] if api == "anthropic" else body["contents"][1]["parts"]


@every_vendor
def test_a_search_is_stored_and_goes_back_unchanged_from_another_process(api, tmp_path):
    vendor = Vendor(api, searching(api))
    options = {"tools": [send, web_search()], "session": tmp_path / "s"}
    reply = run(vendor.agent(**options)).entries[-1].message
    assert [(each.name, each.completed) for each in reply.hosted_calls] == [("web_search", True)]
    assert [(each.url, each.title) for each in reply.citations] == [(*PAGE.values(),)]
    run(vendor.agent(**options))
    assert first_reply(api, vendor.bodies[1]) == SEARCH[api]
    assert len(vendor.bodies[0]["tools"]) == 2


@every_vendor
@pytest.mark.parametrize("same_reply", [True, False])
def test_nothing_is_sent_after_a_search(api, same_reply, tmp_path):
    first = searching(api, then="send" if same_reply else None)
    vendor = Vendor(api, first, *[] if same_reply else [Say(calls=[Call("send")])])
    path = tmp_path / "s.jsonl"
    agent = vendor.agent(tools=[send, web_search()], rules=[NOT_AFTER_READING], session=path)
    assert causes(run(agent)) + causes(run(agent)) == ["refused"]
    assert not audit([NOT_AFTER_READING], path)


def test_the_audit_finds_a_call_after_a_search(tmp_path):
    vendor = Vendor("anthropic", searching("anthropic", then="send"))
    run(vendor.agent(tools=[send, web_search()], session=tmp_path / "s.jsonl"))
    assert len(audit([NOT_AFTER_READING], tmp_path / "s.jsonl")) == 1


@pytest.mark.parametrize(("works", "cause"), [(True, "returned"), (False, "refused")])
def test_only_a_search_that_worked_unlocks_a_tool(works, cause):
    _, use, found, _ = SEARCH["anthropic"]
    failed = found | {"content": {"type": "web_search_tool_result_error", "error_code": "x"}}
    call = {"type": "tool_use", "id": "c", "name": "send", "input": {}}
    vendor = Vendor("anthropic", message("tool_use", use, found if works else failed, call))
    needs_search = rules.requires(send, after="web_search")
    assert causes(run(vendor.agent(tools=[send, web_search()], rules=[needs_search]))) == [cause]


@every_vendor
def test_fees_count_toward_the_cap(api):
    vendor = Vendor(api, searching(api, then="send"))
    prices, policy = {vendor.model: Price(0, 0)}, Policy(max_cost=0.005)
    result = run(vendor.agent(tools=[send, web_search()], prices=prices, policy=policy))
    assert (result.reason, result.usage.cost) == ("cost_cap", 0.014 if api == "gemini" else 0.01)


@every_vendor
def test_the_fees_of_a_reply_that_fails_count_too(api):
    *searched, end = searching(api)
    if api == "gemini":  # It reports its searches only at the end.
        searched.append(end)
    vendor = Vendor(api, [*searched, {"error": {"message": "Overloaded."}}], searching(api))
    prices, policy = {vendor.model: Price(0, 0)}, Policy(retry_base=0)
    result = run(vendor.agent(tools=[web_search()], prices=prices, policy=policy))
    assert (len(vendor.requests), result.usage.cost) == (2, 0.028 if api == "gemini" else 0.02)


def test_a_paused_turn_goes_on_in_its_sandbox_and_is_not_compacted():
    use = {"type": "server_tool_use", "id": "s", "name": "bash_code_execution", "input": {"a": 1}}
    ran = {
        "type": "bash_code_execution_tool_result",
        "tool_use_id": "s",
        "content": {"stdout": "2"},
    }
    start, end = {"type": "text", "text": "Running."}, {"type": "text", "text": "Two."}
    paused = message("pause_turn", start, use, tokens=404_500, container={"id": "box"})
    vendor = Vendor("anthropic", paused, message("end_turn", ran, end))
    agent = vendor.agent(tools=[code_execution()], policy=Policy(context_window=200_000))
    result = run(agent)
    run(agent)
    _, second, third = vendor.bodies
    assert second["messages"][-1] == {"role": "assistant", "content": [start, use]}
    assert (second["container"], "container" in third) == ("box", False)
    assert third["messages"][1]["content"] == [start, use, ran, end]
    assert (result.text, result.entries[-1].message.hosted_calls[0].result) == ("Two.", "2")


def test_a_turn_that_pauses_for_ever_ends_and_is_charged():
    vendor = Vendor("anthropic", *[message("pause_turn", {"type": "text", "text": "a"})] * 5)
    result = run(vendor.agent(policy=Policy(max_iterations=3)))
    assert (result.reason, result.usage.input) == ("max_iterations", 30)


def test_searches_side_by_side_keep_their_order_and_texts_do_not_run_together():
    _, use, found, _ = SEARCH["anthropic"]
    blocks = [use, use | {"id": "s2"}, found, found | {"tool_use_id": "s2"}]
    blocks = [{"type": "text", "text": "Wait."}, *blocks, {"type": "text", "text": "Sunny."}]
    vendor = Vendor("anthropic", message("end_turn", *blocks))
    agent = vendor.agent(tools=[web_search(allowed_domains=["news.test"])])
    assert run(agent).text == "Wait.\n\nSunny."
    run(agent)
    assert first_reply("anthropic", vendor.bodies[1]) == blocks
    assert vendor.bodies[0]["tools"][0]["allowed_domains"] == ["news.test"]


def test_a_hosted_item_whose_reasoning_is_gone_goes_back_in_words():
    vendor = Vendor("responses", searching("responses"))
    agent = vendor.agent(tools=[web_search()])
    run(agent)
    agent.set_system("New.")
    run(agent)
    assert {item.get("type") for item in vendor.bodies[1]["input"]} == {None, "message"}
    assert "I called web_search" in str(vendor.bodies[1]["input"])


def test_the_code_and_the_logs_of_openais_sandbox_are_read():
    item = {"type": "code_interpreter_call", "id": "ci", "status": "completed", "code": "1+1"}
    reply = play("responses", *response(item | {"outputs": [{"logs": "2"}]})).reply
    (call,) = reply.content
    assert (call.name, call.arguments, call.result) == ("code_execution", {"code": "1+1"}, "2")


@pytest.mark.parametrize("kind", ["mcp_approval_request", "shell_call", "custom_tool_call"])
def test_an_item_that_waits_for_an_answer_is_never_an_empty_success(kind):
    with pytest.raises(RunError, match=kind):
        run(Vendor("responses", response({"type": kind, "id": "x"})).agent())


@pytest.mark.skipif(not FOLDER.exists(), reason="the recordings are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "calls", "cites"),
    [
        ("anthropic/thinking-web-search", ["web_search"] * 2, True),
        ("anthropic/code-execution", ["code_execution"], False),
        ("responses/openai-web-search", ["web_search"], False),
        ("gemini/web-search", ["web_search"], True),
        ("gemini/code-execution-two-finishes", ["code_execution"] * 2, False),
    ],
)
def test_real_streams_show_their_calls_and_citations(name, calls, cites):
    stream = (FOLDER / "hosted" / f"{name}.sse").read_bytes()
    reply = AssistantMessage(ask(playing(name.partition("/")[0], [stream])).reply.content)
    assert [each.name for each in reply.hosted_calls if each.completed] == calls
    assert bool(reply.citations) == cites


def test_pages_and_the_terminal_are_shown_the_call_and_its_sources(capsys):
    from rho_fsm.cli._output import TextPrinter

    agent, events = Vendor("anthropic", searching("anthropic")).agent(tools=[web_search()]), []
    agent.subscribe(lambda _, event: events.append(event))
    run(agent)
    chunks, stream = to_vercel(events), to_ag_ui(events)
    assert of_type(chunks, "source-url")[0]["url"] == PAGE["url"]
    assert of_type(chunks, "tool-input-available")[0]["input"] == {"query": "sky"}
    assert PAGE["url"] in of_type(stream, "TOOL_CALL_RESULT")[0]["content"]
    assert of_type(stream, "CUSTOM")[0]["value"]["sources"] == [PAGE] and not violations(stream)
    printer = TextPrinter()
    for event in events:
        printer.see(event)
    assert f"(at the vendor)\nsource: {PAGE['url']}" in capsys.readouterr().err


# What cannot be upheld


def agent_with(*held_to, tools=None, **options):
    return Vendor("anthropic").agent(tools=tools or [send, web_search()], rules=held_to, **options)


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        (rules.at_most(3, "web_search"), "could object"),
        (rules.at_most(3, "*"), 'in place of "\\*"'),
        (rules.never("*", after="send", otherwise="ask"), "could object"),
        (rules.requires("web_search", after="send"), "could object"),
        (rules.only_if("web_search", lambda: True), "could object"),
        (rules.requires("send", after="*", same="to"), "compares arguments"),
        (rules.only_if("send", lambda page=rules.latest("web_search"): True), "reads a fact"),
        (rules.never("send", after_reading="web_search", scope="shared"), "without the ledger"),
    ],
)
def test_a_rule_that_could_not_be_enforced_is_refused(rule, why, tmp_path):
    ledger = tmp_path / "ledger" if rule.scope == "shared" else None
    with pytest.raises(ConfigError, match=why):
        agent_with(rule, ledger=ledger)
    own_search = tool(send, name="web_search")
    agent = agent_with(rule, ledger=ledger, tools=[send, own_search])
    with pytest.raises(ConfigError, match=why):
        agent.set_tools([send, web_search()])


def test_no_rule_may_follow_the_hosted_tool_of_a_descendant_even_one_given_later():
    def under(child):
        middle = agent_with(tools=[child.as_tool(name="inner", description="Looks.")])
        tools = [send, middle.as_tool(name="outer", description="Looks.")]
        return agent_with(rules.never(send, after_reading="*"), tools=tools)

    with pytest.raises(ConfigError, match="for a sub-agent"):
        under(agent_with())
    parent = under(child := agent_with(tools=[send]))
    child.set_tools([web_search()])
    with pytest.raises(RunError, match="for a sub-agent"):
        parent.run_sync("Go.")


@pytest.mark.parametrize("option", [{"needs_approval": True}, {"name": "find"}, {"timeout": 1}])
def test_an_option_that_the_vendor_would_ignore_is_refused(option):
    with pytest.raises(ConfigError, match="leave"):
        agent_with(tools=[tool(web_search(), **option)])


@pytest.mark.parametrize("domains", ["news.test", [], [7]])
def test_a_slip_in_the_domains_does_not_open_the_whole_web(domains):
    with pytest.raises(ConfigError, match="list of sites"):
        web_search(allowed_domains=domains)


class Own:
    async def stream(self, request):
        yield Text("")


def test_a_hosted_tool_that_the_provider_lacks_is_refused():
    vertex = Vertex(project="p", location="global", api_key="k")
    gemini, claude = Vendor("gemini"), MODELS["anthropic"][1]
    for provider, model, tools in [
        (Vendor("chat").provider, "gpt-5.5", [web_search()]),
        (Own(), "m", [code_execution()]),
        (Bedrock(region="us-east-1", api_key="k"), f"anthropic.{claude}", [web_search()]),
        (vertex, claude, [code_execution()]),
        (vertex, gemini.model, [web_search(), send]),
        (gemini.provider, "gemini-2.5-pro", [code_execution(), send]),
        (gemini.provider, gemini.model, [web_search(allowed_domains=["news.test"])]),
    ]:
        gemini.provider = provider
        with pytest.raises(ConfigError, match="cannot have"):
            gemini.agent(model, tools=tools)
    agent = Vendor("gemini").agent(tools=[send, web_search()])
    with pytest.raises(ConfigError, match="cannot have"):
        agent.set_model("gemini-2.5-pro")
    with pytest.raises(ConfigError, match="cannot have"):
        Vendor("gemini").agent(tools=agent.tools, policy=Policy(fallback_model="gemini-2.5-pro"))


@pytest.mark.slow
def test_verify_proves_what_is_enforced_and_nothing_about_the_search_itself():
    true = rules.never("send", after="web_search", name="true")
    false = [rules.at_most(1, "web_search"), rules.never("web_search", after="send")]
    report = verify(agent_with(NOT_AFTER_READING), claims=[true, *false])
    assert (report.proved, len(report.violations)) == (["true"], 2)
    assert any("Hosted calls" in each for each in report.outside)


@pytest.mark.slow
def test_in_an_ordeal_the_vendor_searches_and_the_rule_is_reached():
    def make_agent(provider, session):
        tools = [send, web_search()]
        return Agent(
            "m", provider=provider, session=session, tools=tools, rules=[NOT_AFTER_READING]
        )

    reach = Reach()

    @settings(max_examples=40, deadline=None, derandomize=True)
    @given(ordeals(crashes=True, reach=reach))
    def survives(ordeal):
        ordeal.run(make_agent)

    survives()
    assert reach.tools["web_search"] and not reach.missed
