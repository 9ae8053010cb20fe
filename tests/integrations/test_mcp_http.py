"""MCP over HTTP as it is deployed: restarts, gateways and authentication."""

import asyncio
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

pytest.importorskip("mcp")

import httpx2
from click.testing import CliRunner
from mcp.client import oauth

from rho_fsm.cli import main as command_line
from rho_fsm.errors import ConfigError, ToolError, UnknownOutcomeError
from rho_fsm.integrations.mcp import mcp_tools
from tests.support.server import Server as ModelServer
from tests.tools.calling import acall

PAY = {"name": "pay", "inputSchema": {"type": "object"}}


class Deployment(ThreadingHTTPServer):
    """An MCP server with sessions, and its authorization server, on a loopback port."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/mcp"
        self.tools, self.sessions, self.payments = [PAY], set(), 0
        self.tokens = None  # If it is a set, a request needs one of its members.
        self.unknown_session = 404
        self.refusal = None  # A status for every request.
        self.after_paying = None  # A status or a reply in place of the result, or "hang up".


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args): ...

    def answer(self, status, body=None, **headers):
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Type": "application/json"}.items():
            self.send_header(name.replace("_", "-"), value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_DELETE(self):
        self.answer(200)

    def do_GET(self):
        origin = self.server.origin
        if "oauth-protected-resource" in self.path:
            self.answer(200, {"resource": self.server.url, "authorization_servers": [origin]})
        elif "oauth-authorization-server" in self.path:
            places = ("authorization", "token", "registration")
            metadata = {f"{place}_endpoint": f"{origin}/{place}" for place in places}
            metadata |= {"issuer": origin, "response_types_supported": ["code"]}
            self.answer(200, metadata | {"code_challenge_methods_supported": ["S256"]})
        elif self.path.startswith("/authorization"):
            asked = parse_qs(urlsplit(self.path).query)
            query = urlencode({"code": "granted", "state": asked["state"][0]})
            self.answer(302, Location=f"{asked['redirect_uri'][0]}?{query}")
        else:
            self.answer(405)

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.path == "/registration":
            self.answer(201, json.loads(body) | {"client_id": "registered"})
        elif self.path == "/token":
            server.tokens.add(token := uuid.uuid4().hex)
            self.answer(200, {"access_token": token, "token_type": "Bearer", "expires_in": 3600})
        elif server.tokens is not None and token not in server.tokens:
            self.answer(401, WWW_Authenticate='Bearer error="invalid_token"')
        elif server.refusal:
            self.answer(server.refusal)
        else:
            self.serve(json.loads(body))

    def serve(self, message):
        server, reply = self.server, {"jsonrpc": "2.0", "id": message.get("id")}
        if message["method"] == "initialize":
            server.sessions.add(session := uuid.uuid4().hex)
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
            result["serverInfo"] = {"name": "test", "version": "1"}
            self.answer(200, reply | {"result": result}, Mcp_Session_Id=session)
        elif self.headers.get("Mcp-Session-Id") not in server.sessions:
            error = {"code": -32000, "message": "No valid session ID"}
            self.answer(server.unknown_session, reply | {"error": error})
        elif "id" not in message:
            self.answer(202)
        elif message["method"] == "tools/list":
            self.answer(200, reply | {"result": {"tools": server.tools}})
        else:
            server.payments += 1
            if server.after_paying is None:
                self.answer(200, reply | {"result": {"content": [{"type": "text", "text": "ok"}]}})
            elif isinstance(server.after_paying, dict):
                self.answer(200, reply | server.after_paying)
            elif server.after_paying != "hang up":
                self.answer(server.after_paying)


@pytest.fixture
def server():
    with Deployment() as deployment:
        threading.Thread(target=deployment.serve_forever, args=[0.01], daemon=True).start()
        yield deployment
        deployment.shutdown()


def using(server, work, **options):
    async def main():
        async with mcp_tools(server.url, **options) as tools:
            return await work(tools)

    return asyncio.run(asyncio.wait_for(main(), 30))


async def pay(tools):
    return await acall(tools[0])


@pytest.mark.parametrize("status", [404, 400])
def test_after_a_restart_calls_share_one_new_session_and_each_runs_once(server, status):
    server.unknown_session = status

    async def work(tools):
        server.sessions.clear()
        return await asyncio.gather(*(pay(tools) for _ in range(4)))

    assert [output.text for output in using(server, work)] == ["ok"] * 4
    assert (server.payments, len(server.sessions)) == (4, 1)


def test_a_restarted_servers_new_tools_are_told_without_the_faulty_one(server, caplog):
    async def work(tools):
        told = asyncio.Queue()
        tools.subscribe(told.put_nowait)
        faulty = {"name": "odd", "inputSchema": {"type": "object", "anyOf": 3}}
        server.sessions.clear()
        server.tools = [PAY, faulty, PAY | {"name": "refund"}]
        await pay(tools)
        return await told.get()

    tools = using(server, work, needs_approval=True)
    assert [(made.name, made.needs_approval) for made in tools] == [("pay", True), ("refund", True)]
    assert "is left out" in caplog.text


@pytest.mark.parametrize("ending", ["hang up", 200, 202, 303, 408, 500, 502, 504])
def test_a_call_that_may_have_run_raises_and_is_not_sent_again(server, ending):
    async def work(tools):
        server.after_paying = ending
        with pytest.raises(UnknownOutcomeError, match="gave no result") as caught:
            await pay(tools)
        assert server.payments == 1
        assert ending not in (408, 500, 502, 504) or f"HTTP {ending}" in str(caught.value)
        server.after_paying = None
        assert (await pay(tools)).text == "ok"

    using(server, work)


@pytest.mark.parametrize("status", [401, 403, 404, 405, 429])
def test_a_refusal_gives_its_status_when_connecting_and_when_calling(server, status):
    async def work(tools):
        server.refusal = status
        with pytest.raises(ToolError, match=f"HTTP {status}"):
            await pay(tools)
        server.refusal = None
        assert (await pay(tools)).text == "ok"

    using(server, work)
    server.refusal = status
    with pytest.raises(ConfigError, match=f"cannot connect.*HTTP {status}"):
        using(server, pay)


def test_a_token_goes_as_a_header_or_as_auth_and_no_error_shows_it(server):
    server.tokens = {"secret"}
    assert using(server, pay, headers={"Authorization": "Bearer secret\n"}).text == "ok"
    assert using(server, pay, auth=oauth.BearerAuth("secret")).text == "ok"
    for options in (
        {"auth": "secret"},
        {"auth": oauth.BearerAuth("secret2")},
        {"headers": {"Authorization": "secret\nHost: other"}},
        {"headers": {"Authorization: secret": ""}},
    ):
        with pytest.raises(ConfigError) as caught:
            using(server, pay, **options)
        assert "secret" not in str(caught.value)


QUOTED = "GET https://bank?key=in-the-url failed for in-a-header"


@pytest.mark.parametrize(
    "reply",
    [
        {"error": {"code": -32603, "message": QUOTED}},
        {"result": {"isError": True, "content": [{"type": "text", "text": QUOTED}]}},
    ],
)
def test_a_servers_error_does_not_give_the_model_our_keys(server, reply):
    server.after_paying, server.url = reply, f"{server.url}?key=in-the-url"
    with pytest.raises(UnknownOutcomeError, match=r"\[hidden\] failed for \[hidden\]"):
        using(server, pay, headers={"Authorization": "Bearer in-a-header"})


def test_an_oauth_token_that_ends_in_mid_run_is_renewed(server):
    server.tokens = set()
    auth = oauth.ClientCredentialsAuth(
        server.url, issuer=server.origin, client_id="me", client_secret="secret", scopes=[]
    )

    async def work(tools):
        await pay(tools)
        server.tokens.clear()
        return await pay(tools)

    assert (using(server, work, auth=auth).text, server.payments) == ("ok", 2)


def run_command(*arguments):
    with ModelServer("Hello.") as model:
        words = ["run", "hi", "--base-url", model.base_url(), *arguments]
        return CliRunner().invoke(command_line, words)


def test_the_command_line_signs_in_through_the_browser(server, monkeypatch):
    server.tokens, visits, real = set(), [], oauth.BrowserAuth

    async def visit(url):
        async with httpx2.AsyncClient(follow_redirects=True) as browser:
            await browser.get(url)

    async def open_url(url):
        visits.append(asyncio.create_task(visit(url)))

    monkeypatch.setattr(oauth, "BrowserAuth", lambda name: real(name, open_url=open_url))
    assert run_command("--mcp", server.url, "--mcp-oauth").exit_code == 0
    assert (len(visits), len(server.tokens)) == (1, 1)


def test_a_header_from_the_command_line_goes_to_its_own_server_only(server, monkeypatch):
    server.tokens, header = {"secret"}, "Authorization: Bearer ${TOKEN}"
    monkeypatch.setenv("TOKEN", "secret")
    assert run_command("--mcp", server.url, "--mcp-header", header).exit_code == 0
    both = ["--mcp", server.url, "--mcp", f"{server.url}?other"]
    for arguments, message in [
        ([*both, "--mcp-header", f"{server.url} {header}"], "HTTP 401"),
        ([*both, "--mcp-header", header], "which server"),
        ([*both, "--mcp-header", f"{server.origin} {header}"], "no --mcp gives"),
        (["--mcp", server.url, "--mcp-header", "Bearer secret"], "with a colon"),
        (["--mcp", server.url, "--mcp-header", "A: ${NOT_SET}"], "NOT_SET, which is not set"),
        (["--mcp-header", header], "goes with --mcp URL"),
        (["--mcp-oauth"], "goes with --mcp URL"),
    ]:
        result = run_command(*arguments)
        assert (result.exit_code, message in result.output) == (2, True)
        assert "secret" not in result.output
    assert len(server.sessions) == 2
