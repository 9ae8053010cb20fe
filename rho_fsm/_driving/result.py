"""What a run came to, gathered from its steps."""

from collections.abc import Callable
from typing import Any, Generic

from attrs import frozen
from typing_extensions import TypeVar

from rho_fsm import events
from rho_fsm.entries import Entry
from rho_fsm.errors import RhoError
from rho_fsm.messages import AssistantMessage, ToolCall, ToolResultMessage, Usage

Output = TypeVar("Output", default=None, covariant=True)


@frozen(kw_only=True)
class Result(Generic[Output]):
    text: str  # Of the run's last reply.
    truncated: bool  # That reply stopped at the limit on output.
    output: Output  # The typed result. None if the run ended before the model gave one.
    reason: events.EndReason
    error: str | None
    entries: list[Entry]  # What the run stored.
    usage: Usage  # Of every call in the run: failed attempts, summaries and sub-agents too.
    unsent: list[str]
    pending: list[ToolCall]  # The calls that wait for approval.


class RunError(RhoError):
    """A run ended with the reason `error`. `result` has what it came to."""

    def __init__(self, result: Result[Any]) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.error or "the run failed"


class ResultBuilder:
    """Give it one run's events, and what the run stored."""

    def __init__(self, output_tool: str | None = None) -> None:
        self.entries: list[Entry] = []
        self.end: events.AgentEnd | None = None
        self._output_tool = output_tool
        self._output_call: ToolCall | None = None
        self._reply = AssistantMessage()
        self._error: str | None = None
        self._pending: dict[str, ToolCall] = {}

    def see(self, event: events.Event) -> None:
        if isinstance(event, events.ToolExecutionStart):
            self._pending.pop(event.id, None)
        elif isinstance(event, events.TurnEnd):
            self._end_turn(event)
        elif isinstance(event, events.ToolApprovalRequest):
            self._pending[event.id] = ToolCall(event.id, event.name, event.arguments)
        elif isinstance(event, events.AgentEnd):
            self.end = event

    def _end_turn(self, event: events.TurnEnd) -> None:
        self._error = event.error
        if event.entry and isinstance(reply := event.entry.message, AssistantMessage):
            self._reply = reply
            for call, entry in zip(reply.calls, event.tool_results, strict=False):
                accepted = (
                    isinstance(entry.message, ToolResultMessage) and not entry.message.is_error
                )
                if accepted and call.name == self._output_tool:
                    self._output_call = call

    def result(
        self, usage: Usage, read_output: Callable[[dict[str, Any]], Any] | None
    ) -> Result[Any]:
        """Raises `RunError` for a run that failed."""
        assert self.end is not None
        call = self._output_call
        result = Result(
            text=self._reply.text,
            truncated=self._reply.stop_reason == "length",
            output=read_output(call.arguments) if call and read_output else None,
            reason=self.end.reason,
            error=self._error if self.end.reason == "error" else None,
            entries=self.entries,
            usage=usage,
            unsent=list(self.end.unsent),
            pending=list(self._pending.values()),
        )
        if result.reason == "error":
            raise RunError(result)
        return result
