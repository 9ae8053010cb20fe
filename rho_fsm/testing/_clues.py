"""Values that are worth trying as arguments: those in results, labels, prompts and rules."""

import ast
import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from rho_fsm.rules.rule import Function, Rule
from rho_fsm.rules.source import definition_of

_MOST_FROM_ONE_TEXT = 200
_LONGEST_VALUE = 200
_MOST_SUGGESTED = 10
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# In prose, only what looks like an id, a number, an address or a path is taken for a value.
_TOKEN = re.compile(r"[\w#/][\w#@./:+-]*\w|\d")
_NOT_A_WORD = re.compile(r"[\d@./]")
_NUMBER = re.compile(r"\d{1,18}(\.\d{1,6})?")
_NAMES_AN_ID = frozenset({"id", "number", "no", "key", "ref", "reference", "code"})

# How likely a value is to be the one that an argument wants.
_SAME_NAME, _ALL_WORDS, _LOOKS_LIKE_AN_ID, _FROM_SCHEMA, _FAILED_ONCE = 3.0, 2.0, 0.2, 0.1, -0.5


class Clue(NamedTuple):
    value: str | int | float
    name: str  # Of the field that held it, or of the argument that a rule compares it with.
    context: frozenset[str] = frozenset()  # The words in the names around it.
    weight: float = 1.0


@functools.lru_cache(maxsize=4096)
def words_of(name: str) -> frozenset[str]:
    """The words of `order_ids` or `orderId`, in the singular, with "id" for words like it."""
    words = (word.lower().removesuffix("s") for word in _WORD.findall(name))
    return frozenset("id" if word in _NAMES_AN_ID else word for word in words)


def clues_in_text(text: str, source: str) -> list[Clue]:
    """The values in a result or a prompt. `source` names what gave it, such as a tool."""
    try:
        data = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        data = text
    found = _in_prose(data, source) if isinstance(data, str) else clues_in_data(data, "", source)
    return list(islice(found, _MOST_FROM_ONE_TEXT))


def clues_in_data(data: Any, name: str = "", above: str = "") -> Iterator[Clue]:
    if isinstance(data, Mapping):
        for key, item in data.items():
            if _NOT_A_WORD.search(key):  # A mapping from ids to things.
                yield from clues_in_data(key, name, f"{above} id")
            yield from clues_in_data(item, key, name or above)
    elif isinstance(data, list):
        for item in data:
            yield from clues_in_data(item, name, above)
    elif type(data) in (int, float) or (isinstance(data, str) and len(data) <= _LONGEST_VALUE):
        yield Clue(data, name, words_of(f"{name} {above}"))


def _in_prose(text: str, source: str) -> Iterator[Clue]:
    for line in text.splitlines():
        label = ""  # The last word before the value, as in "Orders: W1, W2".
        for token in _TOKEN.findall(line):
            if not _NOT_A_WORD.search(token):
                label = token
                continue
            yield from clues_in_data(token, label, source)
            if number := _NUMBER.fullmatch(token):
                yield from clues_in_data(float(token) if number[1] else int(token), label, source)
    if len(text.split()) == 1:
        yield from clues_in_data(text.strip().rstrip("."), "", source)


class RuleClues:
    """The constants in some rules, and the fields with which they compare each argument."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.clues: list[Clue] = []
        self.compared: dict[str, set[str]] = {}
        for rule in rules:
            if rule.of and rule.limit is not None:
                self.clues += [Clue(each, rule.of) for each in _scalars(rule.limit)]
            for names in zip(*filter(None, rule.same), strict=False):
                self._relate(names)
            for function in rule.functions:
                self._read(function, [rule.of] if rule.of and function.gives == "limit" else [])

    def _read(self, function: Function, summed: list[str]) -> None:
        for fact in function.facts:
            for names in zip(*(each for _, each in fact.same), strict=False):
                self._relate(names)
        if function.run is None or (definition := definition_of(function.run)) is None:
            return
        known = _names_known_to(function.run)
        for node in ast.walk(definition):
            if isinstance(node, ast.Compare | ast.Call) or (summed and node is definition):
                parts = list(ast.walk(node))
                named = [*summed, *filter(None, map(_name_in, parts))]
                self._relate(named)
                values = [value for part in parts for value in _constants_in(part, known)]
                if isinstance(node, ast.Call):  # As for `path.startswith("src/")`.
                    texts = [each for each in values if isinstance(each, str)]
                    values = [*(f"{t}a" for t in texts), *(f"a{t}" for t in texts), *values]
                else:  # A strict comparison leaves out the constant itself.
                    values += [n + by for n in values if not isinstance(n, str) for by in (1, -1)]
                self.clues += [Clue(value, name) for name in named for value in values]

    def _relate(self, names: Sequence[str]) -> None:
        for name in names:
            self.compared.setdefault(name, set()).update(names)


def _name_in(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(str(key))):
            return key
    return None


def _constants_in(node: ast.AST, known: Mapping[str, Any]) -> list[Any]:
    match node:
        case ast.Compare(left, _, others):
            operands = [left, *others]
        case ast.Call(args=operands) | ast.Tuple(operands) | ast.List(operands) | ast.Set(operands):
            pass
        case _:
            return []
    found = [each.value for each in operands if isinstance(each, ast.Constant)]
    return _scalars([*found, *(known.get(e.id) for e in operands if isinstance(e, ast.Name))])


def _names_known_to(run: Callable[..., Any]) -> dict[str, Any]:
    known = {name: each.default for name, each in inspect.signature(run).parameters.items()}
    with contextlib.suppress(TypeError, ValueError):  # A variable may not be assigned yet.
        outer = inspect.getclosurevars(run)
        return {**outer.globals, **outer.nonlocals, **known}
    return known


def _scalars(value: Any) -> list[Any]:
    if isinstance(value, Decimal | Fraction):
        return [int(value) if value == int(value) else float(value)]
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # A set's order changes from one process to the next.
    if isinstance(value, list | tuple | dict):
        return [each for item in islice(value, _MOST_FROM_ONE_TEXT) for each in _scalars(item)]
    return [value] if type(value) in (str, int, float) else []


def ranked(
    name: str,
    from_schema: list[Any],
    clues: Iterable[Clue],
    compared: Iterable[str],
    failures: Callable[[Any], int],
) -> list[Any]:
    """The values for an argument, the likeliest first. Of equals, the earlier clue comes first."""
    names, scores = {words_of(each) for each in (name, *compared)}, dict[Any, float]()
    for clue in clues:
        score = _SAME_NAME if words_of(clue.name) in names else _likeness(words_of(name), clue)
        scores[clue.value] = max(score * clue.weight, scores.get(clue.value, 0))
    scores |= {value: max(_FROM_SCHEMA, scores.get(value, 0)) for value in from_schema}

    def standing(value: Any) -> tuple[bool, float]:
        """A value of the right name stays ahead, since the call may have failed for another."""
        return scores[value] < _SAME_NAME, -scores[value] - _FAILED_ONCE * failures(value)

    order = sorted(scores, key=standing)
    return [value for at, value in enumerate(order) if at < _MOST_SUGGESTED or value in from_schema]


def _likeness(wanted: frozenset[str], clue: Clue) -> float:
    def weigh(words: frozenset[str]) -> float:
        return sum(0.3 if word == "id" else 1 for word in words)

    if shared := wanted & clue.context:
        return _ALL_WORDS * weigh(shared) / weigh(wanted)
    if not clue.context:  # A rule's constant, which is for another argument.
        return 0
    if isinstance(clue.value, str) and "id" in clue.context:
        return 2 * _LOOKS_LIKE_AN_ID
    is_like_one = _NOT_A_WORD.search(clue.value) if isinstance(clue.value, str) else "id" in wanted
    return _LOOKS_LIKE_AN_ID if is_like_one else 0
