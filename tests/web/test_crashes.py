"""What a page is shown of a run whose process died inside a tool."""

import asyncio

import httpx
import pytest

from rho_fsm import Policy, tool
from rho_fsm.formats import records
from rho_fsm.messages import ToolCall
from rho_fsm.sessions import MemoryStore
from rho_fsm.web import vercel
from tests.web.site import Site
from tests.web.support import chat_input, of_type, run_input, user

pytest.importorskip("starlette")

UNKNOWN = "This call was interrupted. Its outcome is unknown."


@tool(read_only=True)
def look(cents: int) -> str:
    return "Seen."


def killed_in(name):
    """A site whose process died as the second of three calls began."""
    calls = [ToolCall(id, name if id == "b" else "pay", {"cents": 1}) for id in "abc"]
    site = Site(calls, "Done.", tools=[look], policy=Policy(max_tool_concurrency=1))
    site.events(run_input(user("Pay")))
    log = site.store.load()
    stored = enumerate(map(records.record_in, log))
    starts = {each.call_id: at for at, each in stored if isinstance(each, records.ToolStart)}
    site.store = MemoryStore(log[: starts["b"] + 1])
    site.paid.clear()
    return site


def results(events):
    messages = of_type(events, "MESSAGES_SNAPSHOT")[-1]["messages"]
    shown = [m for m in messages if m["role"] == "tool"] + of_type(events, "TOOL_CALL_RESULT")
    return {m["toolCallId"]: (m["content"], m.get("metadata", {}).get("outcome")) for m in shown}


def loaded_parts(site):
    async def get():
        transport = httpx.ASGITransport(vercel(site.make_agent))
        async with httpx.AsyncClient(transport=transport) as client:
            return (await client.get("http://site/t/messages")).json()

    parts = asyncio.run(get())[-1]["parts"]
    return {p["toolCallId"]: p.get("errorText", p["state"]) for p in parts if "toolCallId" in p}


def test_a_reload_shows_the_call_as_of_unknown_outcome_and_changes_nothing():
    site = killed_in("pay")
    stored = site.store.load()
    events = site.events(run_input(run="reload"))
    assert results(events) == {"a": ("Paid.", None), "b": (UNKNOWN, "unknown")}
    assert events[-1]["outcome"] == {"type": "cancelled"}
    assert loaded_parts(site) == {"a": "output-available", "b": UNKNOWN}
    chunks = site.events(chat_input())
    assert [each["errorText"] for each in of_type(chunks, "tool-output-error")] == [UNKNOWN]
    assert chunks[-1] == {"type": "abort"}
    assert (site.store.load(), site.paid, len(site.model.requests)) == (stored, [], 2)


def test_a_read_only_call_is_not_in_doubt():
    shown = results(killed_in("look").events(run_input()))
    assert shown["b"] == ("This call was interrupted.", "no_effect")


def test_a_call_is_not_interrupted_until_its_process_lets_go_of_the_session(monkeypatch):
    site = killed_in("pay")
    site.store.lock()
    assert loaded_parts(site)["b"] == "input-available"

    async def dies(agent):
        site.store.unlock()
        return False

    monkeypatch.setattr("rho_fsm.web._following.is_under_way", dies)
    events = site.events(run_input())
    assert [each["content"] for each in of_type(events, "TOOL_CALL_RESULT")] == [UNKNOWN]
    assert events[-1]["outcome"] == {"type": "cancelled"}
