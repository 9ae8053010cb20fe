"""Classifies a server's errors as transient, quota, overflow or fatal."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from rho_fsm.model import FailureKind, ProviderError

# Quota errors are matched by code, because the message of a temporary rate limit may also mention
# quota and billing.
_QUOTA_CODE = (
    r"insufficient_quota|credit_balance_exhausted|spend_limit_(exceeded|reached)|billing_"
    r"|usage_limit_exceeded|perday|servicequotaexceeded"
)
_QUOTA_TEXT = r"credit balance is too low|reached your specified (workspace )?api usage limits"
_RATE_LIMIT = r"rate.?limit|too many requests|tokens per (min|day)|throttl"
_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size|request_too_large|prompt (is )?too long"
    r"|exceeds? (the )?(available |model's )?(maximum )?context|context size has been exceeded"
    r"|maximum (context|prompt) length|context length is only|greater than the context length"
    r"|exceeds the maximum number of tokens|reduce the length of the messages"
    r"|input is too long|longer than the (maximum model|model's context) length"
    r"|context.(window|length).exceeded|context window exceeds|prompt exceeds max length"
    r"|exceeded model token limit|token limit exceeded|too many (input )?tokens"
    r"|token count.{0,40} exceeds the (limit|maximum)|maximum allowed input length"
    r"|configured context size|range of input length|decoded body exceeds"
    r"|input tokens exceed the configured limit"
)
_ASKED_OF_LIMIT = r"limit:? (\d{1,12}),.{0,40}requested:? (\d{1,12})"
_TOO_MANY_BYTES = r"request_too_large|decoded body exceeds"
# The model wrote a tool call that the server could not use. A retry usually succeeds.
BOTCHED_CALL = (
    r"tool_use_failed|output_parse_failed|malformed_(function|tool)_call|unexpected_tool_call"
    r"|schema_enforcement_failed"
)
_FATAL_CODE = (
    r"invalid|authentication|permission|not_found|content_filter|_policy|unsupported"
    r"|image|data_residency"
)
# Permanent errors that llama.cpp, Ollama and vLLM report with status 500.
_PERMANENT_ERROR = (
    r"--jinja|input is not supported|image input|image: unknown format|not (a )?multimodal"
    r"|(invalid|unsupported|load|decode|identify) (the )?image"
)
_CODE_KEYS = ("type", "code", "status", "status_code", "error_code", "quotaId")


class Rejection(ProviderError):
    """The server refused this request, but might accept it with some part left out."""

    said = ""  # Its codes and its message, in lower case.
    too_many_bytes = False


class Unauthorized(ProviderError):
    """The credentials are wrong or have expired."""


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> ProviderError:
    if 300 <= status < 400:
        target = headers.get("location", "another address")
        message = f"HTTP {status}: redirects are not followed; set base_url ({target})"
        return ProviderError(message, status=status)
    return _failure(_parse(body), status, headers)


def from_event(error: Any) -> ProviderError:
    """Classify an error event, raw or decoded, from a stream that started successfully."""
    return _failure(_parse(error) if isinstance(error, bytes) else error, None, {})


def _parse(body: bytes) -> Any:
    text = body.decode(errors="replace")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _failure(body: Any, status: int | None, headers: Mapping[str, str]) -> ProviderError:
    fields = list(_fields(body, "message"))
    codes = [str(value) for key, value in fields if key in _CODE_KEYS]
    if aws_type := headers.get("x-amzn-errortype", "").partition(":")[0]:
        codes.append(aws_type)
    prose = [str(value) for key, value in fields if key in ("message", "error", "detail", "raw")]
    prose += [f"{value}" for key, value in fields if key in ("msg", "loc")]
    message = "; ".join(dict.fromkeys(filter(None, prose))) or " ".join(codes) or "no details"
    inner_status = next((int(code) for code in codes if re.fullmatch("[45][0-9]{2}", code)), None)
    code, said = status or inner_status, f"{' '.join(codes)} {message}".lower()
    kind = _kind(code, " ".join(codes).lower(), message.lower())
    if kind in ("transient", "fatal") and not re.search(BOTCHED_CALL, said):
        overrides: dict[str, FailureKind] = {"true": "transient", "false": "fatal"}
        kind = overrides.get(headers.get("x-should-retry", ""), kind)
    named = dict(fields)
    error = _class_of(code, kind, said)(
        f"HTTP {status}: {message}" if status else message,
        kind,
        retry_after=_retry_after(headers, named),
        request_id=str(named.get("request_id", "")) or None,
        status=code,
    )
    if isinstance(error, Rejection):
        error.said = said
        error.too_many_bytes = code == 413 or bool(re.search(_TOO_MANY_BYTES, said))
    return error


def _class_of(status: int | None, kind: FailureKind, said: str) -> type[ProviderError]:
    if status == 401 or (status == 403 and "expired" in said):  # AWS uses 403.
        return Unauthorized
    # A 403 or 404 concerns the account or the model's name, unless its text mentions the content.
    elsewhere = status in (403, 404) and not re.search(r"image|\bfile|flagged", said)
    return Rejection if kind in ("fatal", "overflow") and not elsewhere else ProviderError


def _fields(value: Any, key: str, depth: int = 0) -> Iterator[tuple[str, str | int]]:
    """The leaves of an error body, each with its key: every vendor nests them differently."""
    if isinstance(value, str | int):
        yield key, value
    elif depth < 8 and isinstance(value, dict):
        for name, item in value.items():
            if name != "input":  # A validation error echoes the request under "input".
                yield from _fields(item, name, depth + 1)
    elif depth < 8 and isinstance(value, list):
        for item in value:
            yield from _fields(item, key, depth + 1)


def _kind(status: int | None, codes: str, message: str) -> FailureKind:
    if status == 402 or re.search(_QUOTA_CODE, codes) or re.search(_QUOTA_TEXT, message):
        return "quota"
    said = f"{codes} {message}"
    if re.search(BOTCHED_CALL, said):
        return "transient"
    if status == 429 or re.search(_RATE_LIMIT, said):
        if status == 413:  # The request is larger than the account's rate limit ever allows.
            return "quota"
        if (asked := re.search(_ASKED_OF_LIMIT, message)) and int(asked[2]) > int(asked[1]):
            return "overflow"  # No wait would let it through, but a shorter context will.
    elif status == 413 or re.search(_OVERFLOW, said):
        return "overflow"
    if re.search(_PERMANENT_ERROR, message):
        return "fatal"
    if status is None:
        permanent = re.search(_FATAL_CODE, codes) and not re.search(_RATE_LIMIT, codes)
        return "fatal" if permanent else "transient"
    # Bedrock gives 424 for a failure of the model behind it.
    return "transient" if status in (408, 409, 424, 429) or status >= 500 else "fatal"


def _retry_after(headers: Mapping[str, str], fields: Mapping[str, str | int]) -> float | None:
    if (milliseconds := _amount(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    asked = headers.get("retry-after") or str(fields.get("retryDelay", "")).removesuffix("s")
    try:
        date = parsedate_tz(asked)
        return max(0.0, mktime_tz(date) - time.time()) if date else _amount(asked)
    except (ValueError, OverflowError):
        return None


def _amount(text: str) -> float | None:
    try:
        return float(text) if 0 <= float(text) < math.inf else None
    except ValueError:
        return None
