"""The fields of AG-UI 1.0's events, and the expansion of their chunked and older forms."""

from types import GenericAlias
from typing import Any, Literal, TypeAlias

import msgspec

from rho_fsm.errors import FormatError

Json: TypeAlias = dict[str, Any]


def _shape(name: str, fields: dict[str, Any]) -> Any:
    """Define a struct that allows unknown fields. A name that ends in `?` is optional."""
    return msgspec.defstruct(
        name,
        [
            (key.removesuffix("?"), kind, None) if key.endswith("?") else (key, kind)
            for key, kind in fields.items()
        ],
        kw_only=True,
    )


def _list_of(name: str, fields: dict[str, Any]) -> Any:
    return GenericAlias(list, _shape(name, fields))


_FUNCTION = _shape("function", {"name": str, "arguments": str})
_CALLS = _list_of("toolCall", {"id": str, "function": _FUNCTION})
_MESSAGES = _list_of(
    "message", {"id": str, "role": str, "toolCalls?": _CALLS, "subagentRunId?": str | None}
)
_RESUME = _list_of("resume", {"interruptId": str})
_INTERRUPTS = _list_of("interrupt", {"id": str, "reason": str})
_INPUT = _shape("input", {"messages": _MESSAGES, "resume?": _RESUME})
_OUTCOME = _shape("outcome", {"type": str, "interrupts?": _INTERRUPTS})
_IN_MESSAGE, _IN_CALL, _IN_RUN = {"messageId": str}, {"toolCallId": str}, {"threadId": str}
_ROLE = Literal["developer", "system", "assistant", "user"]
_ACTIVITY = {"messageId": str, "activityType": str}

_FIELDS: dict[str, dict[str, Any]] = {
    "RUN_STARTED": {**_IN_RUN, "runId": str, "input?": _INPUT | None},
    "RUN_FINISHED": {**_IN_RUN, "runId": str, "outcome?": _OUTCOME | None},
    "RUN_ERROR": {"message": str, "code?": str},
    "STEP_STARTED": {"stepName": str},
    "STEP_FINISHED": {"stepName": str},
    "TEXT_MESSAGE_START": {**_IN_MESSAGE, "role?": _ROLE, "name?": str},
    "TEXT_MESSAGE_CONTENT": {**_IN_MESSAGE, "delta": str},
    "TEXT_MESSAGE_END": _IN_MESSAGE,
    "TEXT_MESSAGE_CHUNK": {"messageId?": str, "delta?": str, "role?": _ROLE, "name?": str},
    "TOOL_CALL_START": {**_IN_CALL, "toolCallName": str, "parentMessageId?": str | None},
    "TOOL_CALL_ARGS": {**_IN_CALL, "delta": str},
    "TOOL_CALL_END": _IN_CALL,
    "TOOL_CALL_CHUNK": {
        "toolCallId?": str,
        "toolCallName?": str,
        "parentMessageId?": str | None,
        "delta?": str,
    },
    "TOOL_CALL_RESULT": {
        **_IN_CALL,
        **_IN_MESSAGE,
        "content": str | list[Json],
        "role?": Literal["tool"] | None,
    },
    "REASONING_START": _IN_MESSAGE,
    "REASONING_END": _IN_MESSAGE,
    "REASONING_MESSAGE_START": {**_IN_MESSAGE, "role": Literal["reasoning"]},
    "REASONING_MESSAGE_CONTENT": {**_IN_MESSAGE, "delta": str},
    "REASONING_MESSAGE_END": _IN_MESSAGE,
    "REASONING_MESSAGE_CHUNK": {"messageId?": str, "delta?": str},
    "REASONING_ENCRYPTED_VALUE": {"subtype": str, "entityId": str, "encryptedValue": str},
    "STATE_SNAPSHOT": {"snapshot": Any},
    "STATE_DELTA": {"delta": list[Json]},
    "MESSAGES_SNAPSHOT": {"messages": _MESSAGES},
    "ACTIVITY_SNAPSHOT": {**_ACTIVITY, "content": Json},
    "ACTIVITY_DELTA": {**_ACTIVITY, "patch": list[Json]},
    "SUBAGENT_STARTED": {
        "subagentRunId": str,
        "name": str,
        "parentSubagentRunId?": str,
        "parentToolCallId?": str,
    },
    "SUBAGENT_FINISHED": {"subagentRunId": str, "outcome?": _OUTCOME},
    "SUBAGENT_ERROR": {"subagentRunId": str, "message": str},
    "RAW": {"event": Any},
    "CUSTOM": {"name": str, "value": Any},
    # Before 1.0, reasoning had these names and no ids.
    "THINKING_START": {},
    "THINKING_END": {},
    "THINKING_TEXT_MESSAGE_START": {},
    "THINKING_TEXT_MESSAGE_CONTENT": {"delta": str},
    "THINKING_TEXT_MESSAGE_END": {},
}
TYPES = frozenset(_FIELDS)
_COMMON = {"timestamp?": int, "metadata?": Json}
_SHAPES = {
    kind: _shape(
        kind, _COMMON | ({} if "subagentRunId" in own else {"subagentRunId?": str | None}) | own
    )
    for kind, own in _FIELDS.items()
}

# For each kind of chunk: the key of its id, the event type of its delta, and the fields that only
# the first chunk may set.
_CHUNKS = {
    "TEXT_MESSAGE": ("messageId", "TEXT_MESSAGE_CONTENT", ("role", "name")),
    "TOOL_CALL": ("toolCallId", "TOOL_CALL_ARGS", ("toolCallName", "parentMessageId")),
    "REASONING_MESSAGE": ("messageId", "REASONING_MESSAGE_CONTENT", ()),
}
_ENDS_ALL_CHUNKS = ("RUN_STARTED", "RUN_FINISHED", "RUN_ERROR", "MESSAGES_SNAPSHOT")
_ENDS_NO_CHUNKS = ("RAW", "ACTIVITY_", "REASONING_ENCRYPTED_VALUE", "SUBAGENT_STARTED")


class Expander:
    """Expands each event to its long form, as an AG-UI client does before it checks the order.

    A series of chunks expands to a start, deltas and an end. The agent and each sub-agent have at
    most one series open, and their next event of another kind ends it.
    """

    def __init__(self) -> None:
        # The start event of each open series, by sub-agent.
        self._open: dict[str | None, Json] = {}

    def expand(self, data: Json) -> list[Json]:
        """Return the long form, which is empty for an unknown type.

        For a malformed event, raises `FormatError` with what was expected.
        """
        kind = data["type"]
        if kind not in _SHAPES:
            return []
        try:
            msgspec.convert(data, _SHAPES[kind])
        except msgspec.ValidationError as error:
            raise FormatError(f"the fields of a {kind} ({error})") from None
        if kind.startswith("THINKING_"):
            kind = kind.replace("THINKING_TEXT", "REASONING").replace("THINKING", "REASONING")
            data = {**data, "type": kind, "messageId": "thinking"}
        if kind.endswith("_CHUNK"):
            return self._chunk(kind.removesuffix("_CHUNK"), data)
        if kind.startswith(_ENDS_NO_CHUNKS):
            return [data]
        owners = list(self._open) if kind in _ENDS_ALL_CHUNKS else [data.get("subagentRunId")]
        return [*(end for owner in owners for end in self._end(owner)), data]

    def _chunk(self, family: str, chunk: Json) -> list[Json]:
        key, delta_type, fixed = _CHUNKS[family]
        owner = self._owner_of(family, chunk)
        start, made = self._open.get(owner), []
        if start and start["type"] == f"{family}_START" and chunk.get(key) in (None, start[key]):
            for name in fixed:
                if chunk.get(name) not in (None, start.get(name)):
                    raise FormatError(f"the {name} that the first chunk of {start[key]!r} gave")
        else:
            made = self._end(owner)
            for name in (key, "toolCallName") if family == "TOOL_CALL" else (key,):
                if name not in chunk:
                    raise FormatError(f"a {name} in the first {family}_CHUNK")
            start = self._open[owner] = {"role": "assistant", **chunk, "type": f"{family}_START"}
            start.pop("delta", None)
            made.append(start)
        if "delta" in chunk:
            made.append({**start, "type": delta_type, "delta": chunk["delta"]})
        return made

    def _owner_of(self, family: str, chunk: Json) -> str | None:
        key = _CHUNKS[family][0]
        named: str | None = chunk.get("subagentRunId")
        series = {o: start for o, start in self._open.items() if start["type"] == f"{family}_START"}
        if key in chunk:
            owner = next((o for o, start in series.items() if start[key] == chunk[key]), named)
            if named not in (None, owner):
                raise FormatError(f"{chunk[key]!r} to go on under the sub-agent that began it")
            return owner
        if named is not None or None in series or not series:
            return named
        if len(series) > 1:
            raise FormatError(f"a {key} or a subagentRunId, as several sub-agents are streaming")
        return next(iter(series))

    def _end(self, owner: str | None) -> list[Json]:
        start = self._open.pop(owner, None)
        return [{**start, "type": start["type"].replace("_START", "_END")}] if start else []
