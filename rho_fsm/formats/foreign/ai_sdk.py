"""The AI SDK's `UIMessage`, which `useChat` saves, and the tool blocks of its `ModelMessage`."""

from collections.abc import Iterator
from typing import Any

from rho_fsm.errors import FormatError
from rho_fsm.formats.foreign import blocks
from rho_fsm.formats.foreign.blocks import Block, LeftOut, Part

_DENIED = "This call was denied."
# The call may have gone on after the messages were saved, so its outcome is unknown.
_OPEN = ("input-streaming", "input-available", "approval-requested", "partial-call", "call")
_FOR_THE_PAGE = ("data-", "source", "custom", "reasoning-file")


def read(data: dict[str, Any]) -> Iterator[Part]:
    """One message holds all the steps of a run, and each call's part holds its result."""
    step: list[Block] = []
    has_calls = False
    for part in _parts_of(data):
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        is_call = kind.startswith("tool-") or kind == "dynamic-tool"
        if kind in ("step-start", "steering-message") or (has_calls and kind == "text"):
            yield from blocks.said(data["role"], step)
            step, has_calls = [], False
        if is_call:
            step += _read_call(part.get("toolInvocation") or part, kind.removeprefix("tool-"))
            has_calls = True
        elif kind == "steering-message":
            yield from blocks.said("user", blocks.read_content(part.get("parts")))
        elif kind.startswith(_FOR_THE_PAGE):
            yield LeftOut(f"{kind[:80]!r} parts")
        elif kind != "step-start":
            step += blocks.read_block(part)
    yield from blocks.said(data["role"], step)


def _parts_of(data: dict[str, Any]) -> list[Any]:
    if parts := blocks.listed(data.get("parts"), "parts"):
        return parts
    calls = blocks.listed(data.get("toolInvocations"), "toolInvocations")  # Before version 4.2.
    parts = [{"type": "tool-invocation", "toolInvocation": each} for each in calls]
    return [*parts, {"type": "text", "text": data.get("content") or ""}]


def _read_call(part: Any, name: str) -> Iterator[Block]:
    if not isinstance(part, dict) or "toolCallId" not in part:
        raise FormatError("a tool's part has no 'toolCallId'")
    call_id = part["toolCallId"]
    arguments = part.get("input", part.get("args", part.get("rawInput")))
    yield blocks.call(call_id, str(part.get("toolName") or name), arguments)
    match part:
        case {"state": "output-available" | "result"}:
            if not part.get("preliminary"):
                yield from blocks.result(call_id, part.get("output", part.get("result")))
        case {"state": "output-error"}:
            yield from blocks.result(call_id, part.get("errorText"), "failed")
        case {"state": "output-denied"} | {"approval": {"approved": False}}:
            yield from blocks.result(call_id, _DENIED, "denied")
        case _ if part.get("state") not in (*_OPEN, "approval-responded"):
            raise FormatError(
                f"a tool's part has the unknown state {str(part.get('state'))[:80]!r}"
            )


def has_results(content: Any) -> bool:
    """Whether this is the content of a `ModelMessage` of a tool, which may answer several calls."""
    match content:
        case [{"type": "tool-result" | "tool-approval-response"}, *_]:
            return True
    return False


def read_model_block(data: dict[str, Any]) -> Iterator[Block]:
    match data:
        case {"type": "tool-call", "toolName": str(name)}:
            yield blocks.call(data.get("toolCallId"), name, data.get("input", data.get("args")))
        case {"type": "tool-result", "output": {"type": "execution-denied"}}:
            yield from blocks.result(data.get("toolCallId"), _DENIED, "denied")
        case {"type": "tool-result", "output": {"type": str(kind), "value": value}}:
            failed = kind.startswith("error")
            yield from blocks.result(data.get("toolCallId"), value, "failed" if failed else None)
        case {"type": "tool-result", "result": value}:  # Before version 5.
            failed = bool(data.get("isError"))
            yield from blocks.result(data.get("toolCallId"), value, "failed" if failed else None)
        case {"type": "tool-approval-request" | "tool-approval-response"}:
            yield LeftOut("requests for approval, and their answers")
        case _:
            yield blocks.unknown(data["type"])
