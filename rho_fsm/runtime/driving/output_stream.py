"""A typed result, yielded while the model is still writing it."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.runtime.driving.job import EventStream
from rho_fsm.runtime.driving.result import OutputType

# The text is parsed again only when it has grown by this fraction, so the total cost is linear.
_GROWTH = 1 / 16


def require_output(output: OutputType | None) -> OutputType:
    if output is None:
        raise ConfigError("stream_output needs a typed result: pass output= to Agent or connect")
    return output


async def partial_outputs(stream: EventStream[Any], output: OutputType) -> AsyncIterator[Any]:
    """Yield the partial result as its JSON grows, and finally the validated value.

    The JSON starts again if the model does, after a retry or a correction.
    """
    from pydantic_core import from_json  # Imported here, so that other programs start sooner.

    index, text, parsed_size, last = None, bytearray(), 0, None
    async with contextlib.aclosing(stream):
        async for event in stream:
            if event.type == "message_start":
                index, text, parsed_size = None, bytearray(), 0
            if event.type != "tool_call_update" or event.name != output.tool.name:
                continue
            index = event.index if index is None else index
            text += event.delta.encode() if event.index == index else b""
            if len(text) <= parsed_size * (1 + _GROWTH):
                continue
            parsed_size = len(text)
            try:
                value = from_json(text, allow_partial="trailing-strings")
            except ValueError:
                continue  # If the JSON is still invalid at the end, the model is told then.
            if output.boxed and isinstance(value, dict):
                value = value.get("value")
            if value not in (None, {}, last):
                last = value
                yield value
    result = stream.result()
    if result.reason != "done":
        raise RefusedError(f"the run ended without a result: its reason is {result.reason!r}")
    yield result.output
