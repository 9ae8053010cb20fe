"""The life of one tool call, as a table. The code follows it, and the picture is drawn from it.

A call is `checking` while its arguments are validated and `before_tool_call` runs. If it needs
approval, it stays `checked` until the rules can judge it. It is `ready` until there is a slot and
the rules let it run. It is `suspended` while it waits for a result from outside, or while its
nested agent waits for an answer.

It is `judging` while the rules' functions run. With a ledger or a parent agent, it is `reserving`
while they judge it, and `settling` while they are told how it ended.
"""

from typing import Final, Literal, NamedTuple, TypeAlias

CallStatus: TypeAlias = Literal[
    "new",
    "checking",
    "checked",
    "judging",
    "reserving",
    "asking",
    "ready",
    "running",
    "suspended",
    "settling",
    "done",
]
Trigger: TypeAlias = Literal[
    "check",
    "pass",
    "ask",
    "allow",
    "approve",
    "recheck",
    "judge",
    "find",
    "reserve",
    "hear",
    "settle",
    "settled",
    "run",
    "suspend",
    "answer",
    "finish",
    "refuse",
    "recall",
]


class CallTransition(NamedTuple):
    source: CallStatus
    trigger: Trigger
    target: CallStatus


CALL_LIFE: Final = (
    CallTransition("new", "check", "checking"),
    CallTransition("checking", "pass", "checked"),
    CallTransition("checked", "allow", "ready"),
    CallTransition("checked", "ask", "asking"),
    CallTransition("asking", "approve", "ready"),
    CallTransition("ready", "run", "running"),
    CallTransition("running", "finish", "done"),
    # A rule with otherwise="ask" does not allow the call.
    CallTransition("ready", "ask", "asking"),
    # After a wait or an edit, the hook and the rules see the call again.
    CallTransition("asking", "recheck", "checking"),
    CallTransition("ready", "recheck", "checking"),
    # Conditions, and the say of a ledger or a parent.
    CallTransition("checked", "judge", "judging"),
    CallTransition("ready", "judge", "judging"),
    CallTransition("judging", "find", "checked"),
    CallTransition("checked", "reserve", "reserving"),
    CallTransition("ready", "reserve", "reserving"),
    CallTransition("reserving", "hear", "ready"),
    CallTransition("done", "settle", "settling"),
    CallTransition("settling", "settled", "done"),
    # Outside calls and nested agents.
    CallTransition("ready", "suspend", "suspended"),
    CallTransition("running", "suspend", "suspended"),
    CallTransition("suspended", "answer", "ready"),
    # A recovery turn picks each call up where the log left it.
    CallTransition("new", "recall", "done"),
    CallTransition("new", "ask", "asking"),
    CallTransition("new", "suspend", "suspended"),
    # A call that is invalid, blocked, denied, against a rule or overtaken by a stop.
    CallTransition("new", "refuse", "done"),
    CallTransition("checking", "refuse", "done"),
    CallTransition("checked", "refuse", "done"),
    CallTransition("judging", "refuse", "done"),
    CallTransition("reserving", "refuse", "done"),
    CallTransition("asking", "refuse", "done"),
    CallTransition("ready", "refuse", "done"),
    CallTransition("suspended", "refuse", "done"),
)
_TARGETS: Final = {(each.source, each.trigger): each.target for each in CALL_LIFE}


def next_status(status: CallStatus, trigger: Trigger) -> CallStatus:
    try:
        return _TARGETS[status, trigger]
    except KeyError:
        raise ValueError(f"a call that is {status} has no transition {trigger!r}") from None
