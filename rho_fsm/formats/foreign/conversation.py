"""Makes one conversation of saved items, whatever their form, with each result beside its call."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeAlias

from attrs import define, evolve, field

from rho_fsm.base.text import plain
from rho_fsm.base.times import to_milliseconds
from rho_fsm.errors import FormatError
from rho_fsm.formats.foreign import (
    ai_sdk,
    chat,
    coding_agents,
    langchain,
    otel,
    pydantic_ai,
    responses,
)
from rho_fsm.formats.foreign.blocks import LeftOut, Part, Result, Said
from rho_fsm.formats.old_results import reports_failure
from rho_fsm.messages import AssistantMessage, Text, ToolCall, ToolResultMessage, UserMessage

_Reader: TypeAlias = Callable[[dict[str, Any]], Iterator[Part]]

FORMS = (
    "the messages of OpenAI, Anthropic, the AI SDK, AG-UI, pydantic-ai, LangChain and "
    "OpenTelemetry, and the logs of Claude Code and Codex"
)
_TIMES = ("timestamp", "createdAt", "created_at", "end_time")
_PARTS = frozenset(["parts", "toolInvocations"])
_MOST_NAMED = 12


@define
class Exchange:
    """A prompt, or a reply with its calls. Times are Unix milliseconds, or 0 if none was saved."""

    index: int  # Of the item in which it begins.
    time: int
    prompt: UserMessage | None = None
    said: list[Any] = field(factory=list)  # A reply's blocks, with its calls.
    calls: "list[Called]" = field(factory=list)

    @property
    def reply(self) -> AssistantMessage:
        return AssistantMessage(tuple(self.said), "toolUse" if self.calls else "stop")


@define
class Called:
    call: ToolCall  # It keeps its id, even a repeated or an empty one.
    made_in: int  # The place of its exchange.
    result: ToolResultMessage | None = None
    time: int = 0


class Conversation:
    """The exchanges of a list of dicts or of a library's objects, without system messages.

    `lines` has each item's line, for errors. With `whole`, content that cannot be kept is refused,
    and otherwise it is counted in `left_out`.
    """

    def __init__(self, items: Iterable[Any], lines: Sequence[int] = (), whole: bool = False):
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise FormatError(f"expected a list of messages, not a {type(items).__name__}")
        self.exchanges: list[Exchange] = []
        self.left_out: Counter[str] = Counter()
        self._whole = whole
        self._reply: Exchange | None = None  # The latest, while the next item may continue it.
        self._unanswered: dict[str, deque[Called]] = defaultdict(deque)
        items = list(items)
        log = coding_agents.Log() if any(map(coding_agents.is_line, items)) else None
        spans = otel.Spans()
        for index, item in enumerate(items):
            try:
                for data in otel.spans_in(plain(item)):
                    read = log.read if log and type(data) is dict else _reader_of(data, spans)
                    if read is None:
                        raise FormatError(unknown_form(data))
                    time = _time_of(data)
                    for part in read(data):
                        self._add(part, index, time)
            except FormatError as error:
                place = f"line {lines[index]}" if lines else f"messages[{index}]"
                raise FormatError(f"{place}: {error}") from None

    def _add(self, part: Part, index: int, time: int) -> None:
        if isinstance(part, Said):
            self._add_reply(part, index, time)
        elif isinstance(part, LeftOut):
            if part.loss and self._whole:
                raise FormatError(part.loss)
            self.left_out[part.what] += 1
        elif isinstance(part, UserMessage):
            self._reply = None
            self.exchanges.append(Exchange(index, time, part))
        else:
            self._reply = None
            self._add_result(part, time)

    def _add_reply(self, reply: Said, index: int, time: int) -> None:
        """Many forms store one reply as several items, with its thinking, text and each call."""
        calls, open = [each for each in reply.content if isinstance(each, ToolCall)], self._reply
        if open is None or not (calls or open.calls or Text not in map(type, open.said)):
            self._reply = open = Exchange(index, time)
            self.exchanges.append(open)
        open.said += reply.content
        for call in calls:
            open.calls.append(called := Called(call, len(self.exchanges)))
            waiting = self._unanswered[call.id]
            if waiting and waiting[0].made_in != called.made_in:
                waiting.clear()  # The id is used again, so the earlier call will get no result.
            waiting.append(called)

    def _add_result(self, result: Result, time: int) -> None:
        """A result may come after later replies, as that of a slow call does in a log."""
        if not (waiting := self._unanswered.get(result.call_id)):
            raise FormatError(f"the result for {result.call_id[:80]!r} answers no open call")
        called = waiting.popleft()
        told = result.call_id, called.call.name, result.content, result.failure is not None
        message = ToolResultMessage(
            *told, outcome=result.outcome, cause=result.failure, whole=result.whole
        )
        if not message.is_error and reports_failure(message):
            message = evolve(message, outcome="unknown", cause="failed")
        called.result, called.time = message, time


def _reader_of(data: Any, spans: otel.Spans) -> _Reader | None:
    if type(data) is dict and "role" in data and _PARTS.isdisjoint(data):
        return chat.read  # The commonest form is spared the patterns, which are slow.
    match data:
        case {"role": _, "parts": parts} if otel.has_parts(parts):
            return otel.read
        case {"role": _, "parts": [_, *_]} | {"role": _, "toolInvocations": [_, *_]}:
            return ai_sdk.read
        case {"role": _}:
            return chat.read
        case {"kind": "request" | "response", "parts": _}:
            return pydantic_ai.read
        case dict() if langchain.is_message(data):
            return langchain.read
        case {"type": str(kind)} if responses.is_item(kind):
            return responses.read
        case dict() if otel.is_span(data):
            return spans.read
    return None


def is_item(data: Any) -> bool:
    """Whether this is a message, a span or a line of a log, in a form that we know."""
    return bool(_reader_of(data, otel.Spans())) or coding_agents.is_line(data)


def unknown_form(data: Any) -> str:
    if not isinstance(data, dict):
        found = f"it is not an object with a 'role', but a {type(data).__name__}"
    elif isinstance(kind := data.get("type"), str):
        found = f"its type is {kind[:80]!r}"
    else:
        found = f"its keys are {[str(key)[:40] for key in list(data)[:_MOST_NAMED]]}"
    return f"{found}, which is a form that rho-fsm does not know. It reads {FORMS}"


def _time_of(data: dict[str, Any]) -> int:
    for key in _TIMES:
        if key in data and type(text := data[key]) is str:
            with suppress(ValueError, OverflowError):
                return to_milliseconds(datetime.fromisoformat(text))
    if "endTimeUnixNano" in data:
        with suppress(ValueError):
            return int(str(data["endTimeUnixNano"])) // 10**6
    return 0


def left_out_note(left_out: Mapping[str, int]) -> str:
    named = Counter(left_out).most_common(_MOST_NAMED)
    rest = sum(left_out.values()) - sum(count for _, count in named)
    named += [("others", rest)] if rest else []
    listed = ", ".join(f"{what} ({count:,})" for what, count in named)
    return "not read: " + (listed if listed.isprintable() else ascii(listed)[1:-1])
