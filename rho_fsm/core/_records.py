"""The records that the core keeps in the log beside the messages, and the values that they hold.

They are pi's `custom` entries, which pi keeps and never sends to a model.
"""

from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from rho_fsm.errors import FormatError
from rho_fsm.formats import pi
from rho_fsm.messages import Message, ToolCall, ToolOutput

Json: TypeAlias = dict[str, Any]
# Whether a call took effect. It is unknown after an exception, a timeout, a stop or a crash.
CallOutcome: TypeAlias = Literal["happened", "not_happened", "unknown"]
Need: TypeAlias = Literal["approval", "result"]
QueueName: TypeAlias = Literal["steering", "follow_up", "notice", "prompt"]


@frozen(eq=False)
class PendingCall(ToolCall):
    """A call that waits for a person's approval, or for its result from outside."""

    needs: Need = field(default="approval", kw_only=True)
    rule: str | None = field(default=None, kw_only=True)  # The rule that approving would overrule.
    # For a nested agent's call: the parent's call, and the tools that lead to that agent.
    parent: str | None = field(default=None, kw_only=True)
    via: tuple[str, ...] = field(default=(), kw_only=True)

    def __eq__(self, other: object) -> bool:
        """A pending call also equals a plain `ToolCall` with the same id, name and arguments."""
        if not isinstance(other, ToolCall):
            return NotImplemented
        same_call = (self.id, self.name, self.arguments) == (other.id, other.name, other.arguments)
        return same_call and self.needs == getattr(other, "needs", self.needs)


@frozen
class Decision:
    """The answer to a pending call: an approval, a denial, or a result from outside."""

    call_id: str
    approved: bool = True
    arguments: dict[str, Any] | None = None  # Edited arguments, which replace the model's.
    reason: str = ""
    by: str | None = None
    result: ToolOutput | None = None
    nobody_to_ask: bool = False  # It was denied because no person could be reached.

    @property
    def answers(self) -> Need:
        return "approval" if self.result is None else "result"


def start_record(call: ToolCall, received: Json | None) -> Json:
    """The record of a call's start. It includes `received` only if that differs from the call."""
    differs = received is not None and received != call.arguments
    return {"toolCallId": call.id} | ({"arguments": received} if differs else {})


def outcome_record(call_id: str, outcome: CallOutcome) -> Json:
    return {"toolCallId": call_id, "outcome": outcome}


def request_record(request: PendingCall) -> Json:
    record: Json = {"toolCallId": request.id, "needs": request.needs}
    if request.rule is not None:
        record["rule"] = request.rule
    if request.parent is not None:  # The call itself is only in the nested agent's log.
        record |= {"parent": request.parent, "via": list(request.via)}
        record |= {"name": request.name, "arguments": request.arguments}
    return record


def read_request(data: Json, call: ToolCall | None) -> PendingCall:
    """`call` is the call of the reply that the record names, if there is one."""
    call = call or ToolCall(
        str(data.get("toolCallId")), str(data.get("name")), read_arguments(data) or {}
    )
    via = data.get("via")
    return PendingCall(
        call.id,
        call.name,
        call.arguments,
        needs="result" if data.get("needs") == "result" else "approval",
        rule=_optional_text(data, "rule"),
        parent=_optional_text(data, "parent"),
        via=tuple(map(str, via)) if isinstance(via, list) else (),
    )


def decision_record(decision: Decision) -> Json:
    details = {
        "arguments": decision.arguments,
        "reason": decision.reason or None,
        "by": decision.by,
    }
    given = {name: value for name, value in details.items() if value is not None}
    return {"toolCallId": decision.call_id, "approved": decision.approved, **given}


def read_decision(data: Json) -> Decision:
    return Decision(
        str(data.get("toolCallId")),
        data.get("approved") is True,
        read_arguments(data),
        _optional_text(data, "reason") or "",
        _optional_text(data, "by"),
    )


def read_arguments(data: Json) -> Json | None:
    arguments = data.get("arguments")
    return arguments if isinstance(arguments, dict) else None


def read_message(data: Json) -> Message | None:
    try:
        return pi.read_message(data.get("message"))
    except FormatError:
        return None


def _optional_text(data: Json, key: str) -> str | None:
    value = data.get(key)
    return value if isinstance(value, str) else None
