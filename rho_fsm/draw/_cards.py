"""The cards that the page's detail pane shows for a call, a reply, a message, a turn or a run."""

from typing import Any, Literal, NamedTuple

from attrs import define, field

from rho_fsm.base.text import clip
from rho_fsm.messages import AssistantMessage, Usage
from rho_fsm.recordings.calls import Call
from rho_fsm.recordings.exact_json import exact, member
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.summary import duration, excerpt, usage_summary

DETAIL_CHARS = 100_000
_LEAST_DELAY = 0.25  # Seconds.


class Section(NamedTuple):
    title: str
    text: str
    style: Literal["text", "json", "thinking", "error"] = "text"


@define(eq=False)
class Card:
    """The details of one item. The timeline draws most cards as bars.

    A card is "unfinished" from its first event until `close` gives it a status. An abandoned card
    stays "unfinished", and `end` is the row at which it was abandoned.
    """

    kind: str
    label: str
    start: int  # `start` and `end` are indexes of the session's rows.
    end: int | None = None
    status: str = "unfinished"
    took: str = ""  # Its duration, if that is known.
    facts: dict[str, str] = field(factory=dict)
    sections: dict[str, Section] = field(factory=dict)
    children: dict[str, None] = field(factory=dict)  # The sessions of a call's sub-agents.

    def show(
        self, title: str, text: str, style: Literal["text", "json", "thinking", "error"] = "text"
    ) -> None:
        if text:
            self.sections[title] = Section(title, clip(text, DETAIL_CHARS), style)

    def add_usage(self, title: str, usage: Usage) -> None:
        if usage.total or usage.cost:
            self.facts[title] = usage_summary(usage)

    def close(self, row: int, status: str, seconds: float | None) -> None:
        self.end, self.status = row, status
        self.took = "" if seconds is None else duration(seconds * 1000)


def describe_reply(card: Card, reply: AssistantMessage, usage: Usage) -> None:
    card.facts["Stop reason"] = reply.stop_reason
    card.add_usage("Usage", usage)
    card.show("Error", reply.error or "", "error")
    card.show("Thinking", reply.thinking, "thinking")
    card.show("Reply", reply.text)
    for number, call in enumerate(reply.calls, 1):
        card.show(f"Call {number}: {call.name}", exact(b"", call.arguments), "json")


def describe_arguments(card: Card, call: Call, record: Record) -> None:
    """Add the arguments, from a request event or the call's start event."""
    written = member(record.raw, "args" if record.pi else "arguments")
    card.show("Arguments", exact(written, call.arguments), "json")


def describe_result(card: Card, call: Call, record: Record) -> None:
    assert call.end is not None
    card.show("Result", call.end.text or "(empty)", "error" if call.end.is_error else "text")
    if call.end.details is not None and call.cause != "refused":  # Those only name the rule.
        card.show("Details", exact(member(record.raw, "details"), call.end.details), "json")


def describe_delay(card: Card, in_tool: float, whole: float) -> None:
    """Say so if the tool's own time is much less than that between the call's start and end."""
    if whole - in_tool > max(_LEAST_DELAY, whole / 5):
        delay = duration((whole - in_tool) * 1000)
        card.facts["Outside the tool"] = f"{delay}, as in a hook or a write to the session"
        card.label = f"{card.label}: {card.took}, and {delay} outside the tool"


def describe_outcome(card: Card, call: Call) -> None:
    """Add the facts that may be known only after the card's last event. Call this last."""
    facts = {"Call": call.id, "Decision": call.verdict, "Outcome": call.effect}
    if call.edit is not None:
        facts["Edit"] = _changes(call.proposed, call.edit)
    if call.rule is not None:
        facts["Refused by the rule" if call.status == "refused" else "Asked by the rule"] = (
            call.rule
        )
    for objection in call.objections:
        facts |= {f"With {name}": value for name, value in objection.values.items()}
    if call.status == "waiting":
        facts["Waits for"] = call.waits_for if call.waits_inside or call.roles else call.needs
    card.facts = {name: text for name, text in facts.items() if text} | card.facts
    if call.edited:
        card.show("The model's arguments", exact(b"", call.proposed), "json")
        if card.kind == "approval":  # Its event has the arguments from before the edit.
            card.sections.pop("Arguments", None)
            card.show("Approved arguments", exact(b"", call.edit), "json")


def _changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    def shown(arguments: dict[str, Any], name: str) -> str:
        return excerpt(exact(b"", arguments[name]), 60) if name in arguments else "nothing"

    changed = [name for name in before | after if before.get(name, ...) != after.get(name, ...)]
    return "; ".join(f"{name}: {shown(before, name)} → {shown(after, name)}" for name in changed)
