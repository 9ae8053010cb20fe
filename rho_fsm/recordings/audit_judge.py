"""Judging recorded steps with the evaluator that enforces rules."""

import difflib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from rho_fsm.errors import ConfigError, FormatError
from rho_fsm.recordings.audit_steps import Attempt, Prompt, Step, conversations_in
from rho_fsm.recordings.breach import Breach
from rho_fsm.recordings.near_miss import is_near_miss
from rho_fsm.recordings.reader import Source
from rho_fsm.recordings.summary import counted, excerpt
from rho_fsm.rules import Rule, engine
from rho_fsm.rules.binding import as_rules
from rho_fsm.rules.engine import Ending, Memory, Rulebook
from rho_fsm.rules.judge import Judge

_logger = logging.getLogger("rho_fsm")


def find_breaches(
    given: Iterable[Rule], source: Source, partial: bool, absent: Collection[str]
) -> list[Breach]:
    rules = as_rules(given)
    breaches: list[Breach] = []
    suspects: dict[Attempt, int] = {}
    unknown: dict[Attempt, int] = {}
    arguments_seen: dict[str, set[str]] = defaultdict(set)
    real_names: set[str] = set()  # A call that never ran may hold the model's own slip.
    for number, steps in enumerate(conversations_in(source, partial), 1):
        judges = [_Judge(rule, number) for rule in rules]
        for step in steps:
            if isinstance(step, Attempt):
                arguments_seen[step.call.name].update(step.call.arguments)
                if step.outcome != "no_effect":
                    real_names.update([step.call.name, *step.call.arguments])
                if step.outcome == "unknown" and _is_ruled(step.call.name, rules):
                    unknown[step] = number
            for judge in judges:
                breaches += judge.see(step)
        suspects |= {attempt: number for judge in judges for attempt in judge.suspects}
    for what, name, known in dict.fromkeys(_names_never_seen(rules, arguments_seen)):
        if name not in absent:
            _report_name(what, name, known, known & real_names)
    _warn_of(suspects, "of unknown outcome broke a rule if it took effect")
    others = {attempt: number for attempt, number in unknown.items() if attempt not in suspects}
    _warn_of(others, "that a rule counts may or may not have taken effect")
    return breaches


def _is_ruled(tool: str, rules: Sequence[Rule]) -> bool:
    return any(rule.column(tool) is not None for rule in rules)


def _warn_of(attempts: dict[Attempt, int], what: str) -> None:
    """`attempts` maps each call to the number of its conversation."""
    if attempts:
        first = min(attempts, key=lambda attempt: attempt.line)
        _logger.warning(
            "%s %s, first in conversation %d: %s",
            "a call" if len(attempts) == 1 else f"each of {counted(len(attempts), 'call')}",
            what,
            attempts[first],
            excerpt(f"{first.call.name} ({first.call.id})"),
        )


class _Judge:
    """Checks one rule over one conversation.

    A debt is a call that the rule requires before a run may finish. Besides the rule's states, the
    judge keeps each unreported debt with the call that caused it. A debt is reported when a run
    finishes, and not again until another call renews it.
    """

    def __init__(self, rule: Rule, conversation: int) -> None:
        self._rule, self._conversation = rule, conversation
        self._book, self._memory = Rulebook([rule]), Memory()
        self._debts = self._first_debts()
        self.suspects: list[Attempt] = []  # Forbidden calls whose own outcome is unknown.

    def see(self, step: Step) -> Iterator[Breach]:
        if isinstance(step, Attempt):
            yield from self._see_call(step)
        elif isinstance(step, Prompt):
            self._memory = self._book.prompted(self._memory, "")
            if self._rule.scope == "prompt":
                self._debts = self._first_debts()
        elif step.done:
            yield from self._report_debts(step.line)

    def _first_debts(self) -> dict[str, Attempt | None]:
        return {"": None} if any(self._book.debts(Memory())) else {}

    def _see_call(self, attempt: Attempt) -> Iterator[Breach]:
        rule, book = self._rule, self._book
        call = engine.Attempt(attempt.call.id, attempt.call.name, attempt.call.arguments)
        try:
            touches = book.touches(call)
        except RecursionError:
            raise FormatError(f"line {attempt.line}: its JSON is nested too deeply") from None
        if not touches or attempt.outcome == "no_effect":
            return
        for each in Judge(book, self._memory, 0).verdict(call).objections:
            if attempt.approved and each.asks:
                continue
            if attempt.outcome == "took_effect":
                place = self._conversation, call.id, call.name, rule.name, attempt.line
                yield Breach(*place, "forbidden", each.certain)
            else:
                self.suspects.append(attempt)
        self._memory = book.ended(
            book.started(self._memory, call), call.id, Ending(attempt.outcome)
        )
        key = touches[0].key or ""
        if not rule.can_owe or book.register(self._memory, 0, key).may_end(rule):
            self._debts.pop(key, None)
        elif attempt.outcome == "took_effect":
            self._debts[key] = attempt

    def _report_debts(self, line: int) -> Iterator[Breach]:
        debts, self._debts = self._debts, {}
        for key, cause in debts.items():
            states = self._book.register(self._memory, 0, key).states(self._rule, 0)
            certain = self._rule.may_end_in.isdisjoint(states)
            call_id, tool = (cause.call.id, cause.call.name) if cause else (None, None)
            yield Breach(self._conversation, call_id, tool, self._rule.name, line, "owed", certain)


def _names_never_seen(
    rules: Sequence[Rule], seen: dict[str, set[str]]
) -> Iterator[tuple[str, str, frozenset[str]]]:
    """For each name that no call uses, yield a message, the name, and those that it may mean."""
    unnamed = frozenset(seen) - {tool for rule in rules for tool in rule.tools}
    for rule in rules:
        for column, tool in enumerate(rule.tools):
            if tool != "*" and tool not in seen:
                yield f"a rule names the tool {tool!r}, which is never called", tool, unnamed
                continue
            called = [name for name in seen if rule.column(name) == column]
            known = frozenset(argument for name in called for argument in seen[name])
            for name in rule.same[column] if rule.same and called else ():
                if name != "*" and name not in known:
                    which = "no call" if tool == "*" else f"no call to {tool!r}"
                    yield f"a rule compares the argument {name!r}, which {which} has", name, known


def _report_name(what: str, name: str, known: Collection[str], real: Collection[str]) -> None:
    """Only a near miss is an error, because a recording does not list all tools."""
    if meant := [other for other in real if is_near_miss(name, other)]:
        raise ConfigError(
            f"{what}: did you mean {min(meant)!r}? If the name is right, pass absent=[{name!r}] "
            f"(to the command, --absent {name})"
        )
    nearest = difflib.get_close_matches(name, known, n=1)
    _logger.warning("%s%s", what, f": the nearest is {nearest[0]!r}" if nearest else "")
