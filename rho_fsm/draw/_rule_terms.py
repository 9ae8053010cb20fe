"""What a rule says, and the part that each tool has in it, worked out from the rule's data.

A rule's name may be anything, so nothing here is taken from it.
"""

import ast
import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from numbers import Number

from rho_fsm.draw._table import Line, wrapped
from rho_fsm.rules.amounts import written
from rho_fsm.rules.rule import ANY, Fact, Function, Rule
from rho_fsm.rules.source import definition_of
from rho_fsm.rules.wording import span

WIDTH = 64  # Characters in a line of a rule.
_CODE_LINES = 12
_SCOPES = {"session": "in one session", "prompt": "in one prompt", "shared": "across sessions"}
_PLAIN_FACTS = {"now": "the time", "said": "what the user said", "deps": "the agent's deps"}

# What each word for a tool's part means. The first four are the calls that a rule can stop.
PARTS = {
    "guarded": "the rule can stop its calls",
    "counted": "the rule limits its calls",
    "summed": "the rule limits a sum over its calls",
    "hidden": "it is offered only where the chart allows it",
    "unlocks": "it lets the guarded tools run",
    "locks": "it bars the guarded tools",
    "taints": "anything that it returns bars them",
    "moves": "it changes the chart's state",
    "owes": "the run may not end after it",
    "settles": "it lets the run end",
    "informs": "a condition reads its results",
    "voids": "it makes such a result stale",
}
STOPPING = frozenset(list(PARTS)[:4])


def parts_of(rule: Rule, column: int) -> Iterator[str]:
    """The parts that the tool in `column` has in the rule itself, leaving aside its facts."""
    if rule.form == "at_most":
        yield "counted" if rule.counts else "summed"
        return
    targets = [row[column] for row in rule.table]
    if None in targets:
        yield "hidden" if rule.hide else "guarded"
    if rule.form == "requires" and (column in rule.undoing or targets[0] == 1):
        yield "locks" if column in rule.undoing else "unlocks"
    elif rule.form == "never" and targets[0] == 1:
        yield "taints" if column in rule.reading else "locks"
    elif rule.form == "must":
        yield "settles" if targets[0] in rule.may_end_in else "owes"
    elif rule.form == "machine" and None not in targets:
        yield "moves"


def parts_in_facts(rule: Rule, tool: str) -> Iterator[str]:
    for fact in rule.facts:
        if (column := fact.column(tool)) is not None:
            yield "voids" if column in fact.undoing else "informs"


def statement(rule: Rule) -> list[Line]:
    """The rule in its form's own words, with the source of its functions."""
    window = f" within {span(rule.within)}" if rule.within else ""
    lines = wrapped(_sentence(rule) + window, WIDTH)
    for function in rule.functions:
        lead = {"amount": "amount:", "limit": "limit:"}.get(function.gives, "unless")
        lines += [] if rule.form == "only_if" else wrapped(lead)
        lines += _source(function)
    return lines


def readings(rule: Rule) -> list[str]:
    """What each name in the rule's functions stands for, apart from the call's own arguments."""
    found = []
    for function in rule.functions:
        found += [f"{each.name}: {_fact(each.fact)}" for each in function.parameters if each.fact]
        found += [f"{name}: {value}" for name, value in _numbers(function).items()]
    return list(dict.fromkeys(found))


def reach(rule: Rule) -> list[str]:
    """Which calls the rule takes together."""
    compared = _compared(rule.same)
    lines = ["with the same arguments"] if compared == [ANY] else []
    if names := [name for name in (*compared, *rule.labels) if name != ANY]:
        lines.append(f"for the same {' and '.join(names)}")
    return [*lines, "at each call" if len(rule.states) == 1 else _SCOPES[rule.scope]]


def consequence(rule: Rule) -> list[str]:
    """What becomes of a call, or a run, that would break the rule."""
    lines = []
    if rule.otherwise == "ask":
        lines.append("refused unless approved" + (f" by {rule.role}" if rule.role else ""))
        lines += [f"within {span(rule.expires)}"] if rule.expires else []
    elif rule.form != "must":
        lines.append("not offered" if rule.hide else "refused")
    return [*lines, *(["an early end gets reminders, then fails"] if rule.can_owe else [])]


def tool_in_words(tool: str, among: Sequence[str]) -> str:
    if tool != ANY:
        return tool
    return "any other tool" if len(among) > 1 else "any tool"


def _sentence(rule: Rule) -> str:
    def having(part: str) -> str:
        columns = (n for n in range(len(rule.tools)) if part in parts_of(rule, n))
        return _either([rule.tools[n] for n in columns], rule.tools)

    match rule.form:
        case "only_if":
            return f"{having('guarded')} only if"
        case "requires":
            since = f" since the last {having('locks')}" if rule.undoing else ""
            return f"{having('guarded')} only after {having('unlocks') or 'itself'}{since}"
        case "never":
            causes = [having("locks"), rule.reading and f"reading {having('taints')}"]
            after = " or ".join(cause for cause in causes if cause)
            return f"never {having('guarded')}" + (f" after {after}" if after else "")
        case "must":
            when = f"after {having('owes')}" if having("owes") else "before the run is done"
            return f"must call {having('settles')} {when}"
        case "at_most":
            return f"{_either(rule.tools, rule.tools)} at most {_limit(rule)}"
    return "calls follow the chart below"


def _limit(rule: Rule) -> str:
    most = "the limit" if rule.limit is None else written(rule.limit)
    if not rule.counts:
        return f"{most} in total of {rule.of or 'the amount'}"
    words = {"1": "once", "2": "twice", "the limit": "as often as the limit"}
    return words.get(most, f"{most} times")


def _either(tools: Iterable[str], among: Sequence[str]) -> str:
    words = [tool_in_words(tool, among) for tool in tools]
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _compared(same: Iterable[Sequence[str]]) -> list[str]:
    return ["/".join(dict.fromkeys(names)) for names in zip(*same, strict=True)]


def _fact(fact: Fact) -> str:
    if fact.kind == "label":
        return f"the session's label {fact.name}"
    if fact.kind in _PLAIN_FACTS:
        return _PLAIN_FACTS[fact.kind]

    def tools(columns: Iterable[int]) -> str:
        return _either([fact.tools[column] for column in sorted(columns)], fact.tools)

    what = "the latest result of" if fact.kind == "latest" else "all calls of"
    compared = " and ".join(_compared(names for _, names in fact.same))
    clauses = [
        f"{what} {_either(fact.sources, fact.tools)}" + (compared and f" for the same {compared}"),
        fact.updating and f"updated by {tools(fact.updating)}",
        fact.undoing and f"since the last {tools(fact.undoing)}",
        fact.within and f"within {span(fact.within)}",
    ]
    return ", ".join(clause for clause in clauses if clause)


def _source(function: Function) -> list[Line]:
    """A function of several statements is shown whole, since its one line is only its name."""
    definition, code = definition_of(function.run) if function.run else None, [function.text]
    if definition and not isinstance(definition, ast.Lambda):
        body = definition.body[1:] if ast.get_docstring(definition) else definition.body
        if len(body) > 1 or function.text.startswith(f"{definition.name}("):
            code = "\n".join(map(ast.unparse, body)).splitlines()
    lines = [
        line
        for text in code
        for line in wrapped(text, WIDTH, "code", 2 + (len(text) - len(text.lstrip())) // 2)
    ]
    if len(lines) > _CODE_LINES + 1:
        lines[_CODE_LINES:] = wrapped(f"and {len(lines) - _CODE_LINES} more lines", 40, "quiet", 2)
    return lines


def _numbers(function: Function) -> dict[str, object]:
    """The constants that the function names. Texts are left out, because one may be a secret."""
    definition = definition_of(function.run) if function.run else None
    if definition is None or function.run is None:
        return {}
    values: dict[str, object] = {}
    with contextlib.suppress(ValueError):  # A variable that it closes over is not yet assigned.
        outer = inspect.getclosurevars(function.run)
        values = {**outer.globals, **outer.nonlocals}
    used = dict.fromkeys(node.id for node in ast.walk(definition) if isinstance(node, ast.Name))
    parameters = inspect.signature(function.run).parameters
    numbers = {name: values.get(name) for name in used if name not in parameters}
    numbers = {n: value for n, value in numbers.items() if isinstance(value, Number | timedelta)}
    for name, parameter in parameters.items():
        if isinstance(parameter.default, Number | timedelta):
            numbers[name] = f"{parameter.default}, unless the call gives it"
    return numbers
