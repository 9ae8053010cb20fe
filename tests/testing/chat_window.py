"""A small reducer for a chat window, into which one bug at a time can be planted."""

from rho_fsm.messages import AssistantMessage

BUGS = (
    "keeps a discarded attempt's text",
    "assumes that tools end in call order",
    "misses a run that ends during a retry wait",
    "forgets an approval that was never answered",
)


class Window:
    def __init__(self, bug=None):
        self.bug = bug
        self.typing = ""
        self.bubbles = []
        self.cards = {}  # For each call of the turn: None while it runs, and then its result.
        self.dialogs = set()  # Calls whose approval is being asked for.
        self.countdown = False  # "Retrying in 3 s".

    def see(self, event):
        match event.type:
            case "turn_start":
                self.cards = {}
            case "message_start":
                self.countdown = False
            case "message_update" if event.kind == "text":
                self.typing += event.delta
            case "message_end" if is_reply(event):
                # A resumed reply is announced again, and a stored text needs no deltas.
                self.bubbles.append(self.typing or event.entry.message.text)
                self.typing = ""
            case "retry" | "compaction_start":
                self.countdown = event.type == "retry"
                if self.bug != BUGS[0]:
                    self.typing = ""
            case "tool_approval_request":
                self.dialogs.add(event.id)
            case "tool_execution_start":
                self.dialogs.discard(event.id)
                self.cards[event.id] = None
            case "tool_execution_end":
                oldest = next(call for call, result in self.cards.items() if result is None)
                self.cards[oldest if self.bug == BUGS[1] else event.id] = event.text
            case "agent_end":
                self.typing = ""
                if self.bug != BUGS[2]:
                    self.countdown = False
                if self.bug != BUGS[3]:
                    self.dialogs = set()


def is_reply(event):
    return isinstance(getattr(event.entry, "message", None), AssistantMessage)


def check(window, events):
    """What a user would see must agree with what the session has stored."""
    for event in events:
        window.see(event)
        if event.type == "message_end" and is_reply(event):
            assert window.bubbles[-1] == event.entry.message.text
        elif event.type == "turn_end":
            for entry in event.tool_results:
                result = entry.message
                assert window.cards.get(result.call_id, result.text) == result.text
        elif event.type == "agent_end":
            assert not window.countdown and not window.dialogs
