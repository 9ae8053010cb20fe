"""Where each rule stands at each event of a recorded session."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from rho_fsm.errors import FormatError
from rho_fsm.recordings.calls import Call, End, Prompt, Start, Step
from rho_fsm.recordings.fold import Fold
from rho_fsm.recordings.replay import Replay, Setting
from rho_fsm.recordings.summary import excerpt, signature, values_summary
from rho_fsm.rules import Rule
from rho_fsm.rules.amounts import written
from rho_fsm.rules.engine import Attempt
from rho_fsm.rules.registers import blank_register
from rho_fsm.rules.views import state_of

_WINDOWS_FOLLOWED = 50


class Mention(NamedTuple):
    """A row at which a rule was consulted or moved, for one key."""

    row: int
    rule: int
    key: str | None  # None means that the rule starts afresh for every key.
    values: str = ""  # The key, formatted for display.
    state: str = ""
    may_end: bool = True


def first_state(rule: Rule) -> str:
    if rule.scope == "shared":
        return "kept in the ledger, across sessions"
    return "no call yet" if rule.form == "only_if" else _state(rule, blank_register(rule), 0)


def mentions(setting: Setting, fold: Fold) -> list[Mention]:
    follower = _Follower(Replay(setting, fold.labels))
    found: list[Mention] = []
    for step in fold.steps:
        try:
            found += follower.see(step)
        except RecursionError:
            raise FormatError(f"line {step.line}: its JSON is nested too deeply") from None
    return found


class _Follower:
    """A call counts when it ends, by what was known then, and again if the host resolves it."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._attempts: dict[Call, Attempt] = {}
        self._windows: dict[tuple[int, str], Mention] = {}  # The states that time may yet change.

    def see(self, step: Step) -> Iterator[Mention]:
        replay = self._replay
        yield from self._aged(step)
        if isinstance(step, Prompt):
            replay.prompted(step.text)
            afresh = (at for at, rule in enumerate(replay.book.rules) if rule.scope == "prompt")
            yield from (Mention(step.row, at, None) for at in afresh)
        elif isinstance(step, Start):
            attempt = replay.attempt(step.call, str(len(self._attempts)), step.time)
            self._attempts[step.call] = attempt
            yield from self._states(step, attempt)
            yield from self._conditions(step, attempt)
        elif isinstance(step, End) and step.call.ran:
            attempt = self._attempts[step.call]
            if attempt.id not in replay.memory.unresolved:
                replay.start(attempt)
            replay.end(attempt.id, replay.ending(step.call, step.outcome))
            yield from self._states(step, attempt)

    def _states(self, step: Step, attempt: Attempt) -> Iterator[Mention]:
        book = self._replay.book
        for at, _, key, values in book.touches(attempt):
            rule = book.watches[at]
            is_kept = isinstance(rule, Rule) and rule.scope != "shared" and rule.form != "only_if"
            if is_kept and key is not None:
                shown = excerpt(json.dumps(values, ensure_ascii=False)[1:-1], 60)
                yield self._now(step, Mention(step.row, at, key, shown))

    def _now(self, step: Step, about: Mention) -> Mention:
        replay, key = self._replay, about.key or ""
        rule = replay.book.rules[about.rule]
        register = replay.book.register(replay.memory, about.rule, key)
        if rule.within and (lacking := replay.lacks(rule, step.time)):
            return about._replace(state=f"undecided, for want of {lacking}")
        now = replay.clock(step.time)
        state, may_end = _state(rule, register, now), state_of(rule, register, now).may_end
        about = about._replace(row=step.row, state=state, may_end=may_end)
        if rule.within and state != first_state(rule):
            self._windows[about.rule, key] = about
        else:
            self._windows.pop((about.rule, key), None)
        return about

    def _aged(self, step: Step) -> Iterator[Mention]:
        """Windows slide, so look again at the most recent of them, which the page lists."""
        for before in list(self._windows.values())[-_WINDOWS_FOLLOWED:]:
            if (after := self._now(step, before)).state != before.state:
                yield after

    def _conditions(self, step: Start, attempt: Attempt) -> Iterator[Mention]:
        for at, rule in self._replay.rules_on(attempt.name):
            if rule.form != "only_if":
                continue
            touches = self._replay.book.touches(attempt, [at])
            if lacking := self._replay.lacks(rule, step.time):
                state = f"undecided, for want of {lacking}"
            elif objections := self._replay.judge(attempt, step.time, touches).objections:
                (against,) = objections
                if against.kind == "forbidden":
                    state = f"does not hold, with {values_summary(against.values)}"
                else:
                    state = f"cannot be checked. {against.text}"
            else:
                state = "holds"
            call = excerpt(signature(attempt.name, attempt.arguments), 60)
            yield Mention(step.row, at, "", call, excerpt(state, 400))


def _state(rule: Rule, register: Any, now: int) -> str:
    state = " or ".join(state_of(rule, register, now).states)
    is_sum = rule.form == "at_most" and not rule.counts
    return f"{state} of {written(rule.limit)}" if is_sum and rule.limit is not None else state
