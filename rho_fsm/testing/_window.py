"""A reference reducer: what a chat window should show after any event."""

from typing import Any, Literal, TypeAlias

from attrs import evolve, field, frozen

from rho_fsm import events
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import AssistantMessage, ToolResultMessage, UserMessage
from rho_fsm.outcomes import Outcome

Status: TypeAlias = Literal["planned", "needs_approval", "needs_result", "running", "ended"]


@frozen
class Bubble:
    role: Literal["user", "assistant"]
    text: str = ""
    thinking: str = ""
    streaming: bool = False  # It may yet grow, or be discarded.


@frozen
class Card:
    """A tool call. Once it has ended, `result` is its text."""

    id: str
    name: str
    arguments: dict[str, Any] = field(factory=dict)
    status: Status = "planned"
    result: str | None = None
    is_error: bool = False
    outcome: Outcome | None = None


@frozen
class ChatWindow:
    """Start from `ChatWindow()`, and call `after` with each of one session's events.

    A reply is one bubble, if it has any words, and then a card for each of its calls. Notices and
    the inner workings of sub-agents are not shown, apart from their calls that wait for a person.
    No event says that a call was answered, so its card waits until the call starts.
    """

    items: tuple[Bubble | Card, ...] = ()
    busy: bool = False
    retrying: bool = False
    compacting: bool = False
    queued: tuple[str, ...] = ()  # Messages that have not been delivered yet.
    error: str | None = None  # The last in the current or the last run.

    @property
    def bubbles(self) -> list[Bubble]:
        return [each for each in self.items if isinstance(each, Bubble)]

    @property
    def cards(self) -> list[Card]:
        return [each for each in self.items if isinstance(each, Card)]

    def after(self, event: events.Event) -> "ChatWindow":
        match event:
            case events.AgentStart():  # After a crash, the last run had no end.
                return evolve(self._at_rest(), busy=True, error=None)
            case events.AgentEnd():
                return self._at_rest()
            case events.MessageStart():
                return evolve(self, retrying=False)
            case events.MessageUpdate(kind, delta):
                draft = self._draft or Bubble("assistant", streaming=True)
                grown: dict[str, Any] = {kind: getattr(draft, kind) + delta}
                return self._without_draft()._adding(evolve(draft, **grown))
            case events.MessageEnd(MessageEntry(message=message), again=False):
                return self._with_message(message)
            case events.Retry():
                return evolve(self._without_draft(), retrying=True)
            case events.CompactionStart():
                return evolve(self._without_draft(), compacting=True)
            case events.Compaction() | events.CompactionSkipped():
                return evolve(self, compacting=False)
            case events.TurnEnd():
                return evolve(self._without_draft(), retrying=False)
            case events.Queue(steering, follow_up):
                return evolve(self, queued=(*steering, *follow_up))
            case events.Error(message):
                return evolve(self, error=message)
        return self._after_call_event(event)

    def _after_call_event(self, event: events.Event) -> "ChatWindow":
        match event:
            case events.ToolApprovalRequest():
                return self._showing(Card(event.id, event.name, event.arguments, "needs_approval"))
            case events.ToolResultRequest():
                return self._showing(Card(event.id, event.name, event.arguments, "needs_result"))
            case events.ToolExecutionStart():
                return self._showing(Card(event.id, event.name, event.arguments, "running"))
            case events.ToolExecutionUpdate() if id := _started_within(event.id, event.partial):
                return self._without([each for each in self.cards if each.id == id])
            case events.ToolExecutionEnd():
                return self._ending(event.id, event)
        return self

    def _with_message(self, message: object) -> "ChatWindow":
        match message:
            case UserMessage():
                return self._adding(Bubble("user", message.text))
            case AssistantMessage(text=text, thinking=thinking):
                said = [Bubble("assistant", text, thinking)] if text or thinking else []
                calls = [Card(call.id, call.name, call.arguments) for call in message.calls]
                return self._without_draft()._adding(*said, *([] if message.failed else calls))
            case ToolResultMessage():  # A call that a new prompt closes has only this.
                return self._ending(message.call_id, message)
        return self

    def _ending(self, id: str, end: events.ToolExecutionEnd | ToolResultMessage) -> "ChatWindow":
        card = next((each for each in self.cards if each.id == id), Card(id, end.name))
        if card.status == "ended":  # The message may add a note that is only for the model.
            return self
        ended = Card(id, end.name, card.arguments, "ended", end.text, end.is_error, end.outcome)
        inner = [each for each in self.cards if each.id.startswith(f"{id}/")]
        return self._without(inner)._showing(ended)

    @property
    def _draft(self) -> Bubble | None:
        return next((each for each in self.bubbles[-1:] if each.streaming), None)

    def _adding(self, *items: Bubble | Card) -> "ChatWindow":
        return evolve(self, items=(*self.items, *items))

    def _showing(self, card: Card) -> "ChatWindow":
        items = [card if isinstance(e, Card) and e.id == card.id else e for e in self.items]
        return evolve(self, items=tuple(items)) if card in items else self._adding(card)

    def _without(self, unwanted: list[Any]) -> "ChatWindow":
        return evolve(self, items=tuple(each for each in self.items if each not in unwanted))

    def _without_draft(self) -> "ChatWindow":
        return self._without([self._draft])

    def _at_rest(self) -> "ChatWindow":
        return evolve(self._without_draft(), busy=False, retrying=False, compacting=False)


def _started_within(call_id: str, carried: Any) -> str | None:
    """The id of a nested agent's call, at any depth, if the update says that it has started."""
    match carried:
        case {"type": "tool_execution_start", "id": inner}:
            return f"{call_id}/{inner}"
        case {"type": "tool_execution_update", "id": inner, "partial": deeper}:
            return _started_within(f"{call_id}/{inner}", deeper)
    return None
