"""One thread behind both applications, called in this process."""

import asyncio

import httpx

from rho_fsm import Agent, tool
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import ScriptedProvider
from rho_fsm.web import ag_ui, vercel
from tests.web.support import events_in, of_type, run_input, user, violations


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

        self.make_agent, self.options = make_agent, options or {}

    def send(self, protocol=ag_ui, **request):
        async def post():
            transport = httpx.ASGITransport(protocol(self.make_agent, **self.options))
            async with httpx.AsyncClient(transport=transport) as client:
                return await client.post("http://site/", **request)

        return asyncio.run(post())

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
