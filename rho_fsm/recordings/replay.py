"""Passing a recording's calls through the engine that enforces rules."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, Final

from attrs import frozen

from rho_fsm.base.times import to_milliseconds
from rho_fsm.errors import ConfigError
from rho_fsm.outcomes import Outcome
from rho_fsm.recordings.calls import Call
from rho_fsm.rules.amounts import restored
from rho_fsm.rules.binding import RuledTool, as_labels, as_rules, check_rules
from rho_fsm.rules.engine import Attempt, Ending, Memory, Rulebook
from rho_fsm.rules.evaluator import Evaluator
from rho_fsm.rules.judge import Judge, Verdict
from rho_fsm.rules.keyed import Touch
from rho_fsm.rules.rule import Label, Rule

# No date is this late, so a condition that reads a time which was not recorded fails.
_NO_TIME: Final = 2**59


@frozen(slots=False)
class Setting:
    """The rules, and what they need that a recording may lack."""

    rules: tuple[Rule, ...]
    tools: Mapping[str, RuledTool]
    labels: Mapping[str, Label]
    now: int | None
    deps: Any
    namesakes: frozenset[str] = frozenset()  # The names that several of the given tools have.

    def book_for(self, labels: Mapping[str, Label]) -> Rulebook:
        """A book caches what it works out, so conversations share one unless labels matter."""
        return self._common_book or Rulebook(self.rules, {**self.labels, **labels})

    @cached_property
    def _common_book(self) -> Rulebook | None:
        return None if any(map(_labels_of, self.rules)) else Rulebook(self.rules)


def setting_of(
    rules: Iterable[Rule],
    tools: Iterable[Any] = (),
    labels: Mapping[str, Label] | None = None,
    now: datetime | None = None,
    deps: Any = None,
) -> Setting:
    if not isinstance(now, datetime | None):
        raise ConfigError(f"now= takes a datetime, not {now!r}")
    if isinstance(tools, str) or not isinstance(tools, Iterable):
        raise ConfigError("tools= takes a list, such as tools=agent.ruled_tools")
    checked, made = as_rules(rules), [_as_tool(each) for each in tools]
    if made:
        check_rules(checked, made, may_lack_tools=True)
    by_name = {tool.spec.name: tool for tool in reversed(made)}
    time = to_milliseconds(now) if now else None
    namesakes = frozenset(t.spec.name for t in made if t is not by_name[t.spec.name])
    return Setting(checked, by_name, as_labels(labels), time, deps, namesakes)


def _as_tool(given: Any) -> RuledTool:
    # Imported late, because most recordings are read without tools.
    from rho_fsm.tools import to_tool

    return to_tool(given)


class Replay:
    """The rules' memory of one conversation. Shared rules have none here, as in an agent."""

    def __init__(self, setting: Setting, labels: Mapping[str, Label]) -> None:
        self._setting = setting
        self.book = setting.book_for(labels)
        self.memory = Memory()
        self._evaluator = Evaluator(self.book, setting.tools, setting.deps)

    def clock(self, time: float | None) -> int:
        """A recorded time in the engine's unit."""
        if time is not None:
            return round(time * 1000)
        return _NO_TIME if self._setting.now is None else self._setting.now

    def lacks(self, rule: Rule, time: float | None) -> str | None:
        """What the rule needs that was neither recorded nor given, and how to give it."""
        if not (rule.functions or rule.labels or rule.within):
            return None
        for name in _labels_of(rule):
            if name not in self.book.labels:
                return (
                    f"the label {name!r}: pass labels={{{name!r}: ...}} "
                    f"(to a command, --label {name}=VALUE)"
                )
        if self._setting.deps is None and any(fact.kind == "deps" for fact in rule.facts):
            return "deps: pass deps=... (to a command, --agent with an agent that has them)"
        if self.clock(time) == _NO_TIME and _reads_time(rule):
            return "a time: pass now=datetime(...) (to a command, --now 2030-01-31T12:00)"
        return None

    def attempt(self, call: Call, key: str, time: float | None) -> Attempt:
        """The call as rules see it. `key` stands for its id, which a recording may use twice."""
        written = call.proposed if call.edit is None else call.edit
        is_received = call.arguments != written
        # Without the tool, nothing could make the received arguments from the written ones again.
        source = written if is_received and call.name in self._setting.tools else None
        amounts = {digest: restored(amount) for digest, amount in call.amounts.items()}
        attempt = Attempt(key, call.name, call.arguments, source, amounts)
        if not self.book.columns(call.name):
            return attempt
        # A recording does not say which of two such tools a sub-agent called.
        if not (call.parent and call.name in self._setting.namesakes):
            attempt = self._evaluator.as_read_now(attempt, is_received)
        return self._evaluator.measured(attempt, self.memory, self.clock(time))

    def judge(self, attempt: Attempt, time: float | None, touches: Sequence[Touch]) -> Verdict:
        """The verdict of the rules that it touches. Its findings serve shared rules too."""
        now = self.clock(time)
        judge = Judge(self.book, self.memory, now)
        verdict = judge.verdict(attempt, (), touches, every_rule=True)
        if verdict.questions:
            findings = self._evaluator.answer(attempt, verdict.questions, now)
            verdict = judge.verdict(attempt, findings, touches, every_rule=True)
        return verdict

    def rules_on(self, tool: str) -> Iterator[tuple[int, Rule]]:
        for index, _, _ in self.book.columns(tool):
            if isinstance(rule := self.book.watches[index], Rule):
                yield index, rule

    def prompted(self, text: str) -> None:
        self.memory = self.book.prompted(self.memory, text)

    def start(self, attempt: Attempt) -> None:
        self.memory = self.book.started(self.memory, attempt)

    def end(self, key: str, ending: Ending) -> None:
        self.memory = self.book.ended(self.memory, key, ending)

    def ending(self, call: Call, outcome: Outcome) -> Ending:
        at = self.clock(call.started_at if call.ended_at is None else call.ended_at)
        return Ending(
            outcome, at, call.ran, call.result, bool(call.message and call.message.clipped)
        )


def _labels_of(rule: Rule) -> list[str]:
    names = [fact.name for fact in rule.facts if fact.kind == "label"]
    return [*names, *(rule.labels if rule.scope == "shared" else ())]


def _reads_time(rule: Rule) -> bool:
    return bool(rule.within) or any(
        fact.within or fact.kind == "now" or (fact.kind == "history" and ".time" in function.text)
        for function in rule.functions
        for fact in function.facts
    )
