"""The support desk in a browser: python docs/examples/support_desk_web.py

It needs the `web` extra, FastAPI and uvicorn, and npm the first time, to fetch @ag-ui/client.
Anyone may write as either customer. The inbox, at /staff, needs the staff key that it prints.
A real desk signs its users in.
"""

import argparse
import contextlib
import os
import secrets
import subprocess
import time
import uuid
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel
from support_desk import Shop, make_agent

from rho_fsm import Agent, Approve, Deny, Result, ToolOutput
from rho_fsm.answers import PendingCall
from rho_fsm.errors import RhoError, SessionLockedError
from rho_fsm.providers import Provider
from rho_fsm.web import ag_ui

HERE = Path(__file__).resolve().parent


class Shown(BaseModel):
    id: str
    name: str
    arguments: dict[str, Any]
    rules: tuple[str, ...]


class Decision(BaseModel):
    customer: str
    chat: uuid.UUID  # So that it cannot name any other file.
    shown: Shown  # As the form showed it. An approval of an older version is refused.
    approved: bool = False
    arguments: dict[str, Any] | None = None
    report: str | None = None

    def answer(self) -> Approve | Deny | ToolOutput:
        if self.report is not None:
            return ToolOutput(self.report)
        if self.approved:
            shown = PendingCall(**self.shown.model_dump())
            return Approve(self.arguments, "staff", role="lead", shown=shown)
        return Deny(by="staff")


def resumed(agent: Agent[Any], decision: Decision) -> Result[Any]:
    """The customer's page has the session for a moment each time that it loads the chat."""
    answers = {decision.shown.id: decision.answer()}
    for _ in range(50):
        with contextlib.suppress(SessionLockedError):
            return agent.resume_sync(answers)
        time.sleep(0.1)
    return agent.resume_sync(answers)


def create_app(
    folder: Path,
    client: Path,
    staff_key: str,
    model: str | None = None,
    provider: Provider | None = None,
) -> FastAPI:
    folder.mkdir(parents=True, exist_ok=True)
    app, shop = FastAPI(), Shop(folder / "shop.db")
    deciding: list[uuid.UUID] = []  # The chats in which a decision is being carried out.

    def open_chat(customer: str, chat: uuid.UUID) -> Agent[Any]:
        # The inbox lists each call with these labels, which lead back to its session.
        labels = {"customer": customer, "chat": str(chat)}
        return make_agent(provider, folder / f"{chat}.jsonl", model=model, shop=shop, labels=labels)

    # For customers. Without `may_answer`, their page can answer no call.

    def chat_of(request: Request, thread_id: str) -> tuple[str, uuid.UUID]:
        customer = request.headers.get("x-customer")  # Stands for your sign-in.
        if customer not in ("c7", "c8"):
            raise HTTPException(401, "Sign in first.")
        return customer, uuid.uuid5(uuid.NAMESPACE_URL, f"{customer}/{thread_id}")

    def customers_chat(request: Request, thread_id: str) -> Agent[Any]:
        return open_chat(*chat_of(request, thread_id))

    app.mount("/agent", ag_ui(customers_chat, client_tools=False))

    @app.get("/version")
    def version(request: Request, thread: str) -> int | None:
        """A number that changes with the conversation, or None while the staff are changing it."""
        _, chat = chat_of(request, thread)
        path = folder / f"{chat}.jsonl"
        size = path.stat().st_size if path.exists() else 0
        return None if chat in deciding else size

    # For the staff

    def staff_only(x_staff_key: Annotated[str, Header()] = "") -> None:
        if not secrets.compare_digest(x_staff_key.encode(), staff_key.encode()):
            raise HTTPException(401, "Enter the staff key.")

    @app.get("/inbox", dependencies=[Depends(staff_only)])
    def inbox() -> list[dict[str, Any]]:
        fields = ("id", "name", "arguments", "needs", "rules", "since", "labels")
        return [{name: getattr(call, name) for name in fields} for call in shop.ledger.waiting()]

    @app.post("/inbox", dependencies=[Depends(staff_only)])
    def decide(decision: Decision) -> str:
        deciding.append(decision.chat)
        try:
            agent = open_chat(decision.customer, decision.chat)
            result = resumed(agent, decision)
        except RhoError as error:
            raise HTTPException(409, str(error)) from None
        finally:
            deciding.remove(decision.chat)
        results = [e.message for e in result.entries if e.type == "message"]
        ended = (
            m.text for m in results if m.role == "toolResult" and m.call_id == decision.shown.id
        )
        return next(ended, "Recorded.")

    pages = {
        "/": HERE / "support_desk_web.html",
        "/staff": HERE / "support_desk_staff.html",
        "/style.css": HERE / "support_desk.css",
        "/client.js": client,
    }
    for address, file in pages.items():
        app.add_route(address, lambda request, file=file: FileResponse(file))
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--folder", type=Path, default="desk", help="for sessions and the shop")
    parser.add_argument("--model", help="such as anthropic:claude-sonnet-5-5")
    given = parser.parse_args()
    clients = Path(os.environ.get("RHO_WEB_CLIENTS") or given.folder / "clients").resolve()
    if not (clients / "client.js").exists():
        subprocess.run(["bash", HERE.parents[1] / ".ci" / "web-clients", clients], check=True)
    staff_key = os.environ.get("DESK_STAFF_KEY") or secrets.token_urlsafe(12)
    print(f"The staff key is {staff_key}")
    app = create_app(given.folder, clients / "client.js", staff_key, given.model)
    uvicorn.run(app, host="127.0.0.1", port=given.port)


if __name__ == "__main__":
    main()
