"""A FastAPI back end. In this folder: uvicorn web_app:from_environment --factory

POST /chats/ID/messages {"text"}           streams a run's events as server-sent events
POST /chats/ID/steer {"text"}, /stop       reach the run that is under way
POST /chats/ID/approvals {CALL_ID: bool}   goes on after a run that ended "paused"

It shows the events as they are. For CopilotKit or useChat, use `rho_fsm.web` instead.
It has no authentication: put yours in front of it.
"""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Annotated
from uuid import UUID

from fastapi import Body, FastAPI, HTTPException
from fastapi.responses import StreamingResponse

from rho_fsm import Agent, RunError, to_json, tool
from rho_fsm.errors import RhoError
from rho_fsm.events import Event

Text = Annotated[str, Body(embed=True)]


@tool(needs_approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."


def create_app(make_agent: Callable[[UUID], Agent]) -> FastAPI:
    app = FastAPI()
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
            try:
                while event:
                    yield f"data: {json.dumps(to_json(event))}\n\n"
                    event = await events.get()
            finally:
                task.cancel()  # If the client has gone, this stops the run cleanly.

        task = asyncio.create_task(run())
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
        under_way(chat).stop()

    return app


def from_environment() -> FastAPI:
    model, folder = os.environ.get("RHO_MODEL", "anthropic:claude-sonnet-5-5"), Path("chats")
    return create_app(lambda chat: Agent(model, tools=[refund], session=folder / f"{chat}.jsonl"))
