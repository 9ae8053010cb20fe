"""Describes an ordeal for a person to read, with one sentence for each notable event."""

from rho_fsm import events
from rho_fsm.answers import PendingCall
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import AssistantMessage, ToolCall, UserMessage

_QUOTED_CHARS = 100


def signature(call: ToolCall | PendingCall) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
    return f"{call.name}({_short(arguments)})"


def _short(text: str) -> str:
    return text if len(text) <= _QUOTED_CHARS else text[:_QUOTED_CHARS] + "..."


def _quoted(text: str) -> str:
    return repr(_short(text))


class Story:
    """The numbered sentences so far. It remembers started calls, to name them when they end."""

    def __init__(self) -> None:
        self._sentences: list[str] = []
        self._started: dict[str, str] = {}  # Signatures, by call id.
        # Ids already described, since a resume announces a reply again.
        self._replies: set[str] = set()

    def __str__(self) -> str:
        lines = (f"{at:>3}. {sentence}" for at, sentence in enumerate(self._sentences, 1))
        return "\n".join(["The ordeal:", *lines])

    def tell(self, sentence: str) -> None:
        self._sentences.append(sentence)

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.MessageEnd(MessageEntry(message=UserMessage() as message)):
                self.tell(f"The user says {_quoted(message.text)}.")
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply) as entry):
                if reply.calls and entry.id not in self._replies:
                    self.tell(f"The model calls {' and '.join(map(signature, reply.calls))}.")
                elif not reply.calls and not reply.failed:
                    self.tell(f"The model says {_quoted(reply.text)}.")
                self._replies.add(entry.id)
            case events.ToolExecutionStart(call_id, name, arguments):
                self._started[call_id] = signature(ToolCall(call_id, name, arguments))
            case events.ToolExecutionEnd():
                call = self._started.get(event.id, event.name)
                if not event.is_error:
                    self.tell(f"{call} returns {_quoted(event.text)}.")
                else:
                    how = "is not run" if event.duration_ms is None else "fails"
                    self.tell(f"{call} {how}: {_quoted(event.text)}.")
            case events.Retry():
                self.tell(f"The model call fails and is retried: {_quoted(event.error)}.")
            case events.Compaction():
                self.tell("The context is compacted.")
            case events.Error(text):
                self.tell(f"There is an error: {_quoted(text)}.")
            case events.AgentEnd(reason):
                self.tell(f"The run ends: {reason}.")
