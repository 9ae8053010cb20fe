import traceback

import httpx
import pytest

from rho_fsm.errors import ConfigError
from rho_fsm.providers import Anthropic, OpenAIChat
from tests.providers.rig import answering, ask, every_api, mocked
from tests.support.server import Fail, Raw, Server, adapter

KEY = "sk-s3cret/0123456789"


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(variable, f"{KEY}\n")


def sent_request(api, **options):
    seen = []
    ask(mocked(api, answering(api, seen), **options))
    return seen[0]


@pytest.mark.parametrize(
    ("api", "url", "header", "value"),
    [
        ("chat", "https://api.openai.com/v1/chat/completions", "authorization", f"Bearer {KEY}"),
        ("responses", "https://api.openai.com/v1/responses", "authorization", f"Bearer {KEY}"),
        ("anthropic", "https://api.anthropic.com/v1/messages", "x-api-key", KEY),
    ],
)
def test_the_environments_key_goes_to_its_vendor(api, url, header, value):
    request = sent_request(api, base_url=None)
    assert (request.url, request.headers[header]) == (url, value)


@every_api
@pytest.mark.parametrize(
    "base_url",
    [
        "http://api.openai.com/v1",
        "https://api.openai.com:8443/v1",
        "https://api.anthropic.com.example.test",
        "https://api.openai.com@example.test/v1",
    ],
)
def test_it_goes_nowhere_else(api, base_url):
    assert KEY not in str(sent_request(api, base_url=base_url).headers.raw)


def test_a_missing_key_names_its_variable(monkeypatch):
    monkeypatch.delenv("GROQ_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="set GROQ_API_KEY"):
        OpenAIChat(base_url="https://api.groq.com/openai/v1")


def test_a_users_own_header_stands_in_for_the_key():
    headers = sent_request(
        "anthropic", base_url=None, headers={"Authorization": "Bearer t"}
    ).headers
    assert (headers["authorization"], "x-api-key" in headers) == ("Bearer t", False)


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": f"{KEY}\nmore"},
        {"api_key": f"{KEY}é"},
        {"api_key": KEY.encode()},
        {"api_key": ""},
        {"headers": {"x-key": f"{KEY}\r\nx: y"}},
        {"headers": {f"x: {KEY}": ""}},
        {"base_url": f"user:{KEY}@host/v1"},
        {"base_url": "localhost:8080"},
        {"base_url": "http://localhost:99999"},
        {"extra_body": {"a": object()}},
        {"extra_body": {"stream": False}},
        {"extra_body": {"n": 2}},
        {"extra_body": {"tools": {"type": "web_search"}}},
        {"client": KEY},
    ],
)
def test_a_bad_option_is_refused_without_showing_the_key(options):
    with pytest.raises(ConfigError) as caught:
        Anthropic(**options)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@every_api
def test_an_echoed_key_is_hidden(api):
    script = [
        Fail(401, f"bad key {KEY}."),
        Fail(401, "x" * 980 + KEY),
        Raw([b'data: {"error":{"message":"%s"}}\n\n' % KEY.encode()]),
        Raw([b'data: {"cut": "%s' % KEY.replace("/", r"\/").encode()]),
    ]
    with Server(*script) as server:
        provider = server.provider(api, api_key=KEY)
        for _ in script:
            error = ask(provider).error
            assert "[redacted]" in str(error)
            assert "s3cret" not in f"{error!r} {provider!r} {vars(provider)}"
            assert error.__context__ is None


def test_a_short_key_does_not_spoil_the_message():
    with Server(Fail(400, "maximum context length")) as server:
        assert "maximum context" in str(ask(server.provider(api_key="x")).error)


@every_api
def test_a_redirect_is_not_followed(api):
    seen = []

    def redirect(request):
        seen.append(request)
        return httpx.Response(307, headers={"location": "https://elsewhere.test/"})

    client = httpx.AsyncClient(transport=httpx.MockTransport(redirect), follow_redirects=True)
    error = ask(adapter(api)(client=client)).error
    assert (len(seen), error.kind, "elsewhere.test" in str(error)) == (1, "fatal", True)


def test_a_name_tells_endpoints_apart_and_holds_no_credentials():
    base_url = "https://me:s3cret@host.test/a/v1/?api-key=s3cret"
    assert OpenAIChat(base_url=base_url).name == "host.test:443/a/v1"
    assert OpenAIChat(base_url="https://API.openai.com:443/v1/").name == "openai"
    target = sent_request("chat", base_url=base_url).url.raw_path
    assert target == b"/a/v1/chat/completions?api-key=s3cret"
