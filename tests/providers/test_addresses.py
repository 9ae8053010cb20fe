"""Where a request goes and with which key, by prefix, environment and cloud."""

import json
import subprocess
import sys

import httpx
import pytest

from rho_fsm import Agent
from rho_fsm.errors import ConfigError, MissingExtraError
from rho_fsm.providers import Azure, Bedrock, OpenAIChat, Vertex, _http
from rho_fsm.providers._registry import resolve
from tests.providers.cloud_rig import Transport, answer, aws_frame
from tests.providers.rig import ask, request, sent
from tests.support.server import Say

GOOGLE = "https://aiplatform.googleapis.com/v1/projects/shop/locations/global"


@pytest.fixture
def through(monkeypatch):
    """The request that a model's name leads to. Every adapter gets a mock transport."""
    transport, connect = Transport(), _http.Channel.__init__

    def mocked(channel, endpoint, client, proxied):
        connect(channel, endpoint, transport.client, proxied)

    def send(model, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        provider, name = resolve(model)
        assert ask(provider, request(model=name, session_id="id")).reply
        return transport.requests[-1]

    monkeypatch.setattr(_http.Channel, "__init__", mocked)
    return send


@pytest.mark.parametrize(
    ("prefix", "variable", "value", "url"),
    [
        ("openai", "OPENAI_BASE_URL", "https://gw.test/v1/", "https://gw.test/v1/responses"),
        ("openai", "OPENAI_BASE_URL", " ", "https://api.openai.com/v1/responses"),
        ("anthropic", "ANTHROPIC_BASE_URL", "https://gw.test/a", "https://gw.test/a/v1/messages"),
        ("groq", "GROQ_BASE_URL", "https://gw.test", "https://gw.test/openai/v1/chat/completions"),
        ("groq", "OPENAI_BASE_URL", "https://gw.test", "https://api.groq.com/openai/v1/chat/"),
        ("ollama", "OLLAMA_HOST", "gpu.test", "http://gpu.test:11434/v1/chat/"),
        ("ollama", "OLLAMA_HOST", "gpu.test:81", "http://gpu.test:81/v1/chat/"),
        ("ollama", "OLLAMA_HOST", ":81", "http://localhost:81/v1/chat/"),
        ("ollama", "OLLAMA_HOST", "[::1]", "http://[::1]:11434/v1/chat/"),
        ("ollama", "OLLAMA_HOST", "https://gpu.test/a/", "https://gpu.test/a/v1/chat/"),
        ("ollama", "OLLAMA_BASE_URL", "http://gpu.test:81/v1", "http://gpu.test:81/v1/chat/"),
    ],
)
def test_the_environment_moves_a_vendor_and_its_key(through, prefix, variable, value, url):
    seen = through(f"{prefix}:m", **{variable: value, f"{prefix.upper()}_API_KEY": "the-key"})
    assert str(seen.url).startswith(url) and "the-key" in str(seen.headers.raw)


def test_other_variables_of_the_sdks_are_read(through):
    assert through("gemini:m", GOOGLE_API_KEY="g").headers["x-goog-api-key"] == "g"
    assert through("gemini:m", GEMINI_API_KEY="own").headers["x-goog-api-key"] == "own"
    custom = "X-Team: a\nX-Route: b:c"
    headers = through(
        "anthropic:m", ANTHROPIC_AUTH_TOKEN="t", ANTHROPIC_CUSTOM_HEADERS=custom
    ).headers
    assert (headers["authorization"], headers["x-route"]) == ("Bearer t", "b:c")
    assert "x-api-key" not in headers
    headers = through("openai:m", OPENAI_API_KEY="k", OPENAI_PROJECT_ID="p").headers
    assert headers["openai-project"] == "p"


def test_a_gateway_is_named_in_errors_and_a_bad_one_by_its_variable(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gw.test/v1")
    provider = OpenAIChat(client=Transport(lambda _: httpx.Response(500)).client)
    assert str(ask(provider).error).startswith("openai at gw.test:443/v1: HTTP 500")
    monkeypatch.setenv("OPENAI_BASE_URL", "gw.test")
    with pytest.raises(ConfigError, match="OPENAI_BASE_URL must be an http"):
        OpenAIChat()


@pytest.mark.parametrize(
    ("host", "name", "key"),
    [
        ("eu.api.openai.com", "openai", "Bearer openai"),
        ("shop.openai.azure.com", "azure", None),
        ("shop.services.ai.azure.com", "azure", None),
        ("eu.api.openai.com.gw.test", "eu.api.openai.com.gw.test:443/v1", None),
    ],
)
def test_openais_other_hosts_get_its_dialect(host, name, key, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure")
    transport = Transport()
    provider = OpenAIChat(base_url=f"https://{host}/v1", client=transport.client)
    ask(provider, request(max_output_tokens=9))
    assert (provider.name, transport.sent("authorization")) == (name, [key])
    assert (b"max_completion_tokens" in transport.requests[0].content) == ("test" not in host)


def test_a_session_is_kept_on_the_machine_with_its_cache(through):
    assert through("openrouter:m", OPENROUTER_API_KEY="k").headers["x-session-id"] == "id"
    assert through("mistral:m", MISTRAL_API_KEY="k").headers["x-affinity"] == "id"


def test_a_session_id_that_cannot_be_a_header_does_not_fail_the_call():
    assert sent("chat", request(session_id="é\n"), base_url="https://openrouter.ai/api/v1")


@pytest.mark.parametrize(
    "path", ["", "/", "/openai/v1/", "/openai/deployments/a?api-version=1", "/api/projects/p"]
)
def test_azures_address_may_be_any_that_its_portal_shows(through, path):
    address = f"https://shop.openai.azure.com{path}"
    seen = through("azure:prod", AZURE_OPENAI_ENDPOINT=address, AZURE_OPENAI_API_KEY="k")
    assert seen.url == "https://shop.openai.azure.com/openai/v1/responses"


def test_open_models_on_bedrock_use_chat(through):
    seen = through("bedrock:qwen.qwen3", AWS_REGION="us-east-1", AWS_BEARER_TOKEN_BEDROCK="k")
    assert seen.url == "https://bedrock-mantle.us-east-1.api.aws/v1/chat/completions"


def test_gemini_on_vertex_can_still_be_asked_over_chat():
    transport = Transport()
    vertex = Vertex(
        project="shop", location="global", api_key="t", api="chat", client=transport.client
    )
    ask(vertex, request(model="gemini-3-pro"))
    assert transport.requests[0].url == f"{GOOGLE}/endpoints/openapi/chat/completions"
    assert json.loads(transport.requests[0].content)["model"] == "google/gemini-3-pro"


def test_a_reply_is_stored_with_the_protocol_of_its_model():
    azure = Azure(base_url="https://shop.openai.azure.com", api_key="k", client=Transport().client)
    for model, api in [("gpt-5.5", "openai-responses"), ("claude-opus-5", "anthropic-messages")]:
        agent = Agent(model, provider=azure)
        agent.run_sync("Hello")
        reply = agent.entries[-1].message
        assert (reply.provider, reply.api, reply.text) == ("azure", api, "ok")


def runtime(*script):
    pytest.importorskip("botocore")
    transport = Transport(*script)
    provider = Bedrock(region="us-east-1", api_key="k", client=transport.client)
    return ask(provider, request(model="us.anthropic.claude-haiku-4-5-20251001-v1:0")), transport


def test_bedrocks_binary_stream_is_read_a_byte_at_a_time():
    async def trickle(data):
        for at in range(len(data)):
            yield data[at : at + 1]

    outcome, transport = runtime(
        lambda seen: httpx.Response(200, content=trickle(answer(seen.url.path, Say(["a", "b"]))))
    )
    assert outcome.reply and outcome.said("text") == "ab"
    assert json.loads(transport.requests[0].content)["anthropic_version"] == "bedrock-2023-05-31"


def exception(kind, message):
    return aws_frame({"message": message}, message_type="exception", exception_type=kind)


@pytest.mark.parametrize(
    ("body", "kind", "cause"),
    [
        (exception("throttlingException", "Too many tokens"), "transient", "Too many tokens"),
        (exception("modelStreamErrorException", "Try again"), "transient", "Try again"),
        (exception("validationException", "Bad field"), "fatal", "Bad field"),
        (exception("validationException", "Input is too long"), "overflow", "too long"),
        (exception("validationException", "Cut short")[:-1], "transient", "ended before"),
        (b"<html>A proxy's page</html>", "transient", "garbled"),
    ],
    ids=range(6),
)
def test_failures_in_bedrocks_binary_stream_are_sorted(body, kind, cause):
    error = runtime(lambda _: httpx.Response(200, content=body))[0].error
    assert error.kind == kind and cause in str(error)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Agent("azure:m"), "set AZURE_OPENAI_ENDPOINT"),
        (lambda: Agent("vertex:m"), "set GOOGLE_CLOUD_PROJECT"),
        (lambda: Vertex(project="p").api_for("m"), "set GOOGLE_CLOUD_LOCATION"),
        (lambda: Vertex(project="p", location="gw.test/").api_for("m"), "location must be"),
        (lambda: Bedrock(region="US East (Ohio)"), "region must be"),
        (lambda: Bedrock(endpoint="https://gw.test"), "'mantle' or 'runtime'"),
        (lambda: Azure(api="messages"), "one of chat, responses, anthropic"),
        (lambda: Azure(credentials="a key"), "is api_key"),
        (lambda: Azure(api_key="k", credentials=object()), "not both"),
    ],
)
def test_a_missing_or_bad_setting_of_a_cloud_is_named(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


def test_bedrocks_region_may_come_from_the_profile(through, tmp_path):
    pytest.importorskip("botocore")
    with pytest.raises(ConfigError, match="set AWS_REGION"):
        Bedrock()
    (config := tmp_path / "config").write_text("[default]\nregion = eu-north-1\n")
    seen = through("bedrock:m", AWS_CONFIG_FILE=str(config), AWS_BEARER_TOKEN_BEDROCK="k")
    assert seen.url.host == "bedrock-mantle.eu-north-1.api.aws"


def test_a_cloud_without_its_library_names_the_extra(monkeypatch):
    for library in ("azure.identity", "botocore", "google.auth"):
        monkeypatch.setitem(sys.modules, library, None)
    clouds = (
        Azure(base_url="https://a.test"),
        Bedrock(region="a"),
        Vertex(project="p", location="a"),
    )
    for cloud in clouds:
        with pytest.raises(MissingExtraError, match=rf"\[{cloud.name}\]"):
            cloud.api_for("m")


def test_importing_the_providers_loads_no_clouds_library():
    program = "import sys; from rho_fsm.providers import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {*loaded} & {"azure", "botocore", "google.auth", "requests"}


def test_a_client_of_another_library_is_refused_with_what_to_do():
    other = type("AsyncClient", (), {"__module__": "httpx2"})
    with pytest.raises(ConfigError, match=r"not httpx2\.AsyncClient: make an httpx\.AsyncClient"):
        OpenAIChat(api_key="k", client=other())


@pytest.mark.parametrize(
    ("proxy", "advice"),
    [("socks5://proxy.test", r"httpx\[socks\]"), ("socks4://proxy.test", "socks5://")],
)
def test_a_proxy_that_cannot_be_used_is_refused_with_what_to_do(proxy, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("https_proxy", proxy)
    with pytest.raises(ConfigError, match=advice):
        OpenAIChat(base_url="https://model.test")
    assert ask(OpenAIChat(base_url="https://model.test", client=Transport().client)).reply
