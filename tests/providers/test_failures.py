import itertools
import time
from email.utils import formatdate

import httpx
import pytest

from tests.providers.rig import ask, every_api, mocked, play
from tests.support.server import Fail, Server
from tests.support.wire import chunk


def error(message="no", **fields):
    return {"error": {"message": message} | fields}


def failure(status, body, headers=None):
    content = {"content": body} if isinstance(body, bytes) else {"json": body}
    return ask(mocked("chat", lambda _: httpx.Response(status, headers=headers, **content))).error


def gemini_quota(period):
    details = [{"violations": [{"quotaId": f"Requests{period}PerProject"}]}, {"retryDelay": "7s"}]
    return [error("You exceeded your quota, check your billing", code=429, details=details)]


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        *[(status, b"<html>", "transient") for status in (408, 409, 429, 500, 503, 529)],
        *[(status, b"", "fatal") for status in (400, 401, 403, 404, 422)],
        (402, b"", "quota"),
        (429, error(type="insufficient_quota"), "quota"),
        (429, error(code="project_spend_limit_exceeded"), "quota"),
        (429, error(details={"error_code": "enforced_spend_limit_reached"}), "quota"),
        (400, error("Your credit balance is too low"), "quota"),
        (400, error("You have reached your specified API usage limits. You will regain"), "quota"),
        (400, error("You have reached your specified workspace API usage limits."), "quota"),
        (400, error("Failed to call a function", code="tool_use_failed"), "transient"),
        (400, error(code="output_parse_failed"), "transient"),
        (400, error("image size exceeds the limit of 5 MB"), "fatal"),
        (429, {"message": "Too many tokens, please wait before trying again."}, "transient"),
        (429, gemini_quota("PerMinute"), "transient"),
        (429, gemini_quota("PerDay"), "quota"),
        (413, error("Too large on tokens per minute, reduce the length of the messages"), "quota"),
        (429, error("Too many tokens, reduce the length of the messages"), "transient"),
        (413, error(type="request_too_large"), "overflow"),
        (400, error(code="context_length_exceeded"), "overflow"),
        (400, error(metadata={"raw": "prompt is too long"}), "overflow"),
        (500, error("tools param requires --jinja flag"), "fatal"),
        (500, b"[" * 50_000, "transient"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_failure_is_sorted_by_status_and_code(status, body, kind):
    assert failure(status, body).kind == kind


@pytest.mark.parametrize(
    "message",
    [
        "Your input exceeds the context window of this model",
        "This model's Maximum Context Length is 8192 tokens",
        "the model's context length is only 8 tokens",
        "input length and max_tokens exceed context limit",
        "The input token count (9) exceeds the maximum number of tokens allowed (8)",
        "Please reduce the length of the messages",
        "too large for model with 8 maximum context length",
        "request (9 tokens) exceeds the available context size",
        "prompt too long; exceeded max context length",
        "the number of tokens to keep is greater than the context length",
        "This model's maximum prompt length is 8",
        "Prompt exceeds max length",
        "decoded body exceeds 8 bytes",
        "Context Window exceeded for the given call",
        "Input length 9 exceeds the maximum allowed input length of 8 tokens",
        "prompt token count of 9 exceeds the limit of 8",
        "invalid params, context window exceeds limit",
        "Your request exceeded model token limit: 8",
        "Prompt has 9 tokens, but the configured context size is 8 tokens",
        "model_context_window_exceeded",
        "Range of input length should be [1, 8]",
        "context length exceeded",
        "too many tokens",
        "token limit exceeded",
        "Input is too long for requested model",
    ],
)
def test_an_overflow_is_known_in_every_servers_words(message):
    assert failure(400, error(message)).kind == "overflow"


@pytest.mark.parametrize(
    "body",
    [
        error("the cause"),
        [error("the cause")],
        {"error": "the cause"},
        {"object": "error", "message": {"detail": [{"msg": "the cause"}]}},
        {"detail": "the cause"},
        b"the cause",
    ],
)
def test_the_message_is_found_in_every_shape_of_body(body):
    assert str(failure(400, body)) == "mock.test:80: HTTP 400: the cause"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "864000"}, 864000),
        ({"retry-after": "9", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": formatdate(0, usegmt=True)}, 0),
        *[({"retry-after": text}, None) for text in ("soon", "nan", "inf", "-1")],
    ],
)
def test_the_wait_asked_for_is_passed_on(headers, seconds):
    assert failure(429, b"", headers).retry_after == seconds


def test_a_wait_may_be_a_date_or_in_the_body():
    date = formatdate(time.time() + 3600, usegmt=True)
    assert 3000 < failure(429, b"", {"retry-after": date}).retry_after <= 3600
    assert failure(429, gemini_quota("PerMinute")).retry_after == 7


def test_the_server_may_say_whether_to_retry():
    assert failure(500, b"", {"x-should-retry": "false"}).kind == "fatal"
    assert failure(400, b"", {"x-should-retry": "true"}).kind == "transient"


def test_an_endless_error_body_is_cut_short():
    async def endless():
        for piece in itertools.repeat(b"x" * 4096):
            yield piece

    failed = ask(mocked("chat", lambda _: httpx.Response(500, content=endless()))).error
    assert (failed.kind, len(str(failed)) < 1100) == ("transient", True)


@every_api
def test_an_adapter_does_not_retry(api):
    with Server(Fail(503), "ok") as server:
        assert ask(server.provider(api)).error.kind == "transient"
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        *[(code, "transient") for code in ("server_error", "rate_limit_exceeded")],
        *[(code, "fatal") for code in ("image_too_large", "image_too_small", "image_parse_error")],
        *[(code, "fatal") for code in ("empty_image_file", "failed_to_download_image")],
        *[(code, "fatal") for code in ("bio_policy", "misalignment_policy_violation")],
        *[(code, "fatal") for code in ("data_residency_mismatch", "image_file_too_large")],
    ],
)
def test_a_failed_response_is_retried_only_if_its_code_can_pass(code, kind):
    failed = {"type": "response.failed", "response": error(code=code)}
    assert play("responses", failed).error.kind == kind


@pytest.mark.parametrize(
    "event",
    [
        error(type="invalid_request_error", code="tool_use_failed", status_code=400),
        {"x_groq": error(code="tool_use_failed")},
        chunk("MALFORMED_FUNCTION_CALL"),
        chunk("function_call_filter: MALFORMED_FUNCTION_CALL"),
        chunk("UNEXPECTED_TOOL_CALL"),
        chunk("schema_enforcement_failed"),
    ],
)
def test_a_botched_call_gets_another_try(event):
    assert play("chat", event).error.kind == "transient"


@pytest.mark.parametrize("header", ["x-request-id", "request-id", "x-amzn-requestid"])
def test_an_error_carries_the_request_id(header):
    in_stream = failure(200, b'data: {"error": "no"}\n\n', {header: "req_1"})
    in_body = failure(400, error() | {"request_id": "req_1"})
    for failed in (failure(400, error(), {header: "req_1"}), in_stream, in_body):
        assert failed.request_id == "req_1" and str(failed).endswith("no (request id req_1)")


def test_a_refusal_carries_its_explanation():
    details = {"type": "refusal", "category": "cyber", "explanation": "It could do harm"}
    end = {"type": "message_delta", "delta": {"stop_reason": "refusal", "stop_details": details}}
    assert str(play("anthropic", end).error).endswith("It could do harm; category cyber")
