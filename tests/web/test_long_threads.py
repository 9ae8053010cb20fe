"""A server reads only what is new in a session, and answers as if it had read all of it."""

import gc
import json
import shutil
import uuid
import weakref
from collections import Counter

import pytest

from rho_fsm import Agent, rules, tool
from rho_fsm.base import recent
from rho_fsm.core.log._outline import _Fold
from rho_fsm.core.log._request import _Pairing
from rho_fsm.formats import pi
from rho_fsm.messages import Text, ToolCall, ToolOutput, UserMessage
from rho_fsm.providers._history import History
from rho_fsm.sessions import FileStore, fork
from rho_fsm.testing import ScriptedProvider, call
from tests.providers.rig import answering, mocked
from tests.support.postgres import sql
from tests.support.server import APIS
from tests.web.site import Site, UseChatPage, last_snapshot, resume
from tests.web.support import chat_input, of_type, run_input, ui_user, user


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


def on_the_wire(site, api, seen, model="m", **settings):
    provider = mocked(api, answering(api, seen), api_key="k")
    site.make_agent = lambda *_: Agent(model, provider=provider, session=site.store, **settings)
    return site


@pytest.fixture
def work(monkeypatch):
    """Counts the entries that are folded and paired, and the replies that are encoded."""
    counts = Counter()

    def count(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: counts.update([owner]) or method(*a, **k))

    for owner, name in [(_Fold, "add"), (_Pairing, "add"), (History, "_output")]:
        count(owner, name)
    return counts


def test_a_new_message_an_edit_and_a_regeneration_each_work_only_on_what_is_new(site, work):
    site, seen = site(), []
    chat(on_the_wire(site, "chat", seen), UseChatPage(), *map(str, range(30)))
    again = {"messageId": "u", "trigger": "regenerate-message"}
    bodies = [chat_input(ui_user("New.", "u"))]
    bodies += [chat_input(ui_user(text, "u"), messageId="u") for text in ("Edit.", "Other.")]
    bodies += [chat_input(ui_user("Other.", "u"), **again)] * 2 + [
        chat_input(ui_user("Last.", "v"))
    ]
    for body in bodies:
        work.clear()
        site.events(body)
        assert max(work[_Fold], work[_Pairing]) < 20 and work[History] <= 1
    sent = [message["content"] for message in json.loads(seen[-1].content)["messages"]]
    assert (len(seen), len(sent), sent[-3:]) == (36, 63, ["Other.", "ok", "Last."])


def test_a_tracer_that_captures_content_does_not_make_a_request_start_over(site, client, work):
    otel = pytest.importorskip("rho_fsm.integrations.otel")
    tracer = pytest.importorskip("opentelemetry.sdk.trace").TracerProvider()
    make_agent = (site := on_the_wire(site(), "chat", [])).make_agent

    def traced(*given):
        otel.instrument(agent := make_agent(*given), tracer, capture_content=True)
        return agent

    site.make_agent = traced
    chat(site, client, *map(str, range(30)))
    work.clear()
    chat(site, client, "30")
    assert work[_Pairing] < 20 and work[History] == 1


def test_a_fork_in_memory_leaves_nothing_of_its_own_with_its_source(site, client, monkeypatch):
    monkeypatch.setattr("rho_fsm.web._app._recent", kept := recent.Recent(20_000))
    source = site("Hello.")
    source.make_agent(None, "t").run_sync("Hi.")
    forked = on_the_wire(site(), "chat", [])
    with kept.in_use():
        forked.store = fork(source.store)
        chat(forked, client, "Secret one.", "Secret two.", "Secret three.")
        log = FileStore(source.store).load()
        assert b"Hello." in (encoded := recent.shelf_of(log)[History]._encoded)
        assert b"Secret" not in encoded and "Secret" not in repr(recent._kept_as(log).notes)


def test_a_vendor_is_sent_the_same_as_by_a_process_that_has_kept_nothing(site, monkeypatch):
    def shouting(messages):
        return [*messages[:-1], UserMessage((Text(messages[-1].text.upper()),))]

    def edit(text, id):
        return chat_input(ui_user(text, id), messageId=id)

    site(call("pay", cents=1), "Paid.").make_agent(None, "t").run_sync("Pay.")
    warm, cold = site(), site()
    cold.store = warm.store.with_name("copy.jsonl")
    steps = [(api, {}, chat_input(ui_user(api, f"{api}{n}"))) for api in APIS for n in range(3)]
    steps[2:2] = [(APIS[0], {}, edit("Other.", f"{APIS[0]}0"))]
    for n, settings in enumerate([{"model": "m2"}, {"transform_context": shouting}, {}, {}]):
        steps.append((APIS[-1], settings, chat_input(ui_user("More.", f"more{n}"))))
    for api, settings, body in steps:
        seen = []
        shutil.copy(warm.store, cold.store)
        on_the_wire(warm, api, seen, **settings).events(body)
        with monkeypatch.context() as patch:
            patch.setattr("rho_fsm.web._app._recent", recent.Recent(0))
            on_the_wire(cold, api, seen, **settings).events(body)
        by_warm, by_cold = seen
        assert by_warm.content == by_cold.content


def test_a_page_that_loads_gets_the_same_as_from_a_process_that_has_kept_nothing(site, monkeypatch):
    def load():
        encoded.clear()
        return site.send(UseChatPage.app, "GET", "/t/messages").json(), len(encoded)

    pytest.importorskip("starlette")
    from rho_fsm.web import _vercel_messages

    encoded, parts = [], _vercel_messages._parts
    monkeypatch.setattr(_vercel_messages, "_parts", lambda c: encoded.append(c) or parts(c))
    site = site(*[f"Reply {n}." for n in range(20)])
    bodies = [chat_input(ui_user(f"Say {n}.", f"u{n}")) for n in range(8)]
    bodies += [chat_input(ui_user("Other.", "u5"), messageId="u5")]
    bodies += [chat_input(ui_user("Say 3.", "u3"), messageId="u3", trigger="regenerate-message")]
    bodies += [chat_input(ui_user("Last.", "v"))]
    costs = []
    for body in bodies:
        site.events(body)
        warm, cost = load()
        costs.append(cost)
        with monkeypatch.context() as patch:
            patch.setattr("rho_fsm.web._app._recent", recent.Recent(0))
            assert warm == load()[0]
    assert len(warm) == 10 and max(costs[:8]) <= 3


def test_a_kept_thread_leaves_the_garbage_collector_few_objects_for_each_entry(site):
    def tracked():
        gc.collect()
        return len(gc.get_objects())

    agent = (long := site(*[call("pay", cents=1), "Paid."] * 100, "One.")).make_agent(None, "t")
    for _ in range(100):
        agent.run_sync("Pay.")
    other = site("Hello.")
    other.store = long.store.with_name("other.jsonl")
    other.events(run_input(user("Everything is loaded now.")))
    before = tracked()
    long.events(run_input())
    assert 3 < (tracked() - before) / len(agent.entries) < 7


@pytest.mark.parametrize("lacks", [None, "a result", "a reply", "the end of a text"])
def test_a_page_is_sent_the_history_only_if_the_one_that_it_posts_differs(site, lacks):
    child = Agent("m", provider=ScriptedProvider(["Asked."]))
    tools = [child.as_tool("ask", "Ask.", nested=True)]
    site = site(call("ask", task="Go."), "Done.", "Hello.", tools=tools)
    site.events(run_input(user("a")))
    history = of_type(site.events(run_input()), "MESSAGES_SNAPSHOT")[-1]["messages"]
    if lacks == "a result":
        history = [message for message in history if message["role"] != "tool"]
    elif lacks == "a reply":
        history.pop()
    elif lacks:
        history[-1]["content"] = "Do"
    events = site.events(run_input(*history, user("b", "u2")))
    assert bool(of_type(events, "MESSAGES_SNAPSHOT")) == bool(lacks)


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


def paying_agent(count, times=1):
    @tool(needs_approval=True)
    def pay(cents: int) -> str:
        return f"Paid {cents}."

    script = [[f"Paying {cents}.", call("pay", cents=cents)] for cents in range(count)]
    return Agent("m", provider=ScriptedProvider([*script, "Paid all."] * times), tools=[pay])


def approve_first(site, events):
    asked = events[-1]["outcome"]["interrupts"][0]
    return site.events(run_input(resume=resume(asked["id"])))


def test_a_page_that_loads_does_not_parse_a_nested_agents_earlier_pauses(site, monkeypatch):
    site = site(call("ask", task="Go."), tools=[paying_agent(9).as_tool("ask", "A.", nested=True)])
    events, parsed, read_entry = site.events(run_input(user("a"))), [], pi.read_entry
    for _ in range(8):
        events = approve_first(site, events)
    monkeypatch.setattr(pi, "read_entry", lambda data: parsed.append(data) or read_entry(data))
    assert "Paid 0." in last_snapshot(site.events(run_input()))
    assert "Paying 8." in repr(parsed) and "Paying 6." not in repr(parsed)


def test_agents_that_pause_beside_and_inside_each_other_show_as_in_a_new_process(site, monkeypatch):
    script = [call("inner", task="One."), call("inner", task="Two."), "Both."]
    inner = paying_agent(3, times=2).as_tool("inner", "Ask.", nested=True)
    outer = Agent("m", provider=ScriptedProvider(script), tools=[inner])
    tools = [outer.as_tool("a", "A.", nested=True), paying_agent(3).as_tool("b", "B.", nested=True)]
    site = site([call("a", task="Go."), call("b", task="Go.")], "Done.", tools=tools)
    events, pauses = site.events(run_input(user("Go."))), 0
    while "interrupts" in events[-1]["outcome"]:
        events, pauses = approve_first(site, events), pauses + 1
        warm = site.events(run_input())
        with monkeypatch.context() as patch:
            patch.setattr("rho_fsm.web._app._recent", recent.Recent(0))
            assert warm == site.events(run_input())
    assert pauses == 9


def test_agents_that_have_paused_side_by_side_load_in_the_order_of_their_pauses(site):
    names = "abcdefgh"
    tools = [paying_agent(1).as_tool(name, "Ask.", nested=True) for name in names]
    site = site([ToolCall(name, name, {"task": "Go."}) for name in names], tools=tools)
    asked = site.events(run_input(user("Go.")))[-1]["outcome"]["interrupts"]
    messages = of_type(site.events(run_input()), "MESSAGES_SNAPSHOT")[-1]["messages"]
    shown = [
        each["id"] for m in messages if "subagentRunId" in m for each in m.get("toolCalls", ())
    ]
    assert shown == [each["toolCallId"] for each in asked] and len(shown) == len(names)


def test_a_nested_agents_line_that_was_blanked_in_place_is_read_again(site):
    site = site(call("ask", task="Go."), tools=[paying_agent(3).as_tool("ask", "A.", nested=True)])
    approve_first(site, site.events(run_input(user("a"))))
    assert "Paying 0." in last_snapshot(site.events(run_input()))
    with site.store.open("r+b") as file:
        file.write(site.store.read_bytes().replace(b"Paying 0.", b"Paying *."))
    assert "Paying *." in last_snapshot(site.events(run_input()))


def test_the_sessions_that_were_read_longest_ago_make_room(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, size in zip(paths, (10_000, 10_000, 40_000), strict=True):
        Agent("m", provider=ScriptedProvider(["x" * size]), session=path).run_sync("Go.")
    with recent.Recent(20_000).in_use():
        for path in paths:
            FileStore(path).load()
        assert [bool(recent.recall(path)) for path in paths] == [False, True, False]
    assert recent.recall(paths[1]) is None


def test_two_sessions_that_share_their_first_entry_are_dropped_in_turn():
    first = object()  # As in a session and a fork of it.
    with recent.Recent(5_000).in_use():
        for key, log in enumerate([[first], [first], [object()], [object()]]):
            recent.keep(key, log, log, 1)
        assert [bool(recent.recall(key)) for key in range(4)] == [False, False, True, True]


def test_an_amount_is_worked_out_from_each_requests_own_deps(site, client):
    def in_euros(cents: int, rate=rules.DEPS) -> int:
        return cents * rate

    cap = [rules.at_most(100, "pay", of=in_euros)]
    chat(site(call("pay", cents=10), "Paid."), client, "a")
    chat(site("Hello.", rules=cap, deps=1), client, "b")
    last = site(call("pay", cents=1), "Refused.", rules=cap, deps=10)
    chat(last, client, "c")
    assert last.paid == []


def test_a_rule_that_is_made_for_one_request_does_not_keep_it_in_memory(site):
    class Request:
        cents = 5

    def handle(request):
        small = rules.only_if("pay", lambda cents: cents < request.cents)
        agent = site(rules=[small]).make_agent(request, "t")
        agent.adapters.outline_of(log := agent.store.load(), agent.setup)
        assert recent._kept_as(log).notes
        return weakref.ref(request)

    site("Hello.").make_agent(None, "t").run_sync("a")
    with recent.Recent(20_000).in_use():
        request = handle(Request())
        Site("Hello.").make_agent(None, "t").run_sync("b")  # The core keeps its last step.
        gc.collect()
        assert request() is None


def test_what_is_noted_of_a_session_has_no_more_than_was_counted(site):
    site = site("One.", "Two.")
    site.make_agent(None, "t").run_sync("a")
    with recent.Recent(20_000).in_use():
        agent = site.make_agent(None, "t")
        counted = len(agent.store.load())
        agent.run_sync("x" * 30_000)
        log = agent.store.load()
        agent.adapters.outline_of(log, agent.setup)
        assert len(log) > counted == len(recent._kept_as(log).notes["outline"][0])


@pytest.mark.slow
def test_a_row_that_was_blanked_in_place_is_read_again(postgres_url, client):
    from rho_fsm.sessions.postgres import PostgresStore

    model, id = ScriptedProvider(["Yes."] * 3), uuid.uuid4()
    site = Site()
    site.make_agent = lambda *_: Agent("m", provider=model, session=PostgresStore(postgres_url, id))
    site.events(client.say("Card 4242"))
    chat(site, client, "b")
    blanked = "convert_to(replace(convert_from(line, 'UTF8'), 'Card 4242', 'Card ****'), 'UTF8')"
    where = f"session_id = '{id}' AND position < 4"
    sql(postgres_url, f"UPDATE rho_fsm_lines SET line = {blanked} WHERE {where}")
    chat(site, client, "c")
    assert model.requests[-1].messages[0].text == "Card ****"
