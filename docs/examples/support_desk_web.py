"""The support desk in a browser: python docs/examples/support_desk_web.py

It needs the `web` extra and uvicorn, and npm the first time, to fetch @ag-ui/client for the page.
Anyone may write as the customer. To answer as the team lead or the warehouse, enter the staff key
that it prints. A real desk signs its users in, and names each session after its user too.
"""

import argparse
import os
import secrets
import subprocess
import uuid
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import Mount, Route
from support_desk import Shop, make_agent

from rho_fsm import Agent
from rho_fsm.providers import Provider
from rho_fsm.web import ag_ui

HERE = Path(__file__).resolve().parent


def create_app(
    folder: Path,
    client: Path,
    staff_key: str,
    model: str | None = None,
    provider: Provider | None = None,
) -> Starlette:
    folder.mkdir(parents=True, exist_ok=True)
    shop = Shop(folder / "shop.db")

    def agent_for(request: Request, thread_id: str) -> Agent[object]:
        name = uuid.uuid5(uuid.NAMESPACE_URL, thread_id)
        return make_agent(provider, folder / f"{name}.jsonl", model=model, shop=shop)

    def may_answer(request: Request, call: object) -> str | bool:
        given = request.headers.get("x-staff-key", "")
        return secrets.compare_digest(given.encode(), staff_key.encode()) and "staff"

    return Starlette(
        routes=[
            Route("/", lambda request: FileResponse(HERE / "support_desk_web.html")),
            Route("/client.js", lambda request: FileResponse(client, media_type="text/javascript")),
            Mount("/agent", ag_ui(agent_for, may_answer=may_answer, client_tools=False)),
        ]
    )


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
