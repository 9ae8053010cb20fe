"""Checks AG-UI's event order, as `@ag-ui/client` 1.0 enforces it, using our invariants' names.

It also refuses four things that the client accepts: a stream that ends inside a run, a result for a
call that was never announced, a second result, and a run that ends with another run's id.
"""

from rho_fsm.recordings.ag_ui_wire import Json
from rho_fsm.verify.monitor._violation import expect

_RUN, _STEP, _MESSAGE, _TOOL = "run-brackets", "turn-brackets", "message-brackets", "tool-brackets"
# For each family of start and end events: its invariant, its id field, and its id namespace.
_FAMILIES = {
    "TEXT_MESSAGE": (_MESSAGE, "messageId", "message"),
    "REASONING_MESSAGE": (_MESSAGE, "messageId", "reasoning"),
    "REASONING": (_MESSAGE, "messageId", "reasoning"),
    "TOOL_CALL": (_TOOL, "toolCallId", "call"),
}


def invariant_of(kind: str) -> str:
    """The invariant that an event of this type breaks if it is not well formed."""
    if kind.startswith(("TEXT_", "REASONING_", "THINKING_", "MESSAGES_")):
        return _MESSAGE
    return _TOOL if kind.startswith("TOOL_") else _STEP if kind.startswith("STEP_") else _RUN


class AgUiOrder:
    """Takes a stream's events in their long form, and raises `Violation` at the first wrong one.

    Its state is `new`, `running`, `finished` or `failed`. What is open, and which sub-agent owns
    it, is reset for each run. Calls and interrupts are kept, because the thread's next run answers
    them.
    """

    def __init__(self) -> None:
        self.state = "new"
        self._run: tuple[str, str] = ("", "")
        self._calls: set[tuple[str, str]] = set()  # Pairs of a thread id and a call id.
        self._interrupts: dict[str, set[str]] = {}
        self._reset()

    def _reset(self) -> None:
        self._open: dict[tuple[str, str], None] = {}
        self._steps: dict[tuple[str | None, str], None] = {}
        self._subagents: dict[str, bool] = {}  # Whether each is still running.
        self._owners: dict[tuple[str, str], str | None] = {}
        self._answered: set[str] = set()

    def see(self, event: Json) -> None:
        kind = event["type"]
        if kind == "RUN_STARTED":
            return self._start_run(event)
        expect(self.state != "failed", _RUN, "nothing after RUN_ERROR but a new RUN_STARTED")
        if kind == "RUN_ERROR":
            self.state = "failed"
            return
        expect(self.state == "running", _RUN, f"a RUN_STARTED before {kind}")
        family, _, phase = kind.rpartition("_")
        if kind == "RUN_FINISHED":
            self._finish_run(event)
        elif kind == "TOOL_CALL_RESULT":
            self._result(event)
        elif kind == "MESSAGES_SNAPSHOT":
            self._take_messages(event["messages"])
        elif family in _FAMILIES:
            self._bracket(family, phase, event)
        elif family == "STEP":
            self._step(phase, event)
        elif family == "SUBAGENT":
            self._subagent(phase, event)
        elif family == "ACTIVITY":
            self._activity(phase, event)
        elif kind == "REASONING_ENCRYPTED_VALUE":
            spaces = ["call"] if event["subtype"] == "tool-call" else ["message", "reasoning"]
            known = [key for space in spaces if (key := (space, event["entityId"])) in self._owners]
            for key in known[:1]:
                self._expect_owner(key, event.get("subagentRunId"), _MESSAGE)

    def finish(self) -> None:
        expect(self.state != "running", _RUN, "a RUN_FINISHED or RUN_ERROR before the stream ends")

    def pass_over(self, event: Json) -> None:
        """Record the calls of a run that had a violation, so that the next run can answer them."""
        if event["type"] == "TOOL_CALL_START":
            self._calls.add((self._run[0], event["toolCallId"]))

    def _start_run(self, event: Json) -> None:
        was, self.state, self._run = self.state, "running", (event["threadId"], event["runId"])
        self._reset()
        asked = self._interrupts.pop(event["threadId"], set())
        expect(was != "running", _RUN, "a RUN_FINISHED or RUN_ERROR before another RUN_STARTED")
        if given := event.get("input"):
            self._take_messages(given["messages"])
            left = asked - {entry["interruptId"] for entry in given.get("resume", ())}
            expect(not left, _RUN, f"the input to answer the interrupt {min(left, default='')!r}")

    def _finish_run(self, event: Json) -> None:
        for family, name in self._open:
            expect(False, _FAMILIES[family][0], f"a {family}_END of {name!r} before RUN_FINISHED")
        for _, name in self._steps:
            expect(False, _STEP, f"a STEP_FINISHED of {name!r} before RUN_FINISHED")
        for name, running in self._subagents.items():
            expect(not running, _RUN, f"the sub-agent {name!r} to end before RUN_FINISHED")
        same = (event["threadId"], event["runId"]) == self._run
        expect(same, _RUN, f"the end of run {self._run[1]!r} of thread {self._run[0]!r}")
        if (outcome := event.get("outcome")) and outcome["type"] == "interrupt":
            expect(outcome.get("interrupts"), _RUN, "at least one interrupt in this outcome")
            self._interrupts[self._run[0]] = {each["id"] for each in outcome["interrupts"]}
        self.state = "finished"

    def _bracket(self, family: str, phase: str, event: Json) -> None:
        invariant, id_key, space = _FAMILIES[family]
        name, owner = event[id_key], event.get("subagentRunId")
        if phase == "START":
            wanted = f"a {family}_END of {name!r} before it starts again"
            expect((family, name) not in self._open, invariant, wanted)
            self._open[family, name] = None
            if family == "TOOL_CALL":
                self._calls.add((self._run[0], name))
                self._answered.discard(name)
                self._start_call(event)
            self._owners.setdefault((space, name), owner)
        else:
            wanted = f"an open {family}_START of {name!r} before {event['type']}"
            expect((family, name) in self._open, invariant, wanted)
            if phase == "END":
                del self._open[family, name]
        self._expect_owner((space, name), owner, invariant)

    def _start_call(self, event: Json) -> None:
        """A call belongs to the agent that wrote its message."""
        message = ("message", event.get("parentMessageId") or "")
        if message in self._owners:
            self._expect_owner(message, event.get("subagentRunId"), _TOOL)
            owner = self._owners.setdefault(("call", event["toolCallId"]), self._owners[message])
            expect(owner == self._owners[message], _TOOL, "a call to have its message's sub-agent")

    def _result(self, event: Json) -> None:
        name = event["toolCallId"]
        wanted = f"a TOOL_CALL_START of {name!r}, or a message that has it, before its result"
        expect((self._run[0], name) in self._calls, _TOOL, wanted)
        expect(name not in self._answered, _TOOL, f"only one result of {name!r}")
        self._answered.add(name)
        self._owners["message", event["messageId"]] = event.get("subagentRunId")

    def _step(self, phase: str, event: Json) -> None:
        step = (event.get("subagentRunId"), name := event["stepName"])
        if phase == "STARTED":
            expect(
                step not in self._steps, _STEP, f"the step {name!r} to finish before it restarts"
            )
            self._steps[step] = None
        else:
            expect(
                step in self._steps, _STEP, f"a STEP_STARTED of {name!r} by the same agent first"
            )
            del self._steps[step]

    def _subagent(self, phase: str, event: Json) -> None:
        name = event["subagentRunId"]
        if phase == "STARTED":
            expect(name not in self._subagents, _RUN, f"the sub-agent {name!r} to start only once")
            parent = event.get("parentSubagentRunId")
            expect(parent is None or parent in self._subagents, _RUN, f"{parent!r} to start first")
        else:
            expect(self._subagents.get(name), _RUN, f"the sub-agent {name!r} to be running")
        self._subagents[name] = phase == "STARTED"

    def _activity(self, phase: str, event: Json) -> None:
        key, owner = ("activity", event["messageId"]), event.get("subagentRunId")
        if phase == "DELTA":
            self._expect_owner(key, owner, _MESSAGE)
        elif key not in self._owners or event.get("replace") is not False:
            self._owners[key] = owner

    def _take_messages(self, messages: list[Json]) -> None:
        for message in messages:
            role, owner = message["role"], message.get("subagentRunId")
            space = role if role in ("reasoning", "activity") else "message"
            self._owners[space, message["id"]] = owner
            for call in message.get("toolCalls", ()):
                self._owners["call", call["id"]] = owner
                self._calls.add((self._run[0], call["id"]))

    def _expect_owner(self, key: tuple[str, str], named: str | None, invariant: str) -> None:
        fits = named is None or self._owners.get(key, named) == named
        expect(fits, invariant, f"{key[1]!r} to go on under the agent that began it, not {named!r}")
