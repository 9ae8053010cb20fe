"""A vendor's own SDK and our adapter send the same call to a mock transport, and must agree."""

import asyncio
import json
import re
import typing

import pytest

from rho_fsm.messages import File, Image, ToolCall
from rho_fsm.providers import Anthropic, Azure, Bedrock, Gemini, OpenAIResponses, ToolSpec, Vertex
from rho_fsm.tools import code_execution, web_search
from tests.providers.cloud_rig import AzureCredential, Transport, signed_scope
from tests.providers.rig import ask, assistant, play, request, result, sent, user

pytestmark = pytest.mark.slow  # The SDKs take seconds to import.

SCHEMA = {"type": "object", "properties": {}}
FUNCTION = {"name": "f", "description": "Does f.", "parameters": SCHEMA}
CACHED = {"cache_control": {"type": "ephemeral"}}
AZURE = "https://shop.openai.azure.com"
AWS_KEYS = {"aws_access_key": "AKID", "aws_secret_key": "secret", "aws_session_token": "session"}


@pytest.fixture
def anthropic():
    return pytest.importorskip("anthropic")


@pytest.fixture
def openai():
    return pytest.importorskip("openai")


@pytest.fixture
def aws():
    pytest.importorskip("boto3")
    return pytest.importorskip("botocore.credentials").Credentials("AKID", "secret", "session")


@pytest.fixture
def google():
    return pytest.importorskip("google.oauth2.credentials").Credentials("token")


def messages(client, model):
    return client.messages.create(
        model=model,
        stream=True,
        max_tokens=500,
        system=[{"type": "text", "text": "Be brief."} | CACHED],
        tools=[{"name": "f", "description": "Does f.", "input_schema": SCHEMA} | CACHED],
        messages=[{"role": "user", "content": [{"type": "text", "text": "hi"} | CACHED]}],
    )


def responses(client, model):
    return client.responses.create(
        model=model,
        stream=True,
        store=False,
        max_output_tokens=500,
        include=["reasoning.encrypted_content"],
        instructions="Be brief.",
        tools=[{"type": "function", "strict": False} | FUNCTION],
        input=[{"role": "user", "content": [{"type": "input_text", "text": "hi"}]}],
    )


def chat(client, model):
    return client.chat.completions.create(
        model=model,
        stream=True,
        stream_options={"include_usage": True},
        max_tokens=500,
        tools=[{"type": "function", "function": FUNCTION}],
        messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
    )


def both(call, model, sdk_class, sdk_options, our_class, our_options):
    """The SDK's request and ours, whose addresses and bodies agree."""
    theirs, ours = Transport(library=pytest.importorskip("httpx2")), Transport()

    async def through_the_sdk():
        stream = await call(sdk_class(http_client=theirs.client, **sdk_options), model)
        assert [event async for event in stream]  # So the mock's answer is one that it can read.

    asyncio.run(through_the_sdk())
    tools = (ToolSpec("f", "Does f.", SCHEMA),)
    asked = request(model=model, system="Be brief.", tools=tools, max_output_tokens=500)
    assert ask(our_class(client=ours.client, **our_options), asked).said("text") == "ok"
    (expected,), (actual,) = theirs.requests, ours.requests
    # The SDK's Azure client insists on a version, which the v1 API does not need.
    assert str(actual.url) == str(expected.url).removesuffix("?api-version=v1")
    assert json.loads(actual.content) == json.loads(expected.content)
    return expected, actual


def authentication(http_request):
    names = ("authorization", "api-key", "x-api-key", "x-goog-api-key", "x-amz-security-token")
    return {name: http_request.headers[name] for name in names if name in http_request.headers}


def agree(*arguments):
    expected, actual = both(*arguments)
    assert authentication(actual) == authentication(expected) != {}


def agree_when_signed(*arguments):
    expected, actual = both(*arguments)
    assert signed_scope(actual, "secret") == signed_scope(expected, "secret")
    assert actual.headers["x-amz-security-token"] == expected.headers["x-amz-security-token"]


@pytest.mark.parametrize(("call", "model"), [(responses, "gpt-5.5"), (chat, "DeepSeek-V3")])
def test_azure_with_entra(openai, call, model):
    theirs = {"base_url": f"{AZURE}/openai/v1/", "api_key": "s3cret-1"}
    ours = {"base_url": AZURE, "credentials": AzureCredential()}
    agree(call, model, openai.AsyncOpenAI, theirs, Azure, ours)


@pytest.mark.parametrize("variable", ["AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"])
def test_azure_with_the_environments_key(openai, variable, monkeypatch):
    monkeypatch.setenv(variable, "key")
    theirs = {"base_url": f"{AZURE}/openai/v1/", "api_version": "v1"}
    agree(responses, "gpt-5.5", openai.AsyncAzureOpenAI, theirs, Azure, {"base_url": AZURE})


def test_claude_on_azure(anthropic, monkeypatch):
    sdk, model = anthropic.AsyncAnthropicFoundry, "claude-sonnet-5-5"
    theirs = {"resource": "shop", "azure_ad_token_provider": lambda: "s3cret-1"}
    agree(
        messages, model, sdk, theirs, Azure, {"base_url": AZURE, "credentials": AzureCredential()}
    )
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_RESOURCE", "shop")
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_API_KEY", "key")
    agree(messages, model, sdk, {}, Azure, {})


@pytest.mark.parametrize(
    ("sdk", "model"),
    [
        ("AsyncAnthropicBedrockMantle", "anthropic.claude-sonnet-5-5"),
        ("AsyncAnthropicBedrock", "global.anthropic.claude-sonnet-5-5"),
        ("AsyncAnthropicBedrock", "arn:aws:bedrock:eu-west-1:1:inference-profile/claude-opus-5"),
    ],
)
def test_claude_on_bedrock(anthropic, aws, sdk, model, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    sdk = getattr(anthropic, sdk)
    agree_when_signed(messages, model, sdk, AWS_KEYS, Bedrock, {"credentials": aws})
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "key")
    agree(messages, model, sdk, {}, Bedrock, {})


@pytest.mark.parametrize(
    ("endpoint", "model"), [("mantle", "openai.gpt-5.5"), ("runtime", "us.openai.gpt-5.5")]
)
def test_gpt_on_bedrock(openai, aws, endpoint, model):
    provider = pytest.importorskip("openai.providers").bedrock(
        endpoint=endpoint, region="us-east-2", credential_provider=lambda: aws
    )
    ours = {"region": "us-east-2", "credentials": aws}
    agree_when_signed(responses, model, openai.AsyncOpenAI, {"provider": provider}, Bedrock, ours)


@pytest.mark.parametrize("location", ["global", "eu", "us-east5"])
def test_claude_on_vertex(anthropic, google, location):
    theirs = {"project_id": "shop", "region": location, "credentials": google}
    ours = {"project": "shop", "location": location, "credentials": google}
    for model in ("claude-sonnet-5-5", "claude-opus-5@20260101"):
        agree(messages, model, anthropic.AsyncAnthropicVertex, theirs, Vertex, ours)


def test_gpt_on_vertex(openai, google):
    place = {"project": "shop", "location": "global"}
    provider = pytest.importorskip("openai.providers").vertex(
        **place, token_provider=lambda: "token"
    )
    ours = place | {"credentials": google}
    agree(responses, "gpt-5.5", openai.AsyncOpenAI, {"provider": provider}, Vertex, ours)


@pytest.mark.parametrize("location", [None, "global", "eu", "us-east5"])
def test_gemini_on_its_own_api_and_on_vertex(google, location):
    genai = pytest.importorskip("google.genai")
    theirs, ours, model = Transport(), Transport(), "gemini-3-flash-preview"
    http = {"httpx_async_client": theirs.client}
    if location:
        place = {"project": "shop", "location": location, "credentials": google}
        client = genai.Client(vertexai=True, http_options=http, **place)
        provider = Vertex(client=ours.client, **place)
    else:
        client = genai.Client(api_key="key", http_options=http | {"api_version": "v1beta"})
        provider = Gemini(api_key="key", client=ours.client)
    declared = {"name": "f", "description": "Does f.", "parameters_json_schema": SCHEMA}
    choice = {"function_calling_config": {"mode": "ANY"}}
    config = {
        "system_instruction": "Be brief.",
        "max_output_tokens": 500,
        "thinking_config": {"include_thoughts": True, "thinking_level": "LOW"},
        "tools": [
            {"google_search": {}},
            {"code_execution": {}},
            {"function_declarations": [declared]},
        ],
        "tool_config": choice
        | ({} if location else {"include_server_side_tool_invocations": True}),
    }
    pdf = {"inline_data": {"mime_type": "application/pdf", "data": b"ABC"}}
    made = {"function_call": {"name": "f", "args": {"a": 1}}}
    answered = {"name": "f", "response": {"output": "r"}, "parts": [pdf]}
    contents = [
        {"role": "user", "parts": [{"text": "hi"}, pdf]},
        {
            "role": "model",
            "parts": [made | {"thought_signature": b"skip_thought_signature_validator"}],
        },
        {"role": "user", "parts": [{"function_response": answered}]},
    ]

    async def through_the_sdk():
        call = client.aio.models.generate_content_stream
        return [
            each.text async for each in await call(model=model, contents=contents, config=config)
        ]

    assert asyncio.run(through_the_sdk()) == ["ok"]
    file = File("QUJD", "application/pdf")
    history = user("hi", file), assistant(ToolCall("c", "f", {"a": 1})), result("c", "r", file)
    asked = request(
        *history,
        model=model,
        system="Be brief.",
        tools=(ToolSpec("f", "Does f.", SCHEMA),),
        effort="low",
        max_output_tokens=500,
        hosted=(web_search().spec, code_execution().spec),
        must_call=True,
    )
    assert ask(provider, asked).said("text") == "ok"
    (expected,), (actual,) = theirs.requests, ours.requests
    assert (actual.url, authentication(actual)) == (expected.url, authentication(expected))
    assert json.loads(actual.content) == camel(json.loads(expected.content))


def camel(value):
    """Google takes a field under either of its two spellings, and its SDK mixes them."""
    if isinstance(value, dict):
        return {re.sub("_(.)", lambda m: m[1].upper(), k): camel(v) for k, v in value.items()}
    return [camel(each) for each in value] if isinstance(value, list) else value


def test_a_gateway_in_the_environment(openai, anthropic, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.test/openai/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://gateway.test/anthropic/")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
    agree(responses, "gpt-5.5", openai.AsyncOpenAI, {}, OpenAIResponses, {})
    agree(messages, "claude-sonnet-5-5", anthropic.AsyncAnthropic, {}, Anthropic, {})


def test_only_passing_codes_of_openais_sdk_are_retried(openai):
    field = openai.types.responses.ResponseError.model_fields["code"]
    retried = set()
    for code in typing.get_args(field.annotation):
        failed = {"type": "response.failed", "response": {"error": {"code": code}}}
        if play("responses", failed).error.kind == "transient":
            retried.add(code)
    assert retried == {"server_error", "rate_limit_exceeded", "vector_store_timeout"}


def test_attachments_and_replayed_calls_fit_the_sdks_types(openai, anthropic):
    from pydantic import TypeAdapter

    prompt = user(
        "Read it.", File("JVBERi0=", "application/pdf", "a.pdf"), Image("QUJD", "image/png")
    )
    asked = request(prompt, assistant(ToolCall("c", "f")), result("c", "r"))
    items = sent("responses", asked)["input"]
    pairs = [
        (sent("chat", asked)["messages"][0], openai.types.chat.ChatCompletionContentPartParam),
        (items[0], openai.types.responses.ResponseInputContentParam),
        (sent("anthropic", asked)["messages"][0], anthropic.types.ContentBlockParam),
        ({"content": [items[1]]}, openai.types.responses.ResponseFunctionToolCallParam),
    ]
    for message, kind in pairs:  # Validation drops any field that the SDK does not know.
        assert TypeAdapter(list[kind]).validate_python(message["content"]) == message["content"]
    assert items[1]["status"] == "completed"
