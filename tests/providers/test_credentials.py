"""Keys that are functions, and the clouds' credentials. No test runs a default chain."""

import asyncio
import datetime
import threading

import httpx
import pytest

from rho_fsm import Agent, Policy, to_json
from rho_fsm.providers import Azure, Bedrock, OpenAIChat, Vertex
from tests.providers.cloud_rig import AzureCredential, Transport, signed_scope
from tests.providers.rig import ask, collect, every_api, request
from tests.support.server import Call, Say, adapter

AZURE = "https://shop.openai.azure.com"
PLACE = {"project": "shop", "location": "global"}
CLAUDE = "claude-sonnet-5-5"


def numbered_keys():
    keys = (f"s3cret-{number}" for number in range(1, 99))
    return lambda: next(keys)


def google_credentials():
    class Numbered(pytest.importorskip("google.auth.credentials").Credentials):
        next_key = staticmethod(numbered_keys())

        def refresh(self, request):
            self.token, self.expiry = self.next_key(), datetime.datetime.max

    return Numbered()


def aws_credentials(expired):
    """botocore's own refreshable credentials, on a clock that jumps once `expired` has an item."""
    next_key, start = numbered_keys(), datetime.datetime.now(datetime.UTC)

    def now():
        return start + datetime.timedelta(hours=2 * len(expired))

    def fetch():
        expiry = (now() + datetime.timedelta(hours=1)).isoformat()
        keys = {"access_key": "AKID", "secret_key": "s3cret-key", "token": next_key()}
        return keys | {"expiry_time": expiry}

    library = pytest.importorskip("botocore.credentials")
    return library.DeferredRefreshableCredentials(fetch, "test", now)


def run_across(expire, provider, transport):
    """A run of two model calls, with `expire` called by a tool between them."""

    def wait() -> str:
        expire()
        return "An hour has passed."

    transport.script = [Say(calls=[Call("wait")]), Say("done")]
    assert Agent(CLAUDE, provider=provider, tools=[wait]).run_sync("Go.").text == "done"


def echo_headers(status):
    return lambda sent: httpx.Response(status, json={"message": f"expired: {sent.headers.raw}"})


@every_api
@pytest.mark.parametrize("form", ["sync", "async", "returns an awaitable"])
def test_a_key_may_be_a_function_that_is_asked_each_time(api, form):
    next_key, transport = numbered_keys(), Transport()

    async def later():
        return next_key()

    function = {"sync": next_key, "async": later}.get(form, lambda: later())
    provider = adapter(api)(api_key=function, client=transport.client)
    assert ask(provider).reply and ask(provider).reply
    header, prefix = ("x-api-key", "") if api == "anthropic" else ("authorization", "Bearer ")
    assert transport.sent(header) == [f"{prefix}s3cret-1", f"{prefix}s3cret-2"]


@pytest.mark.parametrize("source", ["function", "azure", "google", "aws"])
def test_fetching_a_key_does_not_block_the_loop(source):
    started, released, client = threading.Event(), threading.Event(), Transport().client

    def held(function):
        def wait_then_call(*arguments):
            started.set()
            assert released.wait(10)
            return function(*arguments)

        return wait_then_call

    if source == "function":
        provider = OpenAIChat(api_key=held(numbered_keys()), client=client)
    elif source == "azure":
        given = AzureCredential()
        given.get_token = held(given.get_token)
        provider = Azure(base_url=AZURE, credentials=given, client=client)
    elif source == "google":
        given = google_credentials()
        given.refresh = held(given.refresh)
        provider = Vertex(**PLACE, credentials=given, client=client)
    else:
        given = aws_credentials([])
        given.get_frozen_credentials = held(given.get_frozen_credentials)
        provider = Bedrock(region="us-east-1", credentials=given, client=client)

    async def release_from_the_loop():
        call = asyncio.create_task(collect(provider))
        await asyncio.to_thread(started.wait, 10)
        released.set()
        assert (await call).reply

    asyncio.run(release_from_the_loop())


@pytest.mark.parametrize("is_async", [False, True])
def test_an_azure_token_is_kept_until_it_is_about_to_expire(is_async):
    given, transport = AzureCredential(60), Transport()

    class Async:
        async def get_token(self, scope):
            return given.get_token(scope)

    credentials = Async() if is_async else given
    provider = Azure(base_url=AZURE, credentials=credentials, client=transport.client)
    run_across(lambda: None, provider, transport)
    ask(provider, request(model=CLAUDE))
    assert transport.sent("authorization") == [f"Bearer s3cret-{n}" for n in (1, 2, 2)]
    assert given.scopes == ["https://ai.azure.com/.default"] * 2


def test_a_google_token_that_expires_in_mid_run_is_renewed():
    given, transport = google_credentials(), Transport()
    provider = Vertex(**PLACE, credentials=given, client=transport.client)
    run_across(lambda: setattr(given, "expiry", datetime.datetime(2020, 1, 1)), provider, transport)
    ask(provider, request(model=CLAUDE))
    assert transport.sent("authorization") == [f"Bearer s3cret-{n}" for n in (1, 2, 2)]


def test_aws_credentials_that_expire_in_mid_run_are_renewed():
    expired, transport = [], Transport()
    given = aws_credentials(expired)
    provider = Bedrock(region="us-east-1", credentials=given, client=transport.client)
    run_across(lambda: expired.append(True), provider, transport)
    assert transport.sent("x-amz-security-token") == ["s3cret-1", "s3cret-2"]
    assert signed_scope(transport.requests[1], "s3cret-key")[1:] == ("us-east-1", "bedrock-mantle")


def test_many_sessions_at_once_fetch_one_token():
    given = AzureCredential()
    provider = Azure(base_url=AZURE, credentials=given, client=Transport().client)

    async def crowd():
        return await asyncio.gather(*[collect(provider) for _ in range(20)])

    assert all(outcome.reply for outcome in asyncio.run(crowd())) and len(given.scopes) == 1


PROVIDERS = {
    "function": lambda client: OpenAIChat(api_key=numbered_keys(), client=client),
    "azure": lambda client: Azure(base_url=AZURE, credentials=AzureCredential(), client=client),
    "vertex": lambda client: Vertex(**PLACE, credentials=google_credentials(), client=client),
    "bedrock": lambda client: Bedrock(
        region="us-1", credentials=aws_credentials([]), client=client
    ),
    "azure key": lambda client: Azure(base_url=AZURE, api_key="s3cret-1", client=client),
}


@pytest.mark.parametrize("name", ["function", "azure", "vertex"])
def test_a_token_that_the_server_refuses_is_renewed_once(name):
    transport = Transport(echo_headers(401), Say("ok"), *[echo_headers(401)] * 3)
    provider = PROVIDERS[name](transport.client)
    assert ask(provider).reply
    assert transport.sent("authorization") == ["Bearer s3cret-1", "Bearer s3cret-2"]
    assert (ask(provider).error.kind, len(transport.requests)) == ("fatal", 4)


@pytest.mark.parametrize("name", PROVIDERS)
def test_an_echoed_key_reaches_no_error_event_journal_or_session(name, tmp_path):
    transport = Transport(echo_headers(500), echo_headers(403), echo_headers(403))
    files = {"session": tmp_path / "session.jsonl", "journal": tmp_path / "journal.jsonl"}
    provider = PROVIDERS[name](transport.client)
    agent = Agent(CLAUDE, provider=provider, policy=Policy(retry_base=0), **files)

    async def events():
        return [to_json(event) async for event in agent.stream("Go.")]

    for record in (str(asyncio.run(events())), *[path.read_text() for path in files.values()]):
        assert "[redacted]" in record and "s3cret" not in record
    assert "s3cret" in str(transport.requests[0].headers.raw) and "s3cret" not in repr(provider)


@pytest.mark.parametrize(
    ("outcome", "kind", "cause"),
    [
        (KeyError("s3cret"), "fatal", "raised KeyError"),
        (httpx.ConnectError("s3cret"), "transient", "raised ConnectError"),
        (TimeoutError("s3cret"), "transient", "raised TimeoutError"),
        (None, "fatal", "must be a string, not NoneType"),
        (" ", "fatal", "is empty"),
        ("s3cret\r\nx: y", "fatal", "line break"),
    ],
)
def test_a_failing_key_function_is_named_and_nothing_is_sent(outcome, kind, cause):
    def key():
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    transport = Transport()
    error = ask(OpenAIChat(api_key=key, client=transport.client)).error
    assert (error.kind, error.__context__, transport.requests) == (kind, None, [])
    assert cause in str(error) and "s3cret" not in str(error)


def test_without_credentials_each_cloud_asks_its_library(monkeypatch):
    identity, google = pytest.importorskip("azure.identity"), pytest.importorskip("google.auth")
    session = pytest.importorskip("botocore.session").Session
    found = [None, aws_credentials([])]
    monkeypatch.setattr(identity, "DefaultAzureCredential", AzureCredential)
    monkeypatch.setattr(google, "default", lambda scopes: (google_credentials(), None))
    monkeypatch.setattr(session, "get_credentials", lambda self: found.pop(0))
    transport = Transport()
    bedrock = Bedrock(region="us-east-1", client=transport.client)
    assert "set aws_profile" in str(ask(bedrock).error).lower()
    assert ask(bedrock).reply
    assert ask(Azure(base_url=AZURE, client=transport.client)).reply
    assert ask(Vertex(**PLACE, client=transport.client)).reply
    assert all("s3cret-1" in str(sent.headers.raw) for sent in transport.requests)
