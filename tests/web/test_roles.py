"""Requests that name rules and roles, that expire, and that are made again."""

import json
import time
from datetime import timedelta

import pytest

from rho_fsm import Agent, Approve, ToolContext, rules, tool
from rho_fsm.ledger import Ledger
from rho_fsm.testing import ScriptedProvider, call
from tests.web.site import AgUiPage, Site, approved_part, last_snapshot, resume, ui_reply
from tests.web.support import chat_input, of_type, run_input, user


def over(cents, role=None, **asking):
    most = cents
    return rules.only_if(
        "refund",
        lambda cents: cents <= most,
        otherwise=rules.ask(role, **asking),
        name=f"over {most}",
    )


class Desk(Site):
    """`who` is what `may_answer` returns."""

    def __init__(self, *ruled, cents=900, nested=False, needs_approval=False, **options):
        self.who, self.refunds, self.rules = False, [], list(ruled)

        @tool(needs_approval=needs_approval)
        def refund(cents: int, context: ToolContext, why: str = "") -> str:
            self.refunds.append((cents, [(each.by, each.role) for each in context.approvals]))
            return "Refunded."

        first, tools = call("refund", cents=cents), [refund]
        if nested:
            child = Agent("m", provider=ScriptedProvider([first, "Done."]), tools=tools)
            first, tools = call("ask", task="Go"), [child.as_tool("ask", "Ask.", nested=True)]
        options = {"may_answer": lambda *_: self.who} | options
        super().__init__(first, "Done.", "More.", tools=tools, rules=self.rules, options=options)


def asked(events):
    """The one request that a response leaves open, in a form that both protocols share."""
    if "outcome" in events[-1]:
        [each] = events[-1]["outcome"]["interrupts"]
        ids = {"id": each["id"], "call": each["toolCallId"]}
        return {**ids, "message": each["message"], **each["metadata"]}
    request, terms = of_type(events, "tool-approval-request")[-1], of_type(events, "data-approval")
    ids = {"id": request["approvalId"], "call": request["toolCallId"]}
    arguments = of_type(events, "tool-input-available")[-1]["input"]
    return {**ids, "arguments": arguments, **(terms[-1]["data"] if terms else {})}


def yes(client, request, **edit):
    arguments = request["arguments"] | edit
    if isinstance(client, AgUiPage):
        return client.approve(request["id"], arguments)
    part = approved_part(request["id"], **arguments) | {"toolCallId": request["call"]}
    return chat_input(ui_reply(part))


def test_the_person_is_told_the_rules_the_roles_and_the_times_also_after_a_reload(client):
    desk = Desk(over(100, "lead", expires=timedelta(hours=1)), over(500, "finance"))
    request = asked(desk.events(client.say("Go")))
    [pending] = desk.make_agent(None, "t").pending
    assert request["id"] == pending.id
    assert (request["rules"], request["roles"]) == (["over 100", "over 500"], ["lead", "finance"])
    assert (request["since"], request["expires"]) == (
        pending.since.isoformat(),
        pending.expires.isoformat(),
    )
    assert '"over 500"' in request["message"] and "lead and finance" in request["message"]
    assert asked(desk.events(client.say("Go"))) == request


@pytest.mark.parametrize("nested", [False, True])
def test_two_roles_sign_and_a_repeated_answer_is_not_the_second_signature(client, nested):
    desk = Desk(over(100, "lead"), over(500, "finance"), nested=nested)
    first = asked(desk.events(client.say("Go")))
    for desk.who in (False, True, "ann", ("ann", "clerk")):
        assert desk.post(yes(client, first)).status_code == 403
    desk.who = ("ann", "lead")
    second = asked(desk.events(yes(client, first)))
    assert (second["roles"], second["call"]) == (["finance"], first["call"])
    assert desk.post(yes(client, second)).status_code == 403
    desk.who = ("bo", "finance")
    assert (asked(desk.events(yes(client, first))), desk.refunds) == (second, [])
    desk.events(yes(client, second))
    assert desk.refunds == [(900, [("ann", "lead"), ("bo", "finance")])]


def test_an_edit_that_breaks_another_rule_is_asked_about_and_its_repeat_approves_nothing(client):
    desk = Desk(over(100), over(500), cents=200)
    desk.who = "ann"
    edit = yes(client, asked(desk.events(client.say("Go"))), cents=900)
    again = asked(desk.events(edit))
    assert (again["arguments"]["cents"], "over 500" in again["rules"]) == (900, True)
    assert (asked(desk.events(edit)), desk.refunds) == (again, [])
    desk.events(yes(client, again))
    assert [cents for cents, _ in desk.refunds] == [900]


def test_an_answer_from_before_a_new_rule_does_not_overrule_it(client):
    desk = Desk(over(100))
    desk.who, stale = "ann", yes(client, asked(desk.events(client.say("Go"))))
    desk.rules.append(over(500))
    desk.make_agent(None, "t").resume_sync()
    assert (asked(desk.events(stale))["rules"], desk.refunds) == (["over 100", "over 500"], [])


@pytest.mark.parametrize("options", [{}, {"may_answer": None}])
def test_the_page_confirms_as_the_user_but_cannot_edit(client, options):
    desk = Desk(over(100, "user"), **options)
    request = asked(desk.events(client.say("Go")))
    assert desk.post(yes(client, request, cents=999_999)).status_code == 403
    desk.events(yes(client, request))
    assert desk.refunds == [(900, [(None, "user")])]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("more", "needs_approval"), [([over(500)], False), ([], True)])
def test_the_users_confirmation_stands_in_for_no_other_approval(
    client, more, needs_approval, nested
):
    desk = Desk(over(100, "user"), *more, needs_approval=needs_approval, nested=nested)
    first = asked(desk.events(client.say("Go")))
    second = asked(desk.events(yes(client, first)))
    assert asked(desk.events(yes(client, first))) == second
    assert (desk.post(yes(client, second)).status_code, desk.refunds) == (403, [])
    desk.who = "ann"
    desk.events(yes(client, second))
    assert desk.refunds == [(900, [(None, "user"), ("ann", None)])]


def test_the_user_and_a_lead_both_sign(client):
    desk = Desk(over(100, "user"), over(500, "lead"))
    second = asked(desk.events(yes(client, asked(desk.events(client.say("Go"))))))
    assert desk.post(yes(client, second)).status_code == 403
    desk.who = ("ann", "lead")
    desk.events(yes(client, second))
    assert desk.refunds == [(900, [(None, "user"), ("ann", "lead")])]


def test_a_new_message_waits_behind_a_call_that_is_for_a_lead(client):
    desk = Desk(over(100, "lead"))
    request = asked(desk.events(client.say("Go")))
    assert asked(desk.events(client.say("Any news?", "u2"))) == request
    desk.make_agent(None, "t").resume_sync({request["id"]: Approve(by="ann", role="lead")})
    assert desk.context[-2:] == ["Refunded.", "Any news?"]


def test_a_refused_approval_that_is_posted_again_does_not_keep_the_next_message_out(client):
    desk = Desk(over(100, "lead"))
    request = asked(desk.events(client.say("Go")))
    body = yes(client, request)
    assert desk.post(body).status_code == 403
    body["messages"] += client.say("Any news?", "u2")["messages"]
    assert (asked(desk.events(body)), desk.refunds) == (request, [])


def test_cancelling_a_leads_interrupt_denies_nothing_and_the_queued_message_outlasts_a_reload():
    pytest.importorskip("starlette")
    desk = Desk(over(100, "lead"))
    request = asked(desk.events(run_input(user("Go"))))
    cancel = resume(request["id"], None, "cancelled")
    desk.events(run_input(user("Any news?", "u2"), resume=cancel))
    reloaded = desk.events(run_input(resume=cancel))
    assert (asked(reloaded), last_snapshot(reloaded)[-1]) == (request, "Any news?")
    assert desk.post(run_input(user("Never mind"), run="r2")).status_code == 409


def test_an_approval_after_the_deadline_pays_nothing_and_the_page_is_told(client):
    desk = Desk(over(100, "lead", expires=timedelta(milliseconds=200)))
    desk.who = ("ann", "lead")
    request = asked(desk.events(client.say("Go")))
    time.sleep(0.2)
    assert "approval expired" in json.dumps(desk.events(yes(client, request)))
    assert desk.refunds == []


def test_the_inbox_names_the_file_of_a_chat_that_a_page_began(client, tmp_path):
    site = Site(call("pay", cents=99), ledger=(ledger := Ledger(":memory:")))
    site.store = tmp_path / "chat.jsonl"
    site.events(client.say("Pay"))
    assert [each.session_file for each in ledger.waiting()] == [str(site.store)]
