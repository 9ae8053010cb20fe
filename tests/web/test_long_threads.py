"""A server reads only what is new in a session, and answers as if it had read all of it."""

import pytest

from rho_fsm import Agent, rules, tool
from rho_fsm.base import recent
from rho_fsm.formats import pi
from rho_fsm.messages import ToolOutput
from rho_fsm.sessions import FileStore
from rho_fsm.testing import ScriptedProvider, call
from tests.web.site import Site, last_snapshot
from tests.web.support import run_input


@pytest.fixture
def site(tmp_path):
    def site(*script, **settings):
        made = Site(*script, **settings)
        made.store = tmp_path / "chat.jsonl"
        return made

    return site


def chat(site, client, *texts):
    for text in texts:
        site.events(client.say(text, f"id of {text}"))


def test_a_request_parses_only_the_lines_that_are_new(site, client, monkeypatch):
    site, parsed, read_entry = site(*["Yes."] * 21), [], pi.read_entry
    chat(site, client, *map(str, range(20)))
    monkeypatch.setattr(pi, "read_entry", lambda data: parsed.append(data) or read_entry(data))
    chat(site, client, "20")
    assert 0 < len(parsed) < 10 and len(site.context) == 41


def test_a_line_that_was_blanked_in_place_is_read_again_though_the_file_has_grown(site, client):
    site = site("One.", "Two.", "Three.", "Four.")
    site.events(client.say("Card 4242"))
    chat(site, client, "b")
    with site.store.open("r+b") as file:
        file.write(site.store.read_bytes().replace(b"Card 4242", b"Card ****"))
    site.make_agent(None, "t").run_sync("c")
    chat(site, client, "d")
    assert site.context == ["Card ****", "One.", "b", "Two.", "c", "Three.", "d"]
    assert last_snapshot(site.events(run_input()))[0] == "Card ****"


def test_a_rule_that_is_added_between_requests_counts_the_earlier_calls(site, client):
    first = site(call("pay", cents=1), "Paid.", "Hello.")
    chat(first, client, "a", "b")
    second = site(call("pay", cents=2), "Refused.", rules=[rules.at_most(1, "pay")])
    chat(second, client, "c")
    assert (first.paid, second.paid) == ([1], [])


def test_lines_that_one_agent_showed_are_not_shown_for_one_that_withholds_them(site, client):
    child = Agent("m", provider=ScriptedProvider(["Secret."]))
    tools = [tool(child.as_tool("ask", "Ask.", nested=True))]
    hidden = {"after_tool_call": lambda call, output: ToolOutput("Hidden.")}
    first = site(call("ask", task="Go."), "Done.", "Hello.", tools=tools)
    chat(first, client, "a", "b")
    assert last_snapshot(first.events(run_input())).count("Secret.") == 2
    assert last_snapshot(site(tools=tools, **hidden).events(run_input())).count("Secret.") == 1


def test_the_sessions_that_were_read_longest_ago_make_room(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, size in zip(paths, (10_000, 10_000, 40_000), strict=True):
        Agent("m", provider=ScriptedProvider(["x" * size]), session=path).run_sync("Go.")
    with recent.Recent(20_000).in_use():
        for path in paths:
            FileStore(path).load()
        assert [bool(recent.recall(path)) for path in paths] == [False, True, False]
    assert recent.recall(paths[1]) is None
