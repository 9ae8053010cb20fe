"""The result of a run, collected from its steps."""

from collections.abc import Callable
from typing import Any, Generic

from attrs import frozen
from msgspec import Struct
from typing_extensions import TypeVar

from rho_fsm import events
from rho_fsm.answers import PendingCall
from rho_fsm.entries import Entry
from rho_fsm.errors import RhoError
from rho_fsm.messages import NO_USAGE, AssistantMessage, ToolCall, ToolResultMessage, Usage
from rho_fsm.runtime.driving.copies import copy_call, copy_entry
from rho_fsm.tools import Tool, output_tool, takes_prose

Output = TypeVar("Output", default=None, covariant=True)


@frozen(kw_only=True)
class Result(Generic[Output]):
    text: str  # The text of the run's last reply.
    truncated: bool  # That reply stopped at the limit on output.
    output: Output  # The typed result. None if the run ended before the model gave one.
    reason: events.EndReason
    error: str | None
    entries: list[Entry]  # What the run stored.
    usage: Usage  # The total for the run, including failed attempts, summaries and sub-agents.
    unsent: list[str]
    pending: list[PendingCall]  # The calls that wait for an approval or for a result.


class RunError(RhoError):
    """A run ended with the reason `error`. `result` holds the run's partial result."""

    def __init__(self, result: Result[Any]) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.error or "the run failed"


class OutputType(Struct, frozen=True):
    """The type that was given as `output=`, and the tool through which the model gives a value."""

    tool: Tool
    read: Callable[[dict[str, Any]], Any]  # Turns the tool's valid arguments into the value.
    takes_prose: bool

    @classmethod
    def of(cls, hint: object) -> "OutputType | None":
        return None if hint is None else cls(*output_tool(hint), takes_prose(hint))

    @property
    def boxed(self) -> bool:
        """Whether the value is not a JSON object, and so is wrapped in the argument `value`."""
        parameters = self.tool.spec.parameters
        return list(parameters["properties"]) == ["value"] and "title" not in parameters


class ResultBuilder:
    """Gathers one run's events and entries, until it has seen the run's `end`."""

    def __init__(self) -> None:
        self.output_tool: str | None = None
        self.entries: list[Entry] = []
        self.usage = NO_USAGE
        # Set by a driver that knows the pending calls in more detail than the events give.
        self.pending: list[PendingCall] | None = None
        self.cause: BaseException | None = None  # What a hook, a provider or the store raised.
        self.end: events.AgentEnd | None = None
        self._output_call: ToolCall | None = None
        self._reply = AssistantMessage()
        self._error: str | None = None
        self._asked: dict[str, PendingCall] = {}

    def see(self, event: events.Event) -> None:
        match event.type:
            case "tool_execution_start":
                self._asked.pop(event.id, None)
            case "turn_end":
                self._end_turn(event)
            case "tool_approval_request":
                self._asked[event.id] = PendingCall(event.id, event.name, event.arguments)
            case "error":
                self._error = event.message
            case "agent_end":
                self.end = event

    def _end_turn(self, event: events.TurnEnd) -> None:
        self._error = event.error
        if event.entry and isinstance(reply := event.entry.message, AssistantMessage):
            self._reply = reply
            for call, entry in zip(reply.calls, event.tool_results, strict=False):
                accepted = (
                    isinstance(entry.message, ToolResultMessage) and not entry.message.is_error
                )
                if accepted and call.name == self.output_tool:
                    self._output_call = call

    def result(self, output: OutputType | None) -> Result[Any]:
        """Raises `RunError` for a run that failed."""
        assert self.end is not None
        reason = self.end.reason
        pending = list(self._asked.values()) if self.pending is None else self.pending
        result = Result(
            text=self._reply.answer,
            truncated=self._reply.stop_reason == "length",
            output=self._output(output),
            reason=reason,
            error=self._error if reason == "error" else None,
            entries=list(map(copy_entry, self.entries)),
            usage=self.usage,
            unsent=list(self.end.unsent),
            pending=list(map(copy_call, pending)),
        )
        if reason == "error":
            raise RunError(result) from self.cause
        return result

    def _output(self, output: OutputType | None) -> Any:
        in_prose = self.end is not None and self.end.reason == "done" and not self._reply.calls
        if output and output.takes_prose and in_prose:
            return self._reply.answer
        if self._output_call is None:
            return None
        arguments = copy_call(self._output_call).arguments
        return output.read(arguments) if output else arguments
