"""The calls that a model could make under a set of rules, reduced to the fewest tools and values.

Rules only compare values for equality, so each value is represented by a number. Arguments that
some rule compares with each other form a *family*, and share one range of numbers.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from attrs import frozen

from rho_fsm.rules.proof import arguments
from rho_fsm.rules.proof.examples import example, main_form, parameter, result_schema, variety
from rho_fsm.rules.proof.subject import Offered, Step
from rho_fsm.rules.rule import ANY, Rule, key_of
from rho_fsm.schemas.reader import fields_of_result

OTHER = -1  # Stands for any value that the search does not track.
NONE = -2  # A null, which is also the key of a call that lacks the argument.
Value: TypeAlias = tuple[int, int]  # A family, and a number.
Key: TypeAlias = tuple[Value | str, ...]  # With same="*", the tool's name comes first.

_EXTRA = "note"  # An undeclared argument, for a schema that allows them.


@frozen(eq=False)
class Known:
    """All the tools of one name, as one that takes any call that one of them takes."""

    name: str
    offered: tuple[Offered, ...]
    traits: Hashable = ()  # Whatever else may set its calls apart when a story is replayed.

    @property
    def always_asks(self) -> bool:
        return all(each.always_asks for each in self.offered)

    def may_have(self, name: str) -> bool:
        return any(arguments.may_have(each.tool, name) for each in self.offered)

    def may_lack(self, name: str) -> bool:
        return any(arguments.may_lack(each.tool, name) for each in self.offered)

    def may_be_null(self, name: str) -> bool:
        tools = (each.tool for each in self.offered if arguments.may_have(each.tool, name))
        return any(arguments.may_be_null(tool, name) for tool in tools)

    def spare(self, compared: Sequence[str]) -> str | None:
        """The argument with the most values among those that no rule names."""
        ranks = {
            name: variety(parameter(each.tool, name))
            for each in self.offered
            for name in arguments.declared(each.tool)
        }
        if any(arguments.is_open(each.tool) for each in self.offered):
            ranks.setdefault(_EXTRA, 1)
        return max((n for n in ranks if n not in compared), key=ranks.__getitem__, default=None)


class Slot(NamedTuple):
    """A place in a call that holds a value."""

    name: str
    family: int
    source: Literal["argument", "absent", "result"]
    # Whether it may be null, and whether to try that first. An absent one is always null.
    null: Literal["never", "last", "first"]


class Touch(NamedTuple):
    """How a tool's calls affect one rule."""

    rule: int
    column: int
    arguments: tuple[int, ...]  # The slots that form the key.
    prefix: tuple[str, ...] = ()
    moves: bool = True  # False if the call fails, and so is only judged.
    undoes: bool = False  # If a part of the key is null, it reaches every key.


class Action(NamedTuple):
    """One way to call a tool, which represents all the tools that the rules treat the same way."""

    tool: Known
    alike: tuple[str, ...]
    slots: tuple[Slot, ...]
    touches: tuple[Touch, ...]
    spare: str | None  # An argument that gets a new value each time, to get past same="*".
    fails: bool = False


class Call(NamedTuple):
    action: Action
    numbers: tuple[int, ...]

    def key(self, touch: Touch) -> Key:
        slots = self.action.slots
        return (*touch.prefix, *[(slots[at].family, self.numbers[at]) for at in touch.arguments])

    def reaches_every_key(self, touch: Touch) -> bool:
        return touch.undoes and any(self.numbers[at] == NONE for at in touch.arguments)


def actions_of(
    rules: Sequence[Rule], tools: Sequence[Known], exact: Rule | None = None
) -> list[Action]:
    """The ways to call the tools that the rules govern, for one tool of each kind.

    `exact` is a claim among the rules.
    """
    families, kinds = _families(rules, tools), dict[Any, tuple[list[Action], list[str]]]()
    for tool in tools:
        if any(rule.column(tool.name) is not None for rule in rules):
            actions = list(_actions(rules, tool, families, exact))
            kind = (tool.always_asks, tool.traits, *[_effects(rules, each) for each in actions])
            kinds.setdefault(kind, (actions, []))[1].append(tool.name)
    return [each._replace(alike=tuple(names)) for some, names in kinds.values() for each in some]


def calls_of(actions: Sequence[Action], numbers: dict[int, list[int]]) -> Iterator[Call]:
    """Every call whose values are from `numbers`, by family, or are null where they may be."""
    for action in actions:
        for chosen in itertools.product(*[_choices(slot, numbers) for slot in action.slots]):
            yield Call(action, chosen)


def values_needed(actions: Sequence[Action]) -> dict[int, int]:
    """For each family, the largest number of its values that one call can use."""
    needed: dict[int, int] = {}
    for action in actions:
        families = [slot.family for slot in action.slots if slot.source != "absent"]
        for slot in action.slots:
            needed[slot.family] = max(needed.get(slot.family, 0), families.count(slot.family))
    return needed


def steps_of(calls: Sequence[Call | None]) -> list[Step]:
    """The calls with values of the types that their tools take. None is a user's message."""
    forms: dict[int, list[tuple[Any, Any]]] = {}
    for action in {id(call.action): call.action for call in calls if call}.values():
        for slot in action.slots:
            forms.setdefault(slot.family, []).append(_form(action.tool, slot))
    strictest = {k: min(some, key=lambda each: variety(each[0])) for k, some in forms.items()}
    steps = []
    for serial, call in enumerate(calls):
        if call is None:
            continue
        action, given = call.action, dict[str, dict[str, Any]](argument={}, result={})
        for slot, number in zip(action.slots, call.numbers, strict=True):
            if number != NONE:
                value = example(*strictest[slot.family], number)
                is_text = _form(action.tool, slot)[0].get("type") == "string"
                given[slot.source][slot.name] = str(value) if is_text else value
            elif slot.source == "argument" and not _is_null_by_default(action.tool, slot.name):
                given["argument"][slot.name] = None
        if action.spare:
            form = _form(action.tool, Slot(action.spare, 0, "argument", "never"))
            given["argument"][action.spare] = example(*form, serial)
        outcome: Any = "no_effect" if action.fails else "took_effect"
        prompted = serial > 0 and calls[serial - 1] is None
        result = given["result"] or ...
        steps.append(Step(action.tool.name, given["argument"], result, outcome, prompted))
    return steps


def follows(steps: Sequence[Step], calls: Sequence[Call | None]) -> bool:
    """Whether the last steps have equal arguments just where the calls have equal numbers.

    They may not, if a type has too few values.
    """
    pairs = {
        (slot.family, number, key_of([step.arguments.get(slot.name)]))
        for step, call in zip(reversed(steps), filter(None, reversed(calls)), strict=False)
        for slot, number in zip(call.action.slots, call.numbers, strict=True)
        if slot.source == "argument"
    }
    return len(pairs) == len({each[:2] for each in pairs}) == len({each[::2] for each in pairs})


def _form(known: Known, slot: Slot) -> tuple[Any, Any]:
    """The schema of a slot's values, and the schema that its references point into."""
    tools = [each.tool for each in known.offered]
    if slot.source == "result":
        root = result_schema(tools[0])
        return main_form(main_form(root, root).get("properties", {}).get(slot.name), root), root
    tool = next((each for each in tools if slot.name in arguments.declared(each)), tools[0])
    return parameter(tool, slot.name), tool.spec.parameters


def _is_null_by_default(known: Known, name: str) -> bool:
    return any(each.name == name and each.default is None for each in known.offered[0].tool.takes)


def _choices(slot: Slot, numbers: dict[int, list[int]]) -> list[int]:
    if slot.source == "absent":
        return [NONE]
    own = numbers[slot.family]
    return own if slot.null == "never" else [*own, NONE] if slot.null == "last" else [NONE, *own]


def _effects(rules: Sequence[Rule], action: Action) -> Hashable:
    touches = tuple(
        (touch._replace(column=0), tuple(row[touch.column] for row in rules[touch.rule].table))
        for touch in action.touches
    )
    return touches, tuple(slot._replace(name="") for slot in action.slots)


def compared(rule: Rule, tool: str) -> tuple[str, ...] | None:
    """The arguments by which the rule tells the tool's calls apart, or None if it ignores them."""
    if (column := rule.column(tool)) is None:
        return None
    return rule.same[column] if rule.same else ()


def _actions(
    rules: Sequence[Rule], tool: Known, families: dict[tuple[str, str], int], exact: Rule | None
) -> Iterator[Action]:
    by_rule = [compared(rule, tool.name) for rule in rules]
    names = list(dict.fromkeys(n for some in by_rule if some and some != (ANY,) for n in some))
    whole = [rule for rule, each in zip(rules, by_rule, strict=True) if each == (ANY,)]
    spare = tool.spare(names) if whole else None
    # A model can always evade a same="*" rule by changing an argument that no other rule compares.
    evades = bool(spare) and all(
        _allows_any_new_call(r, tool.name) and r is not exact for r in whole
    )
    ways = [[False] * tool.may_have(name) + [True] * tool.may_lack(name) for name in names]
    for lacks in itertools.product(*ways):
        slots = [
            Slot(name, families[tool.name, name], "absent", "first")
            if absent
            else Slot(name, families[tool.name, name], "argument", _null(tool.may_be_null(name)))
            for name, absent in zip(names, lacks, strict=True)
        ]
        if spare and not evades:  # It stands for all the other arguments together.
            family = families.setdefault((tool.name, spare), len(families))
            slots.append(Slot(spare, family, "argument", "never"))
        touches, written = [], tuple(range(len(slots)))
        for index, (rule, some) in enumerate(zip(rules, by_rule, strict=True)):
            column = rule.column(tool.name)
            if column is None or some is None or (some == (ANY,) and evades):
                continue
            if some == (ANY,):
                absent = [slot.name for slot in slots if slot.source == "absent"]
                touches.append(Touch(index, column, written, (tool.name, *absent)))
            elif touch := _touch(
                rule, Touch(index, column, tuple(map(names.index, some))), tool, slots
            ):
                touches.append(touch)
        action = Action(tool, (), tuple(slots), tuple(touches), spare if evades else None)
        yield action
        # A call that fails changes no state, unless a rule counts it as read.
        failing = tuple(t._replace(moves=t.column in rules[t.rule].reading) for t in touches)
        if len({touch.moves for touch in failing}) == 2:
            yield action._replace(touches=failing, fails=True)


def _touch(rule: Rule, touch: Touch, tool: Known, slots: list[Slot]) -> Touch | None:
    """What becomes of a touch if the call lacks a compared argument. It may add to `slots`."""
    if all(slots[at].source != "absent" for at in touch.arguments):
        return touch
    if not rule.takes_key_from_result(touch.column):
        return None if rule.tools[touch.column] == ANY else touch
    places = []
    for at in touch.arguments:
        if (slot := slots[at]).source == "absent":
            fields = [fields_of_result(each.tool.returns) for each in tool.offered]
            has_it = any(slot.name in (some or ()) for some in fields)
            slot = slot._replace(source="result", null="last" if has_it else "first")
            slots += [] if slot in slots else [slot]
        places.append(slots.index(slot))
    return touch._replace(arguments=tuple(places), undoes=touch.column in rule.undoing)


def _null(possible: bool) -> Literal["never", "last"]:
    return "last" if possible else "never"


def _allows_any_new_call(rule: Rule, tool: str) -> bool:
    column = rule.column(tool) or 0
    return rule.allows(0, column) and rule.may_end(rule.after(0, column))


def _families(rules: Sequence[Rule], tools: Sequence[Known]) -> dict[tuple[str, str], int]:
    families: dict[tuple[str, str], int] = {}
    for rule in rules:
        by_tool = [(tool.name, compared(rule, tool.name)) for tool in tools]
        keyed = [[(tool, n) for n in names] for tool, names in by_tool if names and names != (ANY,)]
        for linked in zip(*keyed, strict=True):
            merged = {families.setdefault(each, len(families)) for each in linked}
            families = {
                k: min(merged) if family in merged else family for k, family in families.items()
            }
    return families
