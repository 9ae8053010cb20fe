"""Files in a prompt, imported histories, streamed arguments and streamed typed results."""

import base64
import contextlib
import json
from dataclasses import dataclass

import pytest

from rho_fsm import Policy, RunError, rules
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.messages import File, Image
from rho_fsm.model import ProviderError
from rho_fsm.sessions import from_messages
from rho_fsm.testing import call
from tests.runtime.bank import echo, refund, refunding, waiting
from tests.runtime.rig import RemoteStore, add, on_loop, only, when

PDF, PNG = b"%PDF-1.7\n\xff\xfe", b"\x89PNG\r\n\x1a\n\0"
STREAMING = Policy(stream_tool_calls=True, retry_base=0)


def test_files_reach_the_model_and_are_still_there_when_the_session_is_reopened(watched, tmp_path):
    (notes := tmp_path / "notes.txt").write_bytes("\ufeffcafé\r\n".encode())
    session = tmp_path / "session.jsonl"
    watched("ok", session=session)[0].run_sync("Read.", files=[PDF, str(notes), PNG])
    notes.unlink()
    agent, model, _ = watched("ok", session=session)
    agent.run_sync("Again.")
    blocks = [b for b in model.requests[0].messages[0].content if isinstance(b, File | Image)]
    assert {block.mime_type: base64.b64decode(block.data) for block in blocks} == {
        "application/pdf": PDF,
        "text/plain": "café\n".encode(),
        "image/png": PNG,
    }
    assert blocks[-1].name == "notes.txt"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"images": ["https://example.invalid/cat.png"]}, "cannot be a URL: fetch it"),
        ({"images": [Image("https://example.invalid/cat.png", "image/png")]}, "cannot be a URL"),
        ({"files": ["https://example.invalid/bill.pdf"]}, "cannot be a URL: fetch it"),
        ({"files": ["no such file.pdf"]}, "cannot read"),
        ({"files": [b"PK\x03\x04\0\xff"]}, "not a PDF, an image"),
        ({"files": [b""]}, "empty"),
        ({"files": PDF}, "takes a list"),
    ],
)
def test_a_bad_attachment_is_refused_before_it_can_cancel_a_waiting_call(watched, given, cause):
    agent, _, _ = watched(refunding("a"), tools=[refund])
    agent.run_sync("Refund.")
    before = agent.entries
    with pytest.raises(ConfigError, match=cause):
        agent.run_sync("See this.", **given)
    assert (agent.entries, waiting(agent)) == (before, [("a", "approval")])


def test_rules_hold_over_what_an_imported_conversation_did(watched):
    function = {"name": "refund", "arguments": json.dumps({"order": "7", "amount": 5})}
    history = [
        {"role": "system", "content": "Left out."},
        {"role": "user", "content": "Refund 7."},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": ""},
    ]
    agent, model, _ = watched(
        refunding("a", 5),
        echo,
        tools=[refund],
        rules=[rules.at_most(1, refund, same="order")],
        session=from_messages(history, RemoteStore()),
    )
    assert "at most once" in agent.run_sync("Again.").text
    assert "Left out." not in repr(model.requests)


def test_arguments_stream_inside_the_assistants_message(watched):
    calls = [call("add", a=10**30, b=2), call("add", a=3, b=10**30)]
    agent, _, events = watched(["Adding.", *calls], "ok", tools=[add], policy=STREAMING)
    agent.run_sync("Add.")
    updates = only(events, "tool_call_update")
    for index, made in enumerate(calls):
        pieces = [each.delta for each in updates if (each.index, each.name) == (index, "add")]
        assert len(pieces) > 1 and json.loads("".join(pieces)) == made.arguments
    assert events[events.index(updates[0]) - 1].type == "message_update"
    assert events[events.index(updates[-1]) + 1].type == "message_end"


@dataclass
class Report:
    title: str
    lines: list[str]


LINES = [f"line {number}, café" for number in range(40)]
REPORT = call("final_result", title="Sales", lines=LINES)


async def values(agent, **options):
    return [value async for value in agent.stream_output("Report.", **options)]


@on_loop
async def test_the_result_is_yielded_as_it_grows_and_last_as_the_validated_value(watched):
    adding = call("add", a=1, b=2)
    agent, _, _ = watched(adding, [adding, REPORT], tools=[add], output=Report)
    *partials, last = await values(agent)
    sizes = [len(json.dumps(each)) for each in partials]
    assert len(sizes) > 10 and sizes == sorted(set(sizes))
    for each in partials:
        assert "Sales".startswith(each["title"])
        assert "\n".join(LINES).startswith("\n".join(each.get("lines", [])))
    assert last == Report("Sales", LINES)


@on_loop
async def test_a_result_that_is_no_object_is_yielded_without_its_box(watched):
    agent, _, _ = watched(call("final_result", value=LINES), output=list[str])
    *partials, last = await values(agent)
    assert last == LINES and {type(each) for each in partials} == {list}


@pytest.mark.parametrize(
    "first",
    [
        [call("final_result", title="Wrong"), ProviderError("cut", "transient")],
        call("final_result", title="Wrong"),
    ],
    ids=["retry", "correction"],
)
@on_loop
async def test_the_result_starts_again_when_the_model_does(watched, first):
    agent, _, _ = watched(first, REPORT, output=Report, policy=Policy(retry_base=0))
    *partials, last = await values(agent)
    assert "Wrong".startswith(partials[0]["title"]) and partials[-1]["title"] == "Sales"
    assert last == Report("Sales", LINES)


@on_loop
async def test_streaming_a_result_leaves_later_runs_without_the_extra_events(watched):
    agent, _, events = watched(REPORT, REPORT, output=Report)
    await values(agent)
    events.clear()
    await agent.run("Again.")
    assert only(events, "tool_call_update") == []


@on_loop
async def test_a_run_that_gives_no_result_raises_instead_of_ending_on_a_partial_one(watched):
    with pytest.raises(RunError, match="no credit"):
        await values(watched([REPORT, ProviderError("no credit")], output=Report)[0])
    agent, _, _ = watched(refunding("a"), tools=[refund], output=Report)
    with pytest.raises(RefusedError, match="paused"):
        await values(agent)
    assert waiting(agent) == [("a", "approval")]
    agent, _, _ = watched(REPORT, output=Report, policy=STREAMING)
    when(agent, "tool_call_update", lambda event: agent.stop())
    with pytest.raises(RefusedError, match="stopped"):
        await values(agent)


@on_loop
async def test_leaving_the_stream_stops_the_run(watched):
    agent, _, events = watched([REPORT, 600], output=Report)
    async with contextlib.aclosing(agent.stream_output("Report.")) as stream:
        await anext(stream)
    assert (agent.phase, events[-1].reason) == ("idle", "stopped")


def test_without_a_typed_result_there_is_nothing_to_stream(watched):
    with pytest.raises(ConfigError, match="pass output="):
        watched()[0].stream_output("Report.")
