"""The logs of Claude Code and Codex, whose lines wrap Anthropic's messages and OpenAI's items."""

from collections.abc import Iterator
from typing import Any

from rho_fsm.errors import FormatError
from rho_fsm.formats.foreign import blocks, chat, responses
from rho_fsm.formats.foreign.blocks import LeftOut, Part
from rho_fsm.messages import UserMessage

# Claude Code marks with these the messages of the user's role that no person wrote.
_NOT_TYPED = ("isMeta", "isCompactSummary", "isSidechain", "parent_tool_use_id")


def is_line(data: Any) -> bool:
    if type(data) is dict and "type" not in data:  # Every item is tried, and patterns are slow.
        return False
    match data:
        case {"type": "user" | "assistant", "message": {"role": _}}:
            return True
        case {"type": "session_meta" | "response_item", "payload": dict()}:
            return True
    return False


class Log:
    """Reads lines in the order written. A call on a branch that was given up has still run."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def read(self, data: dict[str, Any]) -> Iterator[Part]:
        match data:
            case {"uuid": str(uuid)} if uuid in self._seen:
                yield LeftOut("repeated lines")
            case {"type": "user" | "assistant", "message": {"role": _} as message}:
                if isinstance(data.get("uuid"), str):
                    self._seen.add(data["uuid"])
                for part in chat.read(message):
                    is_own = isinstance(part, UserMessage) and any(map(data.get, _NOT_TYPED))
                    yield LeftOut("prompts that the program wrote") if is_own else part
            case {"type": "response_item", "payload": {"role": _} as message}:
                yield from chat.read(message)
            case {"type": "response_item", "payload": {"type": str()} as item}:
                yield from responses.read(item)
            case {"type": "user" | "assistant" | "response_item" as kind}:
                raise FormatError(f"this {kind!r} line holds no message")
            case {"message": {"role": _}} | {"role": _}:
                raise FormatError("it holds a message, but is no line of Claude Code or Codex")
            case {"type": str(kind)}:
                yield LeftOut(f"{kind[:80]!r} lines")
            case _:
                yield blocks.unknown("untyped")
