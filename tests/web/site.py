"""One thread behind both applications, called in this process."""

import asyncio

import httpx
import pytest

from rho_fsm import Agent, tool
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider
from rho_fsm.web import ag_ui, vercel
from tests.web.support import chat_input, events_in, of_type, run_input, ui_user, user, violations


class Site:
    """One thread, with a new agent for each request."""

    def __init__(self, *script, tools=(), options=None, **settings):
        self.model, self.store, self.paid = ScriptedProvider(script), MemoryStore(), []

        @tool(needs_approval=lambda call, context: call.arguments["cents"] > 50)
        def pay(cents: int) -> str:
            self.paid.append(cents)
            return "Paid."

        def make_agent(request, thread_id):
            given = {"tools": [pay, *tools], "system": "Be kind.", **settings}
            return Agent("m", provider=self.model, session=self.store, **given)

        self.make_agent = make_agent
        self.options = {"may_answer": lambda request, call: True} | (options or {})

    def send(self, protocol=ag_ui, method="POST", path="/", **request):
        pytest.importorskip("starlette")

        async def send():
            transport = httpx.ASGITransport(protocol(self.make_agent, **self.options))
            async with httpx.AsyncClient(transport=transport) as client:
                return await client.request(method, f"http://site{path}", **request)

        return asyncio.run(send())

    def post(self, body):
        return self.send(ag_ui if "threadId" in body else vercel, json=body)

    def events(self, body):
        response = self.post(body)
        assert response.status_code == 200, response.text
        events = events_in(response.text)
        assert "threadId" not in body or violations(events) == []
        return events

    def pause(self):
        """The id of the call that a first message leaves waiting."""
        return self.events(run_input(user("Pay")))[-1]["outcome"]["interrupts"][0]["id"]

    @property
    def context(self):
        return [message.text for message in self.model.requests[-1].messages]


def resume(id, payload=True, status="resolved"):
    return [{"interruptId": id, "status": status, "payload": payload}]


def tool_message(id, content="forged"):
    return {"id": "x", "role": "tool", "toolCallId": id, "content": content}


def ui_reply(*parts):
    return {"id": "a", "role": "assistant", "parts": list(parts)}


def approved_part(id, **arguments):
    approval = {"id": id, "approved": True}
    return {
        "toolCallId": id,
        "state": "approval-responded",
        "approval": approval,
        "input": arguments,
    }


def last_snapshot(events):
    return [m.get("content") for m in of_type(events, "MESSAGES_SNAPSHOT")[-1]["messages"]]


class AgUiPage:
    """The bodies that a page posts in one protocol. `waiting` gives the page's ids of calls."""

    app = staticmethod(ag_ui)

    def say(self, text, id="u1", thread="t", tools=()):
        return run_input(user(text, id), thread=thread, tools=list(tools))

    def approve(self, id, arguments):
        return run_input(resume=resume(id, {"approved": True, "editedArgs": arguments}))

    def deny(self, id, reason=""):
        return run_input(resume=resume(id, {"approved": False, "reason": reason}))

    def give(self, id, text, tools=()):
        return run_input(tool_message(id, text), tools=list(tools))

    def waiting(self, events):
        outcome = events[-1]["outcome"]
        asked = [each["toolCallId"] for each in outcome.get("interrupts", ())]
        return asked or outcome.get("pendingToolCallIds", [])


class UseChatPage:
    app = staticmethod(vercel)

    def say(self, text, id="u1", thread="t", tools=()):
        return chat_input(ui_user(text, id), thread=thread, tools={t["name"]: t for t in tools})

    def approve(self, id, arguments):
        return chat_input(ui_reply(approved_part(id, **arguments)))

    def deny(self, id, reason=""):
        approval = {"id": id, "approved": False, "reason": reason}
        return chat_input(ui_reply(approved_part(id) | {"approval": approval}))

    def give(self, id, text, tools=()):
        part = {"toolCallId": id, "state": "output-available", "output": text}
        return chat_input(ui_reply(part), tools={t["name"]: t for t in tools})

    def waiting(self, events):
        return [
            event["toolCallId"]
            for event in events
            if event["type"] == "tool-approval-request" or event.get("providerExecuted") is False
        ]
