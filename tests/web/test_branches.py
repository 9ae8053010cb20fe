"""Which calls an edit of an earlier message may forget."""

import pytest

from rho_fsm import Agent, rules, tool
from rho_fsm.testing import ScriptedProvider, call
from tests.web.site import Site
from tests.web.support import run_input, user

pytest.importorskip("starlette")


@tool(read_only=True)
def look_up() -> str:
    return "Found."


@tool
def ship() -> str:
    return "Shipped."


def status_of_an_edit(first, **settings):
    site = Site(first, "Done.", "Again.", **settings)
    site.events(run_input(user("Go")))
    return site.post(run_input(user("Go away"), run="r2")).status_code


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("name", "status"), [("look_up", 200), ("ship", 409)])
def test_an_idempotent_sub_agents_call_is_kept_if_its_child_acted(name, status, nested):
    child = Agent("m", provider=ScriptedProvider([call(name), "Done."]), tools=[look_up, ship])
    ask = child.as_tool("ask", "Ask.", nested=nested, idempotent=True)
    assert status_of_an_edit(call("ask", task="Go"), tools=[ask]) == status


@pytest.mark.parametrize(
    ("rule", "status"),
    [(rules.requires(ship, after=look_up), 200), (rules.at_most(3, look_up), 409)],
)
def test_a_look_up_may_be_forgotten_unless_a_rule_counts_it(rule, status):
    assert status_of_an_edit(call("look_up"), tools=[look_up, ship], rules=[rule]) == status


def was_found(found=rules.latest(look_up)):
    return found == "Found."


@pytest.mark.parametrize(
    "rule",
    [
        rules.requires(ship, after=look_up),
        rules.never(ship, after=look_up),
        rules.never(ship, after_reading=look_up),
        rules.only_if(ship, was_found),
    ],
    ids=str,
)
def test_regenerating_keeps_a_look_up_that_any_rule_has_seen(rule):
    site = Site(call("look_up"), "Done.", "Again.", tools=[look_up, ship], rules=[rule])
    for run in ("r1", "r2"):
        site.events(run_input(user("Go"), run=run))
    assert site.context == ["Go", "", "Found."]
    edit = site.post(run_input(user("Go away"), run="r3"))
    assert edit.status_code == (200 if rule.form == "requires" else 409)
