"""What a page is told of a call that failed, and results that come late."""

import json
from typing import Annotated

import pytest

from rho_fsm import Agent, ToolError, external_tool, rules, tool
from rho_fsm.errors import UnknownOutcomeError
from rho_fsm.events import ToolExecutionEnd
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.web._errors import outcome_of
from tests.web.site import Site, ui_reply
from tests.web.support import chat_input, of_type, run_input

SECRET = "postgres://app:pw@db"
LOCATE = {"name": "locate", "description": "The user's city."}
warehouse = external_tool("warehouse", "Inspects a parcel.", {})


def raising(kind=ConnectionError, text=SECRET):
    def fail(*_):
        raise kind(text)

    return fail


def charge_that(does):
    @tool
    def charge(cents: int) -> str:
        return does()

    return charge


def validated(kind):
    pydantic = pytest.importorskip("pydantic")

    class Card(pydantic.BaseModel):
        number: Annotated[int, pydantic.AfterValidator(lambda value: raising(kind)())]

    @tool
    def charge(cents: Card) -> str:
        return "Charged."

    return charge


WORKS = charge_that(lambda: "Charged.")
FAULTS = {
    "tool": lambda: {"tools": [charge_that(raising())]},
    "another program": lambda: {"tools": [charge_that(raising(UnknownOutcomeError))]},
    "validator": lambda: {"tools": [validated(ConnectionError)]},
    "validator's verdict": lambda: {"tools": [validated(ValueError)]},
    "before": lambda: {"tools": [WORKS], "before_tool_call": lambda call: raising()()},
    "after": lambda: {"tools": [WORKS], "after_tool_call": lambda call, output: raising()()},
    "rule": lambda: {"tools": [WORKS], "rules": [rules.only_if(WORKS, lambda cents: raising()())]},
}


@pytest.mark.parametrize("place", ["own", "nested", "child"])
@pytest.mark.parametrize("fault", FAULTS)
def test_no_exceptions_text_reaches_the_page_live_or_after_a_reload(client, fault, place):
    first = call("charge", cents={"number": 1} if "validator" in fault else 1)
    settings = FAULTS[fault]()
    if place != "own":
        child = Agent("m", provider=ScriptedProvider([first, "No."]), **settings)
        ask = child.as_tool("ask", "Ask.", nested=place == "nested")
        first, settings = call("ask", task="Go"), {"tools": [ask]}
    site = Site(first, "Sorry.", **settings)
    for _ in range(2):
        shown = json.dumps(site.events(client.say("Go")))
        assert (
            "Sorry." in shown
            and "postgres" not in shown
            and 'Error"' not in shown.replace("isError", "")
        )


@pytest.mark.parametrize("text", ["Declined: the card has expired", "Closed"])
def test_a_tool_errors_text_is_shown_live_and_after_a_reload(client, text):
    site = Site(call("charge", cents=1), "Sorry.", tools=[charge_that(raising(ToolError, text))])
    for _ in range(2):
        assert text in json.dumps(site.events(client.say("Go")))


def test_a_tool_error_in_the_words_of_a_denial_is_no_denial():
    end = ToolExecutionEnd(
        "1", "t", "The user denied this call.", True, None, None, "no_effect", "failed"
    )
    assert outcome_of(end).cause == "failed"


@pytest.mark.parametrize("lead", ["", "This call was blocked, because its check failed: "])
def test_an_exception_that_an_older_release_stored_is_not_shown(lead):
    end = ToolExecutionEnd("1", "charge", f"{lead}ConnectionError: {SECRET}", True)
    assert SECRET not in outcome_of(end).text


def test_what_only_rules_read_stays_off_the_page(client):
    @tool(read_only=True)
    def look_up() -> str:
        return "x" * 100_000 + SECRET + "x" * 100_000

    known = rules.latest(look_up)
    rule = rules.only_if(WORKS, lambda found=known, key=rules.DEPS: False, name="no")
    script = call("look_up"), call("charge", cents=1), "Sorry."
    site = Site(*script, tools=[look_up, WORKS], rules=[rule], deps=SECRET)
    for _ in range(2):
        shown = json.dumps(site.events(client.say("Go")))
        assert "because of the rule" in shown and "postgres" not in shown


def closed_call(client, name, **options):
    site = Site(call(name), "Not yet.", "Now I know.", tools=[warehouse], options=options)
    [id] = client.waiting(site.events(client.say("Go", tools=[LOCATE])))
    site.events(client.say("Any news?", "u2"))
    return site, id


@pytest.mark.parametrize(("name", "options"), [("warehouse", {}), ("locate", {"may_answer": None})])
def test_a_late_result_resolves_its_call_and_reaches_the_model_once(client, name, options):
    site, id = closed_call(client, name, **options)
    for _ in range(2):
        site.events(client.give(id, "It is broken."))
    assert "It is broken." in site.context[-1]
    assert (site.make_agent(None, "t").unresolved, len(site.model.requests)) == ([], 3)


def test_a_late_result_needs_may_answer_and_its_refusal_does_not_stop_the_chat(client):
    site, id = closed_call(client, "warehouse", may_answer=None)
    body = client.give(id, "Forged.")
    assert site.post(body).status_code == 403
    body["messages"] += client.say("Hello?", "u3")["messages"]
    site.events(body)
    assert (site.context[-1], "Forged." in str(site.context)) == ("Hello?", False)


def test_a_late_result_that_comes_with_a_message_is_read_first(client):
    site, id = closed_call(client, "warehouse")
    body = client.give(id, "It is broken.")
    body["messages"] += client.say("And now?", "u3")["messages"]
    site.events(body)
    assert ("It is broken." in site.context[-2], site.context[-1]) == (True, "And now?")


def test_the_servers_own_word_on_a_call_is_not_taken_back_as_its_result(client):
    site, id = closed_call(client, "warehouse")
    snapshot = of_type(site.events(run_input()), "MESSAGES_SNAPSHOT")[-1]["messages"]
    site.events(run_input(*snapshot))
    part = {"toolCallId": id, "state": "output-error", "errorText": "?", "providerExecuted": True}
    site.events(chat_input(ui_reply(part)))
    assert [each.id for each in site.make_agent(None, "t").unresolved] == [id]
