"""`@ag-ui/client` and `ai` 6 and 7, in Node, against a real server and against generated runs."""

import json
import random
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import pytest

from rho_fsm import Agent, Policy, ToolContext, rules, tool
from rho_fsm.events import AgentStart, MessageEnd
from rho_fsm.messages import Thinking
from rho_fsm.model import ProviderError
from rho_fsm.testing import ScriptedProvider, call, sample_streams
from rho_fsm.web import ag_ui, to_ag_ui, to_vercel, vercel
from tests.web.support import in_node, serving, violations
from tests.web.test_reading_ag_ui import FOREIGN

pytestmark = pytest.mark.slow

FAILED = "The agent could not finish its reply."
PROMPTS = ["Weather?", "(regenerate)", "Refund 7", "Where am I?", "Fail", "Ask shipping"]
TALK = {
    "prompts": PROMPTS,
    "edit": {"order": 7, "cents": 40},
    "tools": [{"name": "locate", "description": "The user's city.", "parameters": {}}],
}


@dataclass
class Closing:
    solved: bool


class Desk:
    """One conversation that has everything in it."""

    def __init__(self, path, streams_arguments):
        self.path, self.done, self.after_tool_call = path, [], None
        self.policy = Policy(retry_base=0, stream_tool_calls=streams_arguments)
        dropped = ProviderError("the connection dropped", kind="transient")
        self.model = ScriptedProvider(
            [
                [Thinking("DISCARDED idea"), "DISCARDED text", call("weather", city="X"), dropped],
                [
                    Thinking("Two cities."),
                    call("weather", city="Oslo"),
                    call("weather", city="Rio"),
                ],
                "DISCARDED answer",
                ["Both <b>sunny</b>."],
                call("refund", order=7, cents=900),
                "Refunded.",
                [call("refund", order=7, cents=1), call("locate")],
                "You are in Lima.",
                ["DISCARDED half", ProviderError("bad key SECRET")],
                call("shipping", task="Claim it"),
                ["DISCARDED by the child", dropped],
                ["Claiming.", call("claim")],
                "Claim filed.",
                call("final_result", value={"solved": True}),
            ]
        )

    def make_agent(self, request, thread_id):
        def weather(city: str) -> str:
            self.done.append(city)
            return f"Sun in {city}"

        @tool(needs_approval=True)
        def refund(order: int, cents: int) -> str:
            self.done.append(cents)
            return f"Paid {cents}"

        @tool(needs_approval=True)
        def claim() -> str:
            self.done.append("claim")
            return "Filed"

        child = Agent("m", provider=self.model, tools=[claim], policy=self.policy)
        return Agent(
            "m",
            provider=self.model,
            tools=[weather, refund, child.as_tool("shipping", "Ask shipping.", nested=True)],
            rules=[rules.at_most(1, refund, same="order", name="one refund")],
            output=Closing | str,
            policy=self.policy,
            session=self.path,
            after_tool_call=self.after_tool_call,
        )

    def assert_all_ran_once(self):
        assert not self.model.script
        assert sorted(self.done[:2]) + self.done[2:] == ["Oslo", "Rio", 40, "claim"]


@pytest.fixture(params=[False, True], ids=["whole arguments", "streamed arguments"])
def desk(request, tmp_path):
    pytest.importorskip("starlette")
    return Desk(tmp_path / "t.jsonl", request.param)


def anyone(request, call):
    return True


def in_short(message):
    calls = [c["function"] for c in message.get("toolCalls", ())]
    said = [message.get("content"), *(f"{c['name']}{c['arguments']}" for c in calls)]
    refused = message.get("metadata", {}).get("rule")
    role = ("child " if "subagentRunId" in message else "") + message["role"]
    return f"{role}: {f'refused by {refused}' if refused else ' '.join(filter(None, said))}"


def test_the_ag_ui_client_ends_with_the_right_messages(desk):
    with serving(ag_ui(desk.make_agent, may_answer=anyone)) as (url, _):
        seen = in_node("talkAgUi", {"url": url, **TALK})
    shown = [in_short(message) for message in seen["messages"]]
    shown[3:5] = sorted(shown[3:5])
    assert shown == [
        "user: Weather?",
        "reasoning: Two cities.",
        'assistant: weather{"city":"Oslo"} weather{"city":"Rio"}',
        "tool: Sun in Oslo",
        "tool: Sun in Rio",
        "assistant: Both <b>sunny</b>.",
        "user: Refund 7",
        'assistant: refund{"order":7,"cents":40}',
        "tool: Paid 40",
        "assistant: Refunded.",
        "user: Where am I?",
        'assistant: refund{"order":7,"cents":1} locate{}',
        "tool: refused by one refund",
        "tool: Lima",
        "assistant: You are in Lima.",
        "user: Fail",
        "user: Ask shipping",
        'assistant: shipping{"task":"Claim it"}',
        "tool: Claim filed.",
        "child assistant: Claiming. claim{}",
        "child tool: Filed",
        "child assistant: Claim filed.",
        'assistant: final_result{"value":{"solved":true}}',
        "tool: Result accepted.",
    ]
    reloaded = [in_short(message) for message in seen["reloaded"]]
    assert reloaded[:3] + sorted(reloaded[3:5]) + reloaded[5:] == shown
    assert (seen["errors"], seen["results"], seen["warnings"]) == ([FAILED], [{"solved": True}], [])
    assert (seen["argumentDeltas"] > 8) == desk.policy.stream_tool_calls
    desk.assert_all_ran_once()


def part_in_short(part):
    if part["type"].startswith("tool-"):
        output = part.get("output") or part["state"]
        return f"{part['type'][5:]}{json.dumps(part['input'], separators=(',', ':'))} {output}"
    data = part.get("data", {})
    return f"{part['type']}: {part.get('text') or data.get('text') or data}"


@pytest.mark.parametrize("version", [6, 7])
def test_the_ai_sdk_ends_with_the_right_messages(desk, version):
    with serving(vercel(desk.make_agent, may_answer=anyone, sdk_version=version)) as (url, _):
        seen = in_node("talkVercel", {"url": url, "version": version, **TALK})
    shown = [
        [part_in_short(part) for part in message["parts"] if part["type"] != "step-start"]
        for message in seen["messages"]
    ]
    assert [parts for parts in shown if parts] == [
        ["text: Weather?"],
        [
            "reasoning: Two cities.",
            'weather{"city":"Oslo"} Sun in Oslo',
            'weather{"city":"Rio"} Sun in Rio',
            "text: Both <b>sunny</b>.",
        ],
        ["text: Refund 7"],
        ['refund{"order":7,"cents":40} Paid 40', "text: Refunded."],
        ["text: Where am I?"],
        ['refund{"order":7,"cents":1} output-error', "locate{} Lima", "text: You are in Lima."],
        ["text: Fail"],
        ["text: Ask shipping"],
        [
            'shipping{"task":"Claim it"} Claim filed.',
            "data-subagent: Claiming.",
            "claim{} Filed",
            "data-subagent: Claim filed.",
            'final_result{"value":{"solved":true}} Result accepted.',
            "data-result: {'solved': True}",
        ],
    ]
    assert (seen["errors"], seen["pageCalls"]) == ([FAILED], ["locate"])
    assert seen["requests"] == len(PROMPTS) + 3  # Two approvals and the page's tool.
    desk.assert_all_ran_once()


@pytest.mark.parametrize("version", [None, 6, 7], ids=["ag_ui", "ai 6", "ai 7"])
def test_each_client_can_answer_a_sub_agent_whose_events_are_withheld(desk, version):
    desk.after_tool_call = lambda call, output: None
    app = partial(vercel, sdk_version=version) if version else ag_ui
    with serving(app(desk.make_agent, may_answer=anyone)) as (url, _):
        task = "talkVercel" if version else "talkAgUi"
        seen = in_node(task, {"url": url, "version": version, **TALK})
    assert (seen["errors"], seen.get("warnings", [])) == ([FAILED], [])
    assert "Claiming." not in json.dumps(seen) and "Filed" not in json.dumps(seen)
    desk.assert_all_ran_once()


@pytest.fixture(scope="module")
def sessions():
    """The events of generated sessions, with over 500 runs between them."""
    found = [[event for _, event in timed] for _, timed in sample_streams(300, 1)]
    assert sum(isinstance(event, AgentStart) for events in found for event in events) >= 500
    return found


def kept_text(events):
    """What the model said in the replies that count, each once."""
    replies = {
        event.entry.id: message
        for event in events
        if isinstance(event, MessageEnd) and (message := getattr(event.entry, "message", None))
    }
    return "".join(
        m.text for m in replies.values() if m.role == "assistant" and m.stop_reason != "error"
    )


def test_the_ag_ui_client_accepts_generated_runs(sessions):
    streams = [to_ag_ui(events) for events in sessions]
    for events, verdict in zip(sessions, in_node("judgeAgUi", streams), strict=True):
        assert (verdict["refusal"], verdict["warnings"]) == (None, [])
        replies = [m.get("content", "") for m in verdict["messages"] if m["role"] == "assistant"]
        assert "".join(replies) == kept_text(events)
    assert not any(map(violations, streams))


@pytest.mark.parametrize("version", [6, 7])
def test_the_ai_sdk_accepts_generated_runs(sessions, version):
    streams = [to_vercel(events, sdk_version=version) for events in sessions]
    verdicts = in_node("judgeVercel", {"version": version, "streams": streams})
    for events, chunks, verdict in zip(sessions, streams, verdicts, strict=True):
        assert verdict["errors"] == [c["errorText"] for c in chunks if c["type"] == "error"]
        texts = [part["text"] for part in verdict["parts"] if part["type"] == "text"]
        assert "".join(texts) == kept_text(events)


def damaged(events, chance):
    events, at = list(events), chance.randrange(len(events))
    match chance.choice(["delete", "repeat", "swap", "swap far", "drop a field"]):
        case "delete":
            del events[at]
        case "repeat":
            events.insert(chance.randint(at, len(events)), events[at])
        case "drop a field":
            lost = chance.choice([key for key in events[at] if key != "type"] or [None])
            events[at] = {key: value for key, value in events[at].items() if key != lost}
        case how:
            other = at - 1 if how == "swap" else chance.randrange(len(events))
            events[at], events[other] = events[other], events[at]
    return events


def test_check_refuses_every_damaged_stream_that_the_client_refuses(sessions):
    chance = random.Random(1)
    whole = [to_ag_ui(events) for events in sessions] + [FOREIGN] * 100
    streams = [damaged(events, chance) for events in whole for _ in range(3)]
    foreign, *verdicts = in_node("judgeAgUi", [FOREIGN, *streams])
    assert foreign["refusal"] is None
    refused = [(s, v["refusal"]) for s, v in zip(streams, verdicts, strict=True) if v["refusal"]]
    assert len(refused) > len(streams) / 3
    assert [why for stream, why in refused if not violations(stream)] == []


@pytest.mark.parametrize("version", [None, 6, 7], ids=["ag_ui", "ai 6", "ai 7"])
def test_each_client_is_asked_again_for_a_second_role(version, tmp_path):
    pytest.importorskip("starlette")
    model, paid = ScriptedProvider([call("refund", order=7, cents=900), "Done."]), []

    def refund(order: int, cents: int, context: ToolContext) -> str:
        paid.append((cents, [each.role for each in context.approvals]))
        return "Paid."

    asking = [rules.ask(role, expires=timedelta(hours=1)) for role in ("lead", "finance")]
    ruled = [rules.never(refund, otherwise=ask, name=str(at)) for at, ask in enumerate(asking)]
    app = (partial(vercel, sdk_version=version) if version else ag_ui)(
        lambda *_: Agent("m", provider=model, tools=[refund], rules=ruled, session=tmp_path / "t"),
        may_answer=lambda request, call: ("staff", call.roles[0]),
    )
    with serving(app) as (url, _):
        given = TALK | {"url": url, "version": version, "prompts": ["Refund 7"]}
        seen = in_node("talkVercel" if version else "talkAgUi", given)
    assert (seen["errors"], seen.get("warnings", [])) == ([], [])
    assert paid == [(40, ["lead", "finance"])]
