import itertools
import time
from email.utils import formatdate

import httpx
import pytest

from tests.providers.rig import ask, every_api, mocked
from tests.support.server import Fail, Server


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
        for chunk in itertools.repeat(b"x" * 4096):
            yield chunk

    failed = ask(mocked("chat", lambda _: httpx.Response(500, content=endless()))).error
    assert (failed.kind, len(str(failed)) < 1100) == ("transient", True)


@every_api
def test_an_adapter_does_not_retry(api):
    with Server(Fail(503), "ok") as server:
        assert ask(server.provider(api)).error.kind == "transient"
    assert len(server.requests) == 1
