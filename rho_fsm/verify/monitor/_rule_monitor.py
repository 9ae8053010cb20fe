"""Checks `rules-hold`. It reads rules only as data, and works each verdict out from all the calls.

The user's functions are never called here. The monitor sees what they were asked and what they
found, and accepts a finding only if it was made for this call, on the facts as they are now.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, Final, Literal, TypeAlias

from msgspec import Struct

from rho_fsm.base.replace import replace
from rho_fsm.rules.judge import Finding, Question
from rho_fsm.rules.rule import Fact, Function, Rule
from rho_fsm.verify.monitor._history import Arguments, History, Past, column_of
from rho_fsm.verify.monitor._violation import expect

# What a call is about. "unsaid" means that neither its arguments nor its result say.
Key: TypeAlias = list[Any] | Literal["unsaid"] | None
# A person may overrule "forbidden". Nobody may overrule a rule that could not be applied.
Breach: TypeAlias = Literal["forbidden", "undecided"] | None

_UNTOUCHED: Final = -1  # As state 0, but no call has had this key, so nothing is owed for it.


class Found(Struct, frozen=True):
    """What the rules' functions were asked about one call, and what they answered."""

    arguments: Arguments
    questions: tuple[Question, ...]
    findings: tuple[Finding, ...]


class Moment(Struct, frozen=True):
    """All that the verdict on a call depends on. `history` has the calls that started before it."""

    history: History
    now: int
    found: Found | None = None


def expect_allowed(
    rule: Rule, call: Past, moment: Moment, is_overruled: Callable[[Rule, str], bool]
) -> None:
    """`is_overruled` says whether the call with some id has an approval that covers a rule."""
    breach = _breach(rule, call, moment)
    allowed = breach is None or (breach == "forbidden" and is_overruled(rule, call.id))
    why = "to allow" if breach == "forbidden" else "to be checked, on today's facts, for"
    expect(allowed, "rules-hold", f'"{rule.name}" {why} the call to {call.name}')
    if rule.form == "only_if" or rule.limit_by or rule.amount_by:
        return
    history, is_guest = moment.history, call.id not in moment.history.batch
    for other in history.current:  # The new call may take effect before one that still runs.
        if other.ended is not None or (is_guest and other.lasting) or is_overruled(rule, other.id):
            continue
        rest = tuple(each for each in history.current if each is not other)
        was, now = (
            _breach(rule, other, Moment(replace(history, current=calls), moment.now))
            for calls in (rest, (*rest, call))
        )
        expect(was or not now, "rules-hold", f'"{rule.name}" to allow the call to {other.name}')


def expect_nothing_owed(rule: Rule, history: History) -> None:
    if len(rule.may_end_in) == len(rule.states):
        return
    calls = _counted(rule, Moment(history, 0))
    keys = [_key(rule, call) for call in calls] if rule.same else [[]]
    may_end = rule.may_end_in | ({_UNTOUCHED} if rule.same or 0 in rule.may_end_in else set())
    for key in keys:
        settled = not isinstance(key, list) or _states(rule, key, calls) <= may_end
        expect(settled, "rules-hold", f'"{rule.name}" to allow the run to be done')


def _breach(rule: Rule, call: Past, moment: Moment) -> Breach:
    column, key = column_of(rule, call.name), _key(rule, call)
    if column is None or not isinstance(key, list):
        return None
    calls = _counted(rule, moment)
    if rule.form == "at_most":
        return _over_limit(rule, call, [c for c in calls if _key(rule, c) == key], moment)
    if all(rule.table[max(state, 0)][column] is not None for state in _states(rule, key, calls)):
        return None
    if rule.condition is None:
        return "forbidden"
    finding = _finding(rule.condition, call, moment)
    if finding is None or finding.kind not in ("holds", "forbidden"):
        return "undecided"
    return None if finding.kind == "holds" else "forbidden"


def _over_limit(rule: Rule, call: Past, others: Sequence[Past], moment: Moment) -> Breach:
    def found(function: Function) -> Fraction | None:
        finding = _finding(function, call, moment)
        return Fraction(finding.number) if finding and finding.kind == "holds" else None

    limit = found(rule.limit_by) if rule.limit_by else rule.limit
    amount = found(rule.amount_by) if rule.amount_by else _amount(rule, call)
    # Later calls count this one by the amount that was stored with its start.
    if limit is None or amount is None or not 0 <= amount <= (_amount(rule, call) or 0):
        return "undecided"
    used = sum(max(_amount(rule, each) or 0, 0) for each in others)
    return None if used + amount <= limit else "forbidden"


def _amount(rule: Rule, call: Past) -> Fraction | None:
    if rule.amount_by:
        value = call.amounts.get(rule.amount_by.digest)
    else:
        value = call.arguments.get(rule.of) if rule.of else 1
    try:
        return Fraction(str(value))
    except (ValueError, ZeroDivisionError):
        return None


def _counted(rule: Rule, moment: Moment) -> list[Past]:
    """The calls that are in the rule's scope and window, and may have had an effect on it."""
    history, counted = moment.history, []
    for call in history.calls[history.before_prompt if rule.scope == "prompt" else 0 :]:
        if call.ended is not None and call.ran and column_of(rule, call.name) in rule.reading:
            call = replace(call, outcome="took_effect")
        if call.outcome != "no_effect" and _is_recent(rule, call, moment.now):
            counted.append(call)
    return counted


def _is_recent(watch: Rule | Fact, call: Past, now: int) -> bool:
    return not watch.within or call.ended is None or now - call.ended < watch.within


def _states(rule: Rule, key: list[Any], calls: Iterable[Past]) -> set[int]:
    states = {_UNTOUCHED}
    for call in calls:
        column, about = column_of(rule, call.name), _key(rule, call)
        if column is not None and (about == key or (about == "unsaid" and column in rule.undoing)):
            sources = [max(state, 0) for state in states]
            targets = [rule.table[source][column] for source in sources]
            moved = {s if t is None else t for s, t in zip(sources, targets, strict=True)}
            states = moved if call.outcome == "took_effect" else states | moved
    return states


# Facts


def _finding(function: Function, call: Past, moment: Moment) -> Finding | None:
    found = moment.found
    if found is None or found.arguments != call.arguments:
        return None
    question = next((each for each in found.questions if each.function == function.id), None)
    if question is None:
        return None
    for fact, marks in zip(function.facts, question.facts, strict=True):
        if fact.kind == "said":
            is_true = tuple(mark.result for mark in marks) == moment.history.said
        else:
            is_true = {mark.id: mark.result for mark in marks} == _results(fact, call, moment)
        if not is_true:
            return None
    return next((each for each in found.findings if each.function == function.id), None)


def _results(fact: Fact, judged: Past, moment: Moment) -> dict[str, str | None] | None:
    """By call id, the results that make up the fact. None if the fact is missing."""
    if not fact.tools:
        return {}
    key = [_spelt(judged.arguments.get(name)) for name in _compared(fact, judged.name)]
    calls = [call for call in moment.history.calls if _bears_on(fact, key, call)]
    if fact.kind == "history":
        calls = [call for call in calls if _is_recent(fact, call, moment.now)]
        in_doubt = any(call.outcome == "unknown" for call in calls)
        return None if in_doubt else {call.id: call.result for call in calls}
    if not calls or (last := calls[-1]).outcome != "took_effect" or last.result is None:
        return None
    undoes = column_of(fact, last.name) in fact.undoing or _key(fact, last) != key
    return None if undoes or not _is_recent(fact, last, moment.now) else {last.id: last.result}


def _bears_on(fact: Fact, key: list[Any], call: Past) -> bool:
    if (column := column_of(fact, call.name)) is None:
        return False
    is_look_up = fact.kind == "latest" and column not in fact.updating | fact.undoing
    if call.outcome == "no_effect" and not (is_look_up and call.ran):
        return False
    if (about := _key(fact, call)) == "unsaid":
        return call.outcome == "unknown" if fact.kind == "history" else not is_look_up
    return about == key


# Keys


def _key(watch: Rule | Fact, call: Past) -> Key:
    """None if the watch does not apply to the call."""
    if (column := column_of(watch, call.name)) is None:
        return None
    if isinstance(watch, Fact):
        names, from_result, spell = _compared(watch, call.name), True, _spelt
    else:
        names = watch.same[column] if watch.same else ()
        unlocks = watch.form == "requires" and watch.tools[column] != "*"
        from_result = (unlocks or column in watch.undoing) and watch.table[0][column] is not None
        spell = (lambda value: value) if watch.exact_keys else _spelt
    if names == ("*",):
        return [call.name, spell(call.arguments)]
    values = call.arguments
    if not set(names) <= set(values):
        if from_result:
            values = _fields(call.result) | values
            must_be_said = isinstance(watch, Fact) or column in watch.undoing
            if call.outcome != "took_effect" or (must_be_said and None in map(values.get, names)):
                return "unsaid"
        elif watch.tools[column] == "*":
            return None
    return [spell(values.get(name)) for name in names]


def _compared(fact: Fact, tool: str) -> tuple[str, ...]:
    return next((names for each in (tool, "*") for name, names in fact.same if name == each), ())


def _fields(result: str | None) -> dict[str, Any]:
    try:
        data = json.loads(result or "")
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}


def _spelt(value: Any) -> Any:
    """7, 7.0 and "7" are one value."""
    match value:
        case float() if value.is_integer():
            return str(int(value))
        case bool() | int() | float():
            return str(value).lower()
        case dict():
            return {name: _spelt(item) for name, item in value.items()}
        case list():
            return [_spelt(item) for item in value]
    return value
