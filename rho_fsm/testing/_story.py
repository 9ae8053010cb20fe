"""Describes an ordeal for a person to read, with one sentence for each notable event."""

from rho_fsm import events
from rho_fsm.answers import PendingCall
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import AssistantMessage, ToolCall, UserMessage
from rho_fsm.outcomes import STARTED

_QUOTED_CHARS = 100


def signature(call: ToolCall | PendingCall | events.ChildCall) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
    return f"{call.name}({short(arguments)})"


def short(text: str, limit: int = _QUOTED_CHARS) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def _quoted(text: str) -> str:
    return repr(short(text))


class Story:
    """The numbered sentences so far."""

    def __init__(self) -> None:
        self._sentences: list[str] = []

    def __str__(self) -> str:
        lines = (f"{at:>3}. {sentence}" for at, sentence in enumerate(self._sentences, 1))
        return "\n".join(["The ordeal:", *lines])

    def tell(self, sentence: str) -> None:
        self._sentences.append(sentence)


class Narrator:
    """Tells the part of one session or one sub-agent, under its name if it has one."""

    def __init__(self, story: Story, name: str = "", is_child: bool = False) -> None:
        self._story, self._name, self._is_child = story, name, is_child
        self._started: dict[str, str] = {}  # Signatures, by call id.
        self._replies: set[str] = set()  # A resume announces a reply again.
        self._children: dict[str, dict[str, Narrator]] = {}  # By the tool and the call's id.

    def tell(self, sentence: str) -> None:
        self._story.tell(f"[{self._name}] {sentence}" if self._name else sentence)

    def for_child(self, call: ToolCall) -> "Narrator":
        known = self._children.setdefault(call.name, {})
        if call.id not in known:
            name = f"{call.name} {len(known) + 1}" if known else call.name
            known[call.id] = Narrator(
                self._story, " > ".join(filter(None, [self._name, name])), True
            )
        return known[call.id]

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.MessageEnd(MessageEntry(message=UserMessage() as message)):
                if not self._is_child:  # Its task is in the call to it.
                    self.tell(f"The user says {_quoted(message.text)}.")
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply) as entry):
                for hosted in () if entry.id in self._replies else reply.hosted_calls:
                    self.tell(f"The vendor runs {hosted.name}.")
                if reply.calls and entry.id not in self._replies:
                    self.tell(f"The model calls {' and '.join(map(signature, reply.calls))}.")
                elif not (reply.calls or reply.hosted_calls or reply.failed or self._is_child):
                    self.tell(f"The model says {_quoted(reply.text)}.")
                self._replies.add(entry.id)
            case events.ToolExecutionStart(call_id, name, arguments):
                self._started[call_id] = signature(ToolCall(call_id, name, arguments))
            case events.ToolExecutionEnd():
                call = self._started.get(event.id, event.name)
                self.tell(
                    f"{call} {_how_it_failed(event)}: {_quoted(event.text)}."
                    if event.is_error
                    else f"{call} returns {_quoted(event.text)}."
                )
            case events.Retry():
                self.tell(f"The model call fails and is retried: {_quoted(event.error)}.")
            case events.Compaction():
                self.tell("The context is compacted.")
            case events.Error(text):
                self.tell(f"There is an error: {_quoted(text)}.")
            case events.AgentEnd(reason) if not (self._is_child and reason in ("done", "paused")):
                self.tell(f"The run ends: {reason}.")


def _how_it_failed(event: events.ToolExecutionEnd) -> str:
    if event.outcome == "unknown":
        return "may have taken effect"
    return "fails" if event.cause in STARTED else "is not run"
