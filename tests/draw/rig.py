"""Traces written event by event, for what no scripted agent gives: exact times, odd JSON, size."""

import itertools
import json
import re

from rho_fsm import draw, to_json
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import (
    AssistantMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from tests.verify.traces import as_file

USAGE = Usage(1200, 34, cost=0.0125)


def data_of(source, **options):
    """What the page's script is given."""
    page = draw.page(as_file(source) if isinstance(source, list) else source, **options)
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


class Trace(list):
    """One session's events, 10 ms apart."""

    def __init__(self, session_id="11111111-aaaa-4aaa-8aaa-111111111111"):
        self.session_id, self.time, self.ids = session_id, 1.8e9, itertools.count(1)

    def add(self, type, **fields):
        self.time += 0.01
        self.append({"type": type, **fields, "session_id": self.session_id, "time": self.time})

    def entry(self, message):
        return to_json(MessageEntry(f"{next(self.ids):08x}", None, 0, message))

    def say(self, message):
        self.add("message_start", entry=(entry := self.entry(message)))
        self.add("message_end", entry=entry)
        return entry

    def reply(self, text, calls=(), thinking=""):
        self.add("message_start", entry=self.entry(AssistantMessage(model="sonnet")))
        for kind, whole in (("thinking", thinking), ("text", text)):
            for word in re.findall(r"\S+\s*", whole):
                self.add("message_update", kind=kind, delta=word)
        content = (*([Thinking(thinking)] if thinking else []), Text(text), *calls)
        reply = AssistantMessage(content, "toolUse" if calls else "stop", USAGE, model="sonnet")
        self.add("message_end", entry=(entry := self.entry(reply)))
        return entry

    def run(self, prompt, *batches, thinking="", answer="All done."):
        """Each batch is a list of `step`s, which run in parallel."""
        self.add("agent_start")
        for turn, batch in enumerate([*batches, []], 1):
            self.add("turn_start", turn=turn)
            if turn == 1:
                self.say(UserMessage((Text(prompt),)))
            calls = [ToolCall(f"c{next(self.ids)}", s["name"], s["arguments"]) for s in batch]
            reply = self.reply("Let me look." if calls else answer, calls, thinking)
            results = self.run_batch(list(zip(calls, batch, strict=True)))
            self.add("turn_end", turn=turn, entry=reply, tool_results=results, error=None)
        self.add("agent_end", reason="done", unsent=[])
        return self

    def run_batch(self, batch):
        for call, _ in batch:
            self.add("tool_execution_start", id=call.id, name=call.name, arguments=call.arguments)
        for call, step in batch:
            for partial in step["progress"]:
                self.add("tool_execution_update", id=call.id, name=call.name, partial=partial)
            self.add("tool_execution_end", id=call.id, name=call.name, **step["end"])
        return [
            self.say(ToolResultMessage(call.id, call.name, (Text(end["text"]),), end["is_error"]))
            for call, end in ((call, step["end"]) for call, step in batch)
        ]

    def until(self, kind):
        """The events up to and including the first of that type."""
        return self[: self.line_of(kind)]

    def line_of(self, kind):
        return next(line for line, event in enumerate(self, 1) if event["type"] == kind)


def step(name, text="ok", *, failed=False, took=20, details=None, progress=(), **arguments):
    end = {"text": text, "is_error": failed, "details": details, "duration_ms": took}
    return {"name": name, "arguments": arguments, "progress": progress, "end": end}


def refused(name, rule, **arguments):
    text = f"This call breaks a rule: {rule}."
    return step(name, text, failed=True, took=None, details={"rule": rule}, **arguments)


def nested():
    """A parent, its child, and that one's child, whose only call fails."""
    grandchild = Trace("grandchild").run("Open the file", [step("read", "No file", failed=True)])
    child = Trace("child").run("Find the invoice", [step("clerk", progress=grandchild)])
    return Trace("parent").run("Audit March", [step("researcher", "Not found", progress=child)])


def haystack(events=50_000):
    """Three sessions of many runs, in which one call of the second session fails."""
    sessions = []
    for number, topic in enumerate(("Where is order", "Refund order", "Cancel order"), 1):
        trace = Trace(f"{number}" * 8 + "-aaaa-4aaa-8aaa-111111111111")
        for order in itertools.takewhile(lambda _, t=trace: len(t) < events / 3, itertools.count()):
            declined = (number, order) == (2, events // 200)
            refund = step(
                "refund", "Card declined" if declined else "Paid", failed=declined, took=1
            )
            trace.run(f"{topic} {order}", [step("lookup", order_id=order), refund])
        sessions.append(trace)
    return [event for each in itertools.zip_longest(*sessions) for event in each if event]
