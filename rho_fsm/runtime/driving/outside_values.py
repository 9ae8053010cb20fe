"""Validating the values that come from providers, tools and hooks, before the core sees them.

The core's inputs are stored in journals and histories, so each field must have its declared type.
"""

import math
from typing import Any, get_args

from rho_fsm import limits
from rho_fsm.base.text import mend, plain, text_of
from rho_fsm.core import Failure, inputs
from rho_fsm.formats.attachments import load_file
from rho_fsm.messages import (
    NO_USAGE,
    AssistantBlock,
    Citation,
    HostedCall,
    Image,
    Text,
    Thinking,
    ToolCall,
    ToolOutput,
    Usage,
)
from rho_fsm.model import FailureKind, ProviderError, Reply

_LARGEST = 1e15  # Far above any count or cost, and below what a session file can hold.


def valid_output(output: ToolOutput) -> ToolOutput:
    images = [Image(mend(image.data), mend(image.mime_type)) for image in output.images]
    text, documents = mend(text_of(output.text)), []
    for file in map(load_file, output.files):
        if isinstance(file, Image):
            images.append(file)
        elif file.text is None:
            documents.append(file)
        else:  # As text, it is clipped, screened and read by rules like any other result.
            text = f"{text}\n{file.text}" if text else file.text
    return ToolOutput(
        text,
        details=output.details,
        is_error=bool(output.is_error),
        images=tuple(images),
        files=documents,
        terminate=bool(output.terminate),
        structured=None if output.structured is None else mend(text_of(output.structured)),
        version=None if output.version is None else mend(str(output.version)),
    )


def valid_usage(usage: object) -> Usage:
    """A missing or invalid token count becomes 0. A missing or invalid cost becomes None."""
    if usage is NO_USAGE or not isinstance(usage, Usage):
        return NO_USAGE
    parts = usage.cost_parts
    if parts is not NO_USAGE.cost_parts:
        given = parts if isinstance(parts, tuple | list) else ()
        parts = tuple([_amount(part) or 0.0 for part in (*given, 0, 0, 0, 0)[:4]])
    return Usage(
        input=_count(usage.input),
        output=_count(usage.output),
        cache_read=_count(usage.cache_read),
        cache_write=_count(usage.cache_write),
        cost=None if usage.cost is None else _amount(usage.cost),
        cost_parts=parts,
    )


def valid_failure(effect_id: int, error: ProviderError, jitter: float) -> inputs.ModelFailed:
    kind = error.kind if error.kind in get_args(FailureKind) else "fatal"
    status = int(error.status) if isinstance(error.status, int) else None
    request_id = mend(error.request_id) if isinstance(error.request_id, str) else None
    wait = _amount(error.retry_after)
    failure = Failure(kind, mend(str(error)), wait, jitter, status, request_id)
    usage, fees = valid_usage(error.usage), _amount(error.fees) or 0.0
    return inputs.ModelFailed(effect_id, failure, usage, fees)


def valid_reply(reply: Reply) -> Reply:
    """A normalised copy of the reply. Raises an error if the reply cannot be made valid."""
    if not isinstance(reply, Reply):
        raise TypeError(f"a provider yields Delta and Reply, not {type(reply).__name__}")
    if not isinstance(reply.usage, Usage):
        raise TypeError(f"a reply's usage is a Usage, not {type(reply.usage).__name__}")
    if sum([isinstance(block, ToolCall) for block in reply.content]) > limits.TOOL_CALLS:
        raise ProviderError(f"the reply has more than {limits.TOOL_CALLS} tool calls")
    content = tuple([_valid_block(block) for block in reply.content])
    usage = valid_usage(reply.usage)
    return Reply(
        content,
        usage,
        bool(reply.truncated),
        reply.model,
        reply.response_id,
        bool(reply.unfinished),
        _amount(reply.fees) or 0.0,
    )


def _valid_block(block: AssistantBlock) -> AssistantBlock:
    if not isinstance(block, AssistantBlock):
        raise TypeError(f"a reply holds Text, Thinking and ToolCall, not {type(block).__name__}")
    signature = None if block.signature is None else _text(block.signature)
    if isinstance(block, Text):
        cited = [Citation(_text(c.url), _text(c.title), _text(c.quote)) for c in block.citations]
        return Text(_text(block.text), signature, tuple(cited), bool(block.commentary))
    if isinstance(block, HostedCall):
        call = _text(block.id), _text(block.name), dict(plain(block.arguments))
        return HostedCall(*call, _text(block.result), signature, bool(block.completed))
    if isinstance(block, Thinking):
        return Thinking(_text(block.thinking), signature, bool(block.redacted))
    arguments = plain(block.arguments)
    malformed = None if block.malformed is None else mend(str(block.malformed))
    if not isinstance(arguments, dict):
        arguments, malformed = {}, "they are not a JSON object"
    call_id = "" if block.id is None else mend(str(block.id))
    return ToolCall(call_id, _text(block.name), arguments, signature, malformed)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a reply has {type(value).__name__} where a text should be")
    return mend(str.__str__(value))


def _count(value: object) -> int:
    return int(_amount(value) or 0)


def _amount(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and 0 <= number < _LARGEST else None
