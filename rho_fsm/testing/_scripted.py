"""A provider that replies from a script."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, TypeAlias

import msgspec

from rho_fsm.base.text import plain
from rho_fsm.errors import ConfigError
from rho_fsm.messages import NO_USAGE, AssistantBlock, HostedCall, Text, Thinking, ToolCall, Usage
from rho_fsm.model import Delta, ProviderError, Reply, Request, ToolSpec

# A number is a wait in seconds, and an exception is raised at that point of the stream.
Part: TypeAlias = str | AssistantBlock | Usage | float | BaseException
Answer: TypeAlias = Part | Reply | Sequence[Part]
Line: TypeAlias = Answer | Callable[[Request], Answer]

_ARGUMENT_CHARS = 16  # Characters of arguments per delta.
_pieces = re.compile(r"\s*\S+|\s+").findall


def call(name: str, /, **arguments: Any) -> ToolCall:
    """Make a tool call for a script. The core gives it an id."""
    if not isinstance(name, str):
        raise ConfigError(f"call takes a tool's name, not {type(name).__name__}")
    return ToolCall("", name, arguments)


class ScriptedProvider:
    """Answers each request with the script's next line, streaming its text word by word.

    Once the script is used up it answers with `default`, or fails if there is none. `requests`
    holds the requests that it received.
    """

    name = api = "scripted"

    def __init__(self, script: Iterable[Line] = (), *, default: Line | None = None) -> None:
        self.script = deque([script] if isinstance(script, str) else script)
        self.default = default
        self.requests: list[Request] = []

    def why_not_hosted(self, model: str, tools: Sequence[ToolSpec]) -> None:
        """It stands in for any vendor, so an agent keeps its hosted tools."""

    async def stream(self, request: Request) -> AsyncIterator[Delta | Reply]:
        self.requests.append(request)
        line = self.script.popleft() if self.script else self.default
        if line is None:
            raise ProviderError(f"the script has no answer for request {len(self.requests)}")
        answer = line(request) if callable(line) else line
        blocks: list[AssistantBlock] = []
        usage, calls = NO_USAGE, 0
        await asyncio.sleep(0)
        for part in _parts(answer):
            if isinstance(part, BaseException):
                raise part
            if isinstance(part, int | float):
                await asyncio.sleep(part)
            elif isinstance(part, Usage):
                usage = part
            elif not isinstance(part, str | AssistantBlock):
                raise ProviderError(f"a script holds texts and call(...), not {part!r}")
            else:
                blocks.append(block := Text(part) if isinstance(part, str) else part)
                calls += isinstance(block, ToolCall)
                for delta in _deltas(block, calls - 1):
                    yield delta
                    await asyncio.sleep(0)
        yield answer if isinstance(answer, Reply) else Reply(tuple(blocks), usage)


def _parts(answer: Answer) -> Sequence[Part]:
    if isinstance(answer, Reply):
        return answer.content
    return [answer] if isinstance(answer, str) or not isinstance(answer, Sequence) else answer


def _deltas(block: AssistantBlock, call_index: int) -> list[Delta]:
    if isinstance(block, Text):
        return [Delta("text", piece) for piece in _pieces(block.text)]
    if isinstance(block, Thinking):
        return [Delta("thinking", piece) for piece in _pieces(block.thinking)]
    if isinstance(block, HostedCall):
        return []
    text = msgspec.json.encode(plain(block.arguments)).decode()
    starts = range(0, len(text), _ARGUMENT_CHARS)
    return [
        Delta("other", text[at : at + _ARGUMENT_CHARS], call_index, block.name) for at in starts
    ]
