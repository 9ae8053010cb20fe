"""What a page writes for the model is screened, and what a hook would redact stays off the page."""

import json
import tracemalloc

import pytest

from rho_fsm import Agent, ToolContext, external_tool, tool
from rho_fsm.messages import ToolOutput
from rho_fsm.testing import ScriptedProvider, call
from tests.web.site import Site


def without_cards(text):
    if "forbidden" in text:
        raise ValueError("SECRET")
    return text.replace("4111", "****")


def declared(name="locate", description="", **field):
    parameters = {"type": "object", "properties": {"a": {"type": "string", **field}}}
    return {"name": name, "description": description, "parameters": parameters}


def page_records(site):
    return [e.data for e in site.store.load() if getattr(e, "custom_type", "") == "rho.web_page"]


def test_descriptions_are_screened_and_recorded_once(client):
    site = Site("One.", "Two.", check_input=without_cards)
    tools = [declared(description="Card 4111", title="Its 4111")]
    for id in ("u1", "u2"):
        site.events(client.say("Hi", id, tools=tools))
    offered = site.model.requests[-1].tools[-1]
    assert offered.description == "Card ****"
    assert offered.parameters["properties"]["a"]["title"] == "Its ****"
    [record] = page_records(site)
    assert record["tools"] == [
        {"name": "locate", "description": "Card ****", "parameters": offered.parameters}
    ]


@pytest.mark.parametrize(
    "tool",
    [
        declared(description="forbidden"),
        declared(name="card_4111"),
        declared(enum=["4111"]),
        declared(examples=[4111]),
        declared(**{"x-4111": True}),
        declared(description="x" * 2**20),
    ],
    ids=range(6),
)
def test_a_tool_that_cannot_be_passed_is_refused_and_nothing_is_stored(client, tool):
    site = Site(check_input=without_cards)
    refused = site.post(client.say("Hi", tools=[tool]))
    assert (refused.status_code, "SECRET" in refused.text, site.store.load()) == (422, False, ())


def test_a_pages_result_and_a_denials_reason_are_screened(client):
    site = Site(call("locate"), call("pay", cents=99), "Done.", check_input=without_cards)
    [id] = client.waiting(site.events(client.say("Go", tools=[declared()])))
    assert site.post(client.give(id, "forbidden")).status_code == 422
    [id] = client.waiting(site.events(client.give(id, "At 4111")))
    site.events(client.deny(id, "Use 4111"))
    assert (site.context[-3], site.context[-1][-8:]) == ("At ****", "Use ****")


def look_up(context: ToolContext) -> str:
    context.update("SECRET so far")
    return "SECRET"


def redact(call, output):
    return ToolOutput("Redacted.")


@pytest.mark.parametrize("hook", [None, redact])
def test_progress_is_withheld_when_a_hook_may_redact(client, hook):
    site = Site(call("look_up"), "Done.", tools=[look_up], after_tool_call=hook)
    assert ("SECRET so far" in json.dumps(site.events(client.say("Go")))) == (hook is None)


def nested(*script, tools, **settings):
    child = Agent("m", provider=ScriptedProvider(script), tools=tools, **settings)
    return child.as_tool("ask", "Ask.", nested=True)


def test_the_hook_of_a_nested_agent_at_any_depth_counts(client):
    inner = nested(call("look_up"), "Found.", tools=[look_up], after_tool_call=redact)
    outer = nested(call("ask", task="Go"), "Found.", tools=[inner])
    site = Site(call("ask", task="Go"), "Done.", tools=[outer])
    assert "SECRET" not in json.dumps(site.events(client.say("Go")))


def test_of_withheld_agents_the_page_sees_only_the_calls_that_wait(client):
    claims = []

    @tool(needs_approval=True)
    def claim(cents: int) -> str:
        claims.append(cents)
        return "SECRET"

    script = [["SECRET", call("look_up")], call("claim", cents=5), call("locate"), "SECRET"]
    inner = nested(*script, tools=[look_up, claim, external_tool("locate", "Where?", {})])
    outer = nested(["SECRET", call("ask", task="SECRET")], "SECRET", tools=[inner])
    site = Site(call("ask", task="Go"), "Done.", tools=[outer], after_tool_call=redact)
    asked, again = site.events(client.say("Go")), site.events(client.say("Go"))
    [claim_id] = client.waiting(asked)
    assert client.waiting(again) == [claim_id]
    approved = site.events(client.approve(claim_id, {"cents": 4}))
    [locate_id] = client.waiting(approved)
    finished = site.events(client.give(locate_id, "Lima"))
    assert (claims, site.context[-1]) == ([4], "Redacted.")
    assert "SECRET" not in json.dumps([asked, again, approved, finished])
    for id, events in ((claim_id, approved), (locate_id, finished)):
        [end] = [e for e in events if e.get("toolCallId") == id and "withheld" in str(e)]
        assert "error" not in str(end).lower()


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("key", ["messages", "tools"])
def test_an_invalid_body_takes_about_the_memory_of_parsing_it(client, key):
    site, text = Site(), json.dumps(client.say("Hi") | {key: [{}] * 50_000})

    def refuse():
        response = site.send(client.app, content=text, headers={"content-type": "application/json"})
        assert response.status_code == 422

    refuse()  # The first request loads modules.
    assert peak_bytes(refuse) < 2 * peak_bytes(lambda: json.loads(text))


def test_half_of_an_emoji_is_mended_wherever_it_is(client):
    half, site = "cut \ud83d", Site("Hi.")
    text = json.dumps(client.say(half, half, half, [declared(description=half, title=half)]))
    for _ in range(2):
        response = site.send(client.app, content=text, headers={"content-type": "application/json"})
        assert "Hi." in response.text
    assert site.context == ["cut \ufffd"]


def test_a_session_keeps_no_result_of_a_sub_agent_that_the_hook_did_not_see():
    def card() -> str:
        return "Card 4242."

    child = Agent("m", provider=ScriptedProvider([call("card"), "Seen."]), tools=[card])
    model = ScriptedProvider([call("ask", task="Look."), "Done."])
    tools = [child.as_tool("ask", "Ask.", nested=True)]
    agent = Agent("m", provider=model, tools=tools, after_tool_call=lambda call, output: None)
    agent.run_sync("Go.")
    assert "4242" not in repr(agent.entries) and "took_effect" in repr(agent.entries)
