"""Judging recorded calls in the order in which they started, by what became of each in the end."""

import heapq
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from rho_fsm.errors import ConfigError, FormatError
from rho_fsm.formats.foreign.conversation import left_out_note
from rho_fsm.outcomes import CERTAINTY, Objection, Outcome
from rho_fsm.recordings.breach import Breach
from rho_fsm.recordings.calls import Call, Done, Prompt, Start
from rho_fsm.recordings.fold import Fold, folds
from rho_fsm.recordings.near_miss import NamesInUse
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.replay import Replay, Setting
from rho_fsm.recordings.summary import counted, excerpt
from rho_fsm.rules.engine import Attempt, Ending, Memory, Rulebook
from rho_fsm.rules.judge import Finding, objection
from rho_fsm.rules.keyed import Touch
from rho_fsm.rules.rule import Label, Rule

_logger = logging.getLogger("rho_fsm")
_UNTYPED = (
    "The audit has no tools, so arguments and results are plain JSON, such as a dict in place of "
    "your class: pass tools=agent.ruled_tools (to a command, --agent MODULE:NAME)."
)


class _Judged(NamedTuple):
    """A call that ran, with its place in the audit."""

    conversation: int
    order: int
    file: str | None
    session_id: str | None
    call: Call
    outcome: Outcome


class _Shared(NamedTuple):
    """A call that a shared rule follows. It is judged once every source has been read."""

    times: tuple[int, int]  # Of its start and its end.
    is_timed: bool
    judged: _Judged
    attempt: Attempt
    findings: dict[str, Finding]
    ending: Ending
    labels: Mapping[str, Label]


class Auditor:
    def __init__(
        self, setting: Setting, failed: Callable[[str], bool] | None, names: NamesInUse
    ) -> None:
        """`names` is told of each call. It is the caller's, since it may span several auditors."""
        self._setting, self._failed, self._names = setting, failed, names
        self.conversations = self.calls = 0
        self.left_out: Counter[str] = Counter()
        self._found: list[tuple[tuple[int, int, int], Breach]] = []  # Each with its sort key.
        self._shared: list[list[_Shared]] = []  # For each conversation.
        self._not_run: set[Hashable] = set()  # The identities of such calls that never ran.
        self._ranks = {rule.name: rank for rank, rule in enumerate(setting.rules)}
        # Calls of unknown outcome that a rule follows, and those of them that it forbids.
        self._unknown: dict[tuple[int, int], str] = {}
        self._suspects: dict[tuple[int, int], str] = {}

    def read(self, records: Iterable[Record], file: str | None) -> None:
        try:
            for fold in folds(records):
                self.conversations += 1
                self.left_out += fold.left_out
                self._audit(fold, file)
        except FormatError as error:
            raise FormatError(f"{file}: {error}" if file else str(error)) from None

    def finish(self) -> list[Breach]:
        self._judge_shared()
        if self.left_out:
            _logger.warning("%s", left_out_note(self.left_out))
        _warn_of(self._suspects, "of unknown outcome broke a rule if it took effect")
        others = {at: call for at, call in self._unknown.items() if at not in self._suspects}
        _warn_of(others, "that a rule counts may or may not have taken effect")
        return [breach for _, breach in sorted(self._found, key=lambda each: each[0])]

    def _audit(self, fold: Fold, file: str | None) -> None:
        if line := fold.repeats_an_id_at:
            problem = "two calls of this reply have one id, so their results cannot be matched"
            raise FormatError(f"line {line}: {problem}")
        replay, number = Replay(self._setting, fold.labels), self.conversations
        debts = _Debts(replay)
        self._shared.append([])
        for order, step in enumerate(fold.steps):
            if isinstance(step, Prompt):
                replay.prompted(step.text)
                debts.prompted()
            elif isinstance(step, Done):
                for rule, cause, certain in debts.take():
                    call_id, tool = (cause.id, cause.name) if cause else (None, None)
                    place = number, call_id, tool, rule.name, step.line
                    self._add(order, Breach(*place, "owed", certain, file=file))
            elif isinstance(step, Start):
                self._names.see(call := step.call)
                self.calls += 1
                if call.ran and replay.book.columns(call.name):
                    outcome = self._outcome(call)
                    judged = _Judged(number, order, file, fold.session_id, call, outcome)
                    try:
                        debts.see(judged, self._judge(replay, judged, step.time))
                    except RecursionError:
                        problem = "its JSON is nested too deeply"
                        raise FormatError(f"line {call.line}: {problem}") from None
                elif call.identity and replay.book.shares(call.name):
                    self._not_run.add(call.identity)
        if not self._shared[-1]:
            self._shared.pop()

    def _outcome(self, call: Call) -> Outcome:
        if self._failed and call.message and _is_unmarked(call):
            return "no_effect" if self._failed(call.message.text) else "took_effect"
        return call.outcome

    def _judge(self, replay: Replay, judged: _Judged, time: float | None) -> Sequence[Touch]:
        call, rules = judged.call, [rule for _, rule in replay.rules_on(judged.call.name)]
        for rule in rules:
            if lacking := replay.lacks(rule, time):
                raise ConfigError(
                    f'the rule "{rule.name}" cannot be decided for conversation '
                    f"{judged.conversation}, which lacks {lacking}"
                )
        attempt = replay.attempt(call, f"{judged.conversation}:{judged.order}", time)
        findings, touches = {}, replay.book.touches(attempt)
        if judged.outcome != "no_effect":
            verdict = replay.judge(attempt, time, touches)
            findings = {each.function: each for each in verdict.findings}
            for each in verdict.objections:
                self._object(judged, each)
        if rules and judged.outcome == "unknown":
            self._unknown[judged.conversation, judged.order] = _named(call)
        ending = replay.ending(call, judged.outcome)
        if replay.book.shares(call.name):
            times, labels = (replay.clock(time), ending.at), replay.book.labels
            is_timed = time is not None or self._setting.now is not None
            shared = _Shared(times, is_timed, judged, attempt, findings, ending, labels)
            self._shared[-1].append(shared)
        replay.memory = replay.book.passed(replay.memory, attempt, ending, touches)
        return touches

    def _judge_shared(self) -> None:
        """Calls of the same time, and those of no time, go in the order of their sources."""
        every = [each for calls in self._shared for each in calls]
        untimed = [each for each in every if not each.is_timed]
        if 0 < len(untimed) < len(every):
            raise ConfigError(
                "shared rules go by the order of time, and conversation "
                f"{untimed[0].judged.conversation} has no times while others do: pass now=..."
            )
        ledger, memory = Rulebook(self._setting.rules, shared=True), Memory()
        conversations = _without_copies(self._shared, self._not_run)
        for each in heapq.merge(*conversations, key=lambda each: each.times):
            book = ledger.labelled(each.labels)
            touches = book.touches(each.attempt, book.remembered)
            for at, column, key, values in touches:
                if key is not None and each.ending.outcome != "no_effect":
                    case = book.rules[at], book.register(memory, at, key, values), column
                    if against := objection(*case, each.attempt, each.findings, each.times[0]):
                        self._object(each.judged, against)
            memory = book.passed(memory, each.attempt, each.ending, touches)

    def _object(self, judged: _Judged, against: Objection) -> None:
        call, took_effect = judged.call, judged.outcome == "took_effect"
        if call.is_overruled(against):
            return
        if not took_effect and not _is_unmarked(call):
            self._suspects[judged.conversation, judged.order] = _named(call)
            return
        place = judged.conversation, call.id, call.name, against.rule, call.line
        is_untyped = against.kind == "fault" and not self._setting.tools
        reason = f"{against.text} {_UNTYPED}" if is_untyped else against.text
        found = against.certain and took_effect, reason, against.values, judged.file
        if against.kind == "forbidden":
            self._add(judged.order, Breach(*place, "forbidden", *found))
        else:
            self._add(judged.order, Breach(*place, "unchecked", *found))

    def _add(self, order: int, breach: Breach) -> None:
        self._found.append(((breach.conversation, order, self._ranks[breach.rule]), breach))


def _without_copies(
    conversations: list[list[_Shared]], not_run: set[Hashable]
) -> list[list[_Shared]]:
    """Forks and a trace repeat a session's calls. Of each, keep the copy that knows the most."""
    every = [each.judged for calls in conversations for each in calls]
    stored = {_place_of(e): e.call for e in every if e.call.identity and e.session_id}
    decided = not_run | {each.call.identity for each in every if each.call.has_stored_start}
    kept: dict[Hashable, _Judged] = {}
    for each in sorted(every, key=lambda e: (-CERTAINTY[e.outcome], e.call.identity is None)):
        call = each.call if each.call.identity else stored.get(_place_of(each), each.call)
        if call.identity is None:
            kept[id(each)] = each
        elif call.has_stored_start:  # Two copies of a session may each have started it.
            kept.setdefault((call.identity, call.started_at), each)
        elif each.outcome != "unknown" or call.identity not in decided:  # A fork can only guess.
            kept.setdefault(call.identity, each)
    chosen = set(map(id, kept.values()))
    return [[each for each in calls if id(each.judged) in chosen] for calls in conversations]


def _place_of(judged: _Judged) -> Hashable:
    call = judged.call
    return judged.session_id, call.id, call.name, repr(call.arguments)


def _is_unmarked(call: Call) -> bool:
    """Whether only the result's words can say that it failed."""
    message = call.message
    if message is None or message.is_error or call.resolved:
        return False
    return message.cause in (None, "failed")


class _Debts:
    """The calls that rules require before a run may finish, each with the call that caused it.

    A debt is reported when a run finishes, and not again until another call renews it.
    """

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        book = replay.book
        self._can_owe = any(rule.can_owe for rule in book.rules)
        self._at_first = [book.rules.index(rule) for rule, _ in book.debts(Memory())]
        self._owed: dict[tuple[int, str], Call | None] = {(at, ""): None for at in self._at_first}

    def prompted(self) -> None:
        if not self._can_owe:
            return
        afresh = {at for at, rule in enumerate(self._replay.book.rules) if rule.scope == "prompt"}
        self._owed = {key: call for key, call in self._owed.items() if key[0] not in afresh}
        self._owed |= {(at, ""): None for at in self._at_first if at in afresh}

    def see(self, judged: _Judged, touches: Sequence[Touch]) -> None:
        book = self._replay.book
        for at, _, key, _ in touches if self._can_owe else ():
            if isinstance(rule := book.watches[at], Rule) and rule.can_owe and key is not None:
                if book.register(self._replay.memory, at, key).may_end(rule):
                    self._owed.pop((at, key), None)
                elif judged.outcome == "took_effect":
                    self._owed[at, key] = judged.call

    def take(self) -> list[tuple[Rule, Call | None, bool]]:
        """Each debt's rule and cause, and whether it is certain."""
        book, found = self._replay.book, []
        for (at, key), cause in self._owed.items():
            rule = book.rules[at]
            states = book.register(self._replay.memory, at, key).states(rule, 0)
            found.append((rule, cause, rule.may_end_in.isdisjoint(states)))
        self._owed = {}
        return found


def _named(call: Call) -> str:
    return excerpt(f"{call.name} ({call.id})")


def _warn_of(calls: dict[tuple[int, int], str], what: str) -> None:
    """`calls` has each call's name, by its conversation and its order there."""
    if calls:
        first = min(calls)
        _logger.warning(
            "%s %s, first in conversation %d: %s",
            "a call" if len(calls) == 1 else f"each of {counted(len(calls), 'call')}",
            what,
            first[0],
            calls[first],
        )
