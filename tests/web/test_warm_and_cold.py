"""Whatever has become of a session, a process that has read it before answers like a new one."""

import asyncio
import random
import uuid
from collections import Counter
from itertools import pairwise

import pytest

from rho_fsm import Agent, Policy, rules, tool
from rho_fsm.base.recent import Recent
from rho_fsm.core import build_messages
from rho_fsm.runtime.driving import model_call
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.sessions import FileStore
from rho_fsm.testing import ScriptedProvider, call
from tests.support.postgres import sql
from tests.web.site import Site, resume
from tests.web.support import chat_input, events_in, run_input, ui_user, user

pytestmark = pytest.mark.slow

RULES = [
    rules.at_most(300, "pay", of="cents"),
    rules.at_most(1, "look", scope="prompt"),
    rules.only_if("pay", lambda cents, said=rules.SAID: str(cents) in said[-1]),
]


@tool(needs_approval=lambda call, context: call.arguments["cents"] % 2 == 1)
def pay(cents: int) -> str:
    return "Paid."


@tool(read_only=True)
def look() -> str:
    return "Seen."


def reply(request):
    last = request.messages[-1]
    match last.text.split() if last.role == "user" else []:
        case ["pay", cents]:
            return [call("look"), call("pay", cents=int(cents))]
        case ["ask", cents]:
            return call("ask", task=f"pay {cents}")
    return f"I have read {len(request.messages)} messages."


class Thread:
    def __init__(self, open_store, delete):
        self.open_store, self.delete = open_store, delete
        self.site, self.backup, self.waits, self.said = Site(), [], [], 0
        self.site.make_agent = self.make_agent

    def make_agent(self, *_):
        model = ScriptedProvider([reply] * 9)
        ask = Agent("m", provider=model, tools=[pay, look]).as_tool("ask", "Ask.", nested=True)
        given = {"tools": [pay, look, ask], "rules": RULES, "policy": Policy(keep_recent_tokens=20)}
        return Agent("m", provider=model, session=self.open_store(), **given)

    def do(self, step, number):
        match step:
            case "pay" | "ask" | "talk":
                self.said, self.text = number, f"{step} {number}"
                self.site.post(run_input(user(self.text, f"m{number}")))
            case "edit" | "regenerate" if self.said:
                self.text = f"pay {number}" if step == "edit" else self.text
                message = ui_user(self.text, f"m{self.said}")
                how = {"trigger": "regenerate-message"} if step == "regenerate" else {}
                self.site.post(chat_input(message, messageId=message["id"], **how))
            case "answer" if self.waits:
                self.site.post(run_input(resume=resume(self.waits[0]["id"], number % 3 > 0)))
            case "run elsewhere":
                self.make_agent().run_sync(f"pay {number}")
            case "compact" if not self.waits:
                asyncio.run(self.make_agent().compact())
            case "back up":
                self.backup = self.open_store().load()
            case "restore":
                self.delete()
                (store := self.open_store()).lock()
                store.append(self.backup)
                store.unlock()
            case "delete":
                self.delete()

    def shown(self):
        events = events_in(self.site.post(run_input()).text)
        self.waits = events[-1].get("outcome", {}).get("interrupts", [])
        return [event | {"timestamp": None} for event in events]


@pytest.fixture(params=["file", "postgres"])
def thread(request, tmp_path):
    if request.param == "file":
        path = tmp_path / "chat.jsonl"
        return Thread(lambda: FileStore(path), lambda: path.unlink(missing_ok=True))
    url, id = request.getfixturevalue("postgres_url"), uuid.uuid4()
    from rho_fsm.sessions.postgres import PostgresStore

    deletion = f"DELETE FROM rho_fsm_lines WHERE session_id = '{id}'"
    return Thread(lambda: PostgresStore(url, id), lambda: sql(url, deletion))


def test_the_page_the_rules_and_the_model_get_the_same(thread, monkeypatch):
    outline_of, agreed, kinds = Adapters.outline_of, Counter(), set()

    def compared(*given):
        warm = outline_of(*given)
        with Recent(0).in_use():
            agreed[warm == outline_of(*given)] += 1
        return warm

    async def compared_request(adapters, conversation, effect, *rest):
        warm = await request_of(adapters, conversation, effect, *rest)
        cold = build_messages(conversation.entries, effect.model, effect.prompt_hash)
        agreed[warm.messages == cold] += 1
        return warm

    request_of = model_call.reply_request
    monkeypatch.setattr(Adapters, "outline_of", compared)
    monkeypatch.setattr(model_call, "reply_request", compared_request)
    steps = ["pay", "ask", "talk", "answer", "edit", "regenerate"] * 3
    steps += ["run elsewhere", "compact", "compact", "back up", "restore", "delete"]
    random.Random(0).shuffle(steps)
    for number, step in enumerate(["ask", "answer", "talk", "compact", *steps], 1):
        thread.do(step, number)
        warm = thread.shown()
        with monkeypatch.context() as patch:
            patch.setattr("rho_fsm.web._app._recent", Recent(0))
            assert (warm, agreed[False]) == (thread.shown(), 0), (number, step)
        log = thread.open_store().load()
        kinds |= {getattr(entry, "custom_type", entry.type) for entry in log}
        kinds |= {"branch" for a, b in pairwise(log) if b.parent_id != a.id}
    assert {"branch", "compaction", "rho.child_lines", "rho.child_log"} <= kinds
