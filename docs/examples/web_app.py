"""A FastAPI console for staff. Here: STAFF_KEY=... uvicorn web_app:from_environment --factory

POST /chats/ID/messages {"text"}           streams a run's events as server-sent events
POST /chats/ID/steer {"text"}, /stop       reach the run that is under way
POST /chats/ID/approvals {CALL_ID: bool}   goes on after a run that ended "paused"

It shows the events as they are, with errors' texts, and lets its user approve calls. So every
request needs the header `Authorization: Bearer STAFF_KEY`. For customers, use `rho_fsm.web`.
A run goes on if its client leaves, and a stop lets running tools finish.
"""

import asyncio
import contextlib
import json
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Annotated
from uuid import UUID

from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse

from rho_fsm import Agent, RunError, to_json, tool
from rho_fsm.errors import RhoError
from rho_fsm.events import Event

Text = Annotated[str, Body(embed=True)]


@tool(needs_approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."


def create_app(make_agent: Callable[[UUID], Agent], staff_key: str) -> FastAPI:
    def staff_only(authorization: Annotated[str, Header()] = "") -> None:
        if not secrets.compare_digest(authorization.encode(), f"Bearer {staff_key}".encode()):
            raise HTTPException(401, "this console is for staff")

    app = FastAPI(dependencies=[Depends(staff_only)])
    tasks: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.
    running: dict[UUID, Agent] = {}  # Between runs, a chat is only its session file.

    async def respond(chat: UUID, start: Callable[[Agent], Awaitable[object]]) -> StreamingResponse:
        if chat in running:
            raise HTTPException(409, "this chat has a run under way")
        agent = running[chat] = make_agent(chat)
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        agent.subscribe(lambda _, event: events.put_nowait(event))

        async def run() -> None:
            try:
                async with agent:
                    with contextlib.suppress(RunError):  # The events have told of it.
                        await start(agent)
            finally:
                del running[chat]
                events.put_nowait(None)

        async def relay(event: Event | None) -> AsyncIterator[str]:
            while event:
                yield f"data: {json.dumps(to_json(event))}\n\n"
                event = await events.get()

        tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(tasks.discard)
        if (first := await events.get()) is None:
            try:
                await task
            except RhoError as refusal:
                raise HTTPException(409, str(refusal)) from None
        return StreamingResponse(relay(first), media_type="text/event-stream")

    def under_way(chat: UUID) -> Agent:
        if chat not in running or running[chat].phase == "idle":
            raise HTTPException(409, "this chat has no run under way")
        return running[chat]

    @app.post("/chats/{chat}/messages")
    async def send(chat: UUID, text: Text) -> StreamingResponse:
        return await respond(chat, lambda agent: agent.run(text))

    @app.post("/chats/{chat}/approvals")
    async def decide(chat: UUID, approvals: dict[str, bool]) -> StreamingResponse:
        return await respond(chat, lambda agent: agent.resume(approvals))

    @app.post("/chats/{chat}/steer", status_code=202)
    async def steer(chat: UUID, text: Text) -> None:
        under_way(chat).steer(text)

    @app.post("/chats/{chat}/stop", status_code=202)
    async def stop(chat: UUID) -> None:
        agent = under_way(chat)
        agent.stop(after_turn=agent.phase == "tools_running")

    return app


def from_environment() -> FastAPI:
    model, folder = os.environ.get("RHO_MODEL", "anthropic:claude-sonnet-5-5"), Path("chats")
    return create_app(
        lambda chat: Agent(model, tools=[refund], session=folder / f"{chat}.jsonl"),
        os.environ["STAFF_KEY"],
    )
