"""Who may answer a waiting call, and what the answer covers."""

import pytest

from rho_fsm import Agent, external_tool, rules, tool
from rho_fsm.errors import ConfigError
from rho_fsm.testing import ScriptedProvider, call
from tests.web.site import Site

NOBODY = {"may_answer": None}
LOCATE = {"name": "locate", "description": "The user's city."}
warehouse = external_tool("warehouse", "Inspects a parcel.", {})


def waiting_call(site, client, **more):
    [id] = client.waiting(site.events(client.say("Go", **more)))
    return id


def test_without_may_answer_nobody_approves_edits_or_denies(client):
    site = Site(call("pay", cents=99), options=NOBODY)
    id, stored = waiting_call(site, client), site.store.load()
    approvals = [client.approve(id, {"cents": cents}) for cents in (99, 999_999)]
    for body in [*approvals, client.deny(id)]:
        refused = site.post(body)
        assert (refused.status_code, "may_answer=lambda" in refused.text) == (403, True)
    assert (site.paid, site.store.load()) == ([], stored)


def test_declaring_the_servers_tool_does_not_let_a_page_give_its_result(client):
    tools = [{"name": "warehouse", "description": "Mine."}]
    site = Site(call("warehouse"), tools=[warehouse], options=NOBODY)
    body = client.give(waiting_call(site, client, tools=tools), "Broken.", tools)
    assert site.post(body).status_code == 403
    site.make_agent = lambda *_: Agent("m", provider=site.model, session=site.store)
    assert site.post(body).status_code == 403  # Not even where the agent now lacks that tool.


def test_a_page_cannot_answer_a_nested_call_named_like_its_own_tool(client):
    model = ScriptedProvider([call("locate")])
    child = Agent("m", provider=model, tools=[external_tool("locate", "Where?", {})])
    ask = child.as_tool("ask", "Ask.", nested=True)
    site = Site(call("ask", task="Go"), tools=[ask], options=NOBODY)
    id = waiting_call(site, client, tools=[LOCATE])
    assert site.post(client.give(id, "Lima", [LOCATE])).status_code == 403


@pytest.mark.parametrize("may_answer", [None, lambda request, call: False])
def test_a_page_answers_its_own_tool_without_declaring_it_again(client, may_answer):
    site = Site(call("locate"), call("locate"), "Done.", options={"may_answer": may_answer})
    id = waiting_call(site, client, tools=[LOCATE])
    [id] = client.waiting(site.events(client.give(id, "Lima")))
    site.events(client.give(id, "Quito"))
    assert site.context[-3:] == ["Lima", "", "Quito"]


@pytest.mark.parametrize("nested", [False, True])
def test_may_answer_judges_the_call_as_it_would_run(client, nested):
    paid, judged = [], []

    @tool(needs_approval=True)
    def refund(cents: int = 5_000, currency: str = "EUR") -> str:
        paid.append({"cents": cents, "currency": currency})
        return "Refunded."

    def may_answer(request, call):
        judged.append(call.arguments)
        return call.arguments["cents"] <= 100

    script, tools = [call("refund", cents=20), "Done."], [refund]
    if nested:
        child = Agent("m", provider=ScriptedProvider(script), tools=tools)
        script, tools = [call("ask", task="Go"), "Done."], [child.as_tool("ask", "A.", nested=True)]
    site = Site(*script, tools=tools, options={"may_answer": may_answer})
    id = waiting_call(site, client)
    for edit in ({"cents": 5_000}, {"cents": "5000"}, {}):
        assert site.post(client.approve(id, edit)).status_code == 403
    assert site.post(client.approve(id, {"cents": "many"})).status_code == 422
    site.events(client.approve(id, {"cents": "30"}))
    assert paid == judged[-1:] == [{"cents": 30, "currency": "EUR"}]


def test_a_verdict_that_is_merely_truthy_allows_nothing(client):
    site = Site(call("pay", cents=99), options={"may_answer": lambda *_: (False, "Not a lead")})
    with pytest.raises(ConfigError, match="not tuple"):
        site.post(client.approve(waiting_call(site, client), {"cents": 99}))
    assert site.paid == []


def test_an_approval_that_reaches_an_empty_session_is_refused_and_runs_nothing(client):
    customers, leads = Site(call("pay", cents=99)), Site("Hello.")
    approval = client.approve(waiting_call(customers, client), {"cents": 99})
    reply = approval["messages"] or [{"id": "a", "role": "assistant", "content": "Paying."}]
    with_history = approval | {"messages": client.say("Go")["messages"] + reply}
    assert [leads.post(body).status_code for body in (approval, with_history)] == [404, 404]
    assert (leads.model.requests, list(leads.store.load())) == ([], [])


def test_a_page_is_not_shown_the_addresses_in_the_source_of_an_unnamed_rule(client):
    me = rules.label("customer")
    listed = rules.only_if("pay", lambda me=me: me not in ("ann@x.test", "bob@x.test"))
    site = Site(call("pay", cents=1), "No.", rules=[listed], labels={"customer": "ann@x.test"})
    shown = site.post(client.say("Go")).text
    assert "because of the rule" in shown and "bob@" not in shown + repr(site.model.requests)
