"""The items of a conversation on a web page, and the base class that encodes their changes."""

from typing import Any, Literal, TypeAlias

from attrs import define, field

from rho_fsm import outcomes
from rho_fsm.events import EndReason
from rho_fsm.runtime.asking import Request

Json: TypeAlias = dict[str, Any]
TextKind: TypeAlias = Literal["text", "thinking"]
TEXT_KINDS: tuple[TextKind, ...] = ("thinking", "text")  # In the order in which they are shown.


@define(eq=False)
class Prompt:
    id: str
    text: str


@define(eq=False)
class Reply:
    id: str
    caller: "Call | None"  # The call whose sub-agent wrote it.
    pieces: dict[TextKind, list[str]] = field(factory=dict)
    calls: "list[Call]" = field(factory=list)
    sources: tuple[Json, ...] = ()  # The `url` and `title` of each page that it cites.

    def joined(self, kind: TextKind) -> str:
        return "".join(self.pieces.get(kind, ()))


@define(frozen=True)
class Outcome:
    text: str  # Safe to show to the user: see `_errors.outcome_of`.
    is_error: bool
    effect: outcomes.Outcome | None = None
    cause: outcomes.Cause | None = None
    rule: str | None = None
    duration_ms: int | None = None


@define(eq=False)
class Call:
    """A tool call as the page shows it.

    First its arguments may stream in `pieces`. Then it may wait for what `needs` names. Finally it
    gets its `outcome`.
    """

    # The page's id for the call. This is the session's `call_id`, unless the arguments were
    # streamed. A call has no id until its reply is complete, so a streamed one is named by its
    # position.
    id: str
    name: str
    reply: Reply
    call_id: str = ""
    arguments: Json = field(factory=dict)
    pieces: list[str] = field(factory=list)
    needs: str | None = None  # "approval" or "result".
    request: Request | None = None  # The latest request for approval,
    request_id: str = ""  # and the id that an answer to it must give.
    has_started: bool = False
    outcome: Outcome | None = None

    @property
    def terms(self) -> Json:
        """What a person has to know of the request besides the call, without what is empty."""
        request = self.request
        assert request is not None
        times = {"since": request.since, "expires": request.expires}
        terms = {"rules": list(request.rules), "roles": list(request.roles)}
        return {name: each for name, each in terms.items() if each} | {
            name: each.isoformat() for name, each in times.items() if each
        }

    @property
    def question(self) -> str:
        request, question = self.request, f"Approve the call to {self.name}?"
        assert request is not None
        question += "".join(f' It breaks the rule "{rule}".' for rule in request.rules)
        if request.roles:
            question += f" It needs approval by {' and '.join(request.roles)}."
        return question


class Encoder:
    """Each protocol overrides these methods to add its events to `out`. This base adds none."""

    def __init__(self) -> None:
        self.out: list[Json] = []

    def take(self) -> list[Json]:
        taken, self.out = self.out, []
        return taken

    def run_started(self) -> None: ...

    def prompted(self, prompt: Prompt, opens_run: bool) -> None: ...

    def text_added(self, reply: Reply, kind: TextKind, delta: str) -> None: ...

    def arguments_added(self, call: Call, delta: str) -> None: ...

    def reply_ended(self, reply: Reply) -> None: ...

    def reply_discarded(self, reply: Reply) -> None: ...

    def call_waits(self, call: Call) -> None: ...

    def call_edited(self, call: Call) -> None: ...

    def call_started(self, call: Call) -> None: ...

    def call_progressed(self, call: Call, progress: Any) -> None: ...

    def call_ended(self, call: Call) -> None: ...

    def subagent_started(self, call: Call) -> None: ...

    def subagent_ended(self, call: Call, reason: EndReason) -> None: ...

    def lines_restored(self, replies: list[Reply]) -> None: ...

    def run_ended(self, reason: EndReason) -> None: ...
