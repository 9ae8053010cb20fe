"""Rules, and the facts and functions that they use, as plain data. The forms make them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Final, Literal, TypeAlias

from attrs import evolve, field, frozen

from rho_fsm.rules.amounts import Number

ANY: Final = "*"
FINAL_RESULT: Final = "final_result"  # `ANY` does not match this tool, so that a run can still end.

Form: TypeAlias = Literal["requires", "never", "at_most", "must", "only_if", "machine"]
Scope: TypeAlias = Literal["session", "prompt", "shared"]
Label: TypeAlias = str | int | float

_QUOTED = re.compile(r"""(Decimal\()?(['"])((?:\\.|(?!\2).)*)\2""")
_PLAIN_WORDS = re.compile(r"(?:[^\W\d]| )*")


@frozen(kw_only=True)
class Watch:
    """Something that follows the calls of some tools."""

    tools: tuple[str, ...] = ()  # "*" stands for every tool that is not named.
    within: int | None = None  # Only calls in the last so many milliseconds count.
    undoing: frozenset[int] = frozenset()  # The columns of the tools given as `since`.

    def column(self, tool: str) -> int | None:
        """The tool's index in `tools`, or None if its calls are not followed."""
        if tool in self.tools:
            return self.tools.index(tool)
        return self.tools.index(ANY) if ANY in self.tools and tool != FINAL_RESULT else None


@frozen(kw_only=True)
class Fact(Watch):
    """What a condition may read, apart from the call's own arguments."""

    kind: Literal["latest", "history", "label", "now", "said", "deps"]
    name: str = ""  # Of a label.
    updating: frozenset[int] = frozenset()  # The columns of the tools given as `updated_by`.
    # Pairs of a tool and the arguments that say what its call is about. "*" is any other tool.
    same: tuple[tuple[str, tuple[str, ...]], ...] = ()

    def compared(self, tool: str) -> tuple[str, ...]:
        return self._by_tool.get(tool) or self._by_tool.get(ANY, ())

    @cached_property
    def _by_tool(self) -> dict[str, tuple[str, ...]]:
        return dict(self.same)

    @property
    def sources(self) -> list[str]:
        """The tools that the model can call to bring the fact up to date."""
        others = self.updating | self.undoing
        return [tool for column, tool in enumerate(self.tools) if column not in others]


@frozen
class Parameter:
    name: str
    fact: Fact | None = None  # None for an argument of the call.
    optional: bool = False


@frozen(kw_only=True)
class Function:
    """A user's condition, amount or limit. The core knows only what it reads."""

    id: str  # Unique among an agent's rules.
    gives: Literal["condition", "amount", "limit"]
    parameters: tuple[Parameter, ...]
    text: str  # Its source in one line, as far as that is to be had.
    digest: str  # The same under any rule's name, so that stored amounts outlive a renaming.
    quick: bool = False  # Its source shows that it only computes on the values that it is given.
    # It is not stored, so a rule that was read from a journal has none.
    run: Callable[..., Any] | None = field(default=None, repr=False)

    @property
    def in_a_name(self) -> str:
        """Models and pages see a rule's name, so it leaves out texts such as addresses and ids."""
        return _QUOTED.sub(
            lambda m: m[0] if m[1] or _PLAIN_WORDS.fullmatch(m[3]) else "'...'", self.text
        )

    @property
    def facts(self) -> list[Fact]:
        return [each.fact for each in self.parameters if each.fact]


@frozen(kw_only=True)
class Rule(Watch):
    """`at_most` keeps a total. Each other form is a machine, which starts in state 0."""

    name: str
    form: Form = "machine"
    # For each of `tools`, the arguments whose values choose the total or the machine. ("*",) stands
    # for the tool with all its arguments. If this is empty, there is only one.
    same: tuple[tuple[str, ...], ...] = ()
    labels: tuple[str, ...] = ()  # The session's labels that `same=` names.
    scope: Scope = "session"
    otherwise: Literal["refuse", "ask"] = "refuse"
    role: str | None = None  # Who may overrule it.
    expires: int | None = None  # How many milliseconds they have.

    states: tuple[str, ...] = ()
    # For each state and each of `tools`: the next state, or None if the tool may not run there.
    table: tuple[tuple[int | None, ...], ...] = ()
    may_end_in: frozenset[int] = frozenset()
    hide: bool = False
    reading: frozenset[int] = frozenset()  # The columns whose calls count even if they fail.
    # Lets a call run that the table forbids. The table of `only_if` forbids them all.
    condition: Function | None = None

    limit: Number | None = None
    limit_by: Function | None = None
    of: str | None = None  # The argument that is summed. With no amount, calls are counted.
    amount_by: Function | None = None

    exact_keys: bool = False  # 7 and "7" are two values, as in a state stored at revision 2.

    def __str__(self) -> str:
        return self.name

    @cached_property
    def functions(self) -> list[Function]:
        return [each for each in (self.condition, self.amount_by, self.limit_by) if each]

    @cached_property
    def without_functions(self) -> "Rule":
        """The same rule, whose functions are described but cannot be run."""
        condition, limit_by, amount_by = (
            each and evolve(each, run=None)
            for each in (self.condition, self.limit_by, self.amount_by)
        )
        return evolve(self, condition=condition, limit_by=limit_by, amount_by=amount_by)

    @cached_property
    def facts(self) -> list[Fact]:
        return [fact for function in self.functions for fact in function.facts]

    @property
    def counts(self) -> bool:
        return self.form == "at_most" and self.of is None and self.amount_by is None

    @property
    def about_values(self) -> bool:
        """Whether it needs more than the order of calls and the equality of arguments."""
        return bool(self.functions or self.of or self.within)

    @property
    def can_owe(self) -> bool:
        return len(self.may_end_in) < len(self.states)

    @property
    def transitions(self) -> Iterator[tuple[str, str, str]]:
        """Each transition of a machine, as the names of its source, its tool and its target."""
        for used in range(int(self.limit) if self.counts and self.limit else 0):
            yield from ((f"{used} used", tool, f"{used + 1} used") for tool in self.tools)
        for source, row in zip(self.states, self.table, strict=True):
            for tool, target in zip(self.tools, row, strict=True):
                if target is not None:
                    yield source, tool, self.states[target]

    def only_unlocks(self, column: int) -> bool:
        """Whether such a call can only let others run."""
        return self.form == "requires" and self.allows(0, column) and column not in self.undoing

    def takes_key_from_result(self, column: int) -> bool:
        """Whether a call that lacks the compared arguments may have them in its result."""
        unlocks = self.form == "requires" and self.tools[column] != ANY and self.allows(0, column)
        return unlocks or (column in self.undoing and self.allows(0, column))

    def key(self, values: Sequence[Any]) -> str:
        if self.exact_keys and values:
            return json.dumps(_whole_numbers(list(values)), sort_keys=True, ensure_ascii=False)
        return key_of(values)

    # A count with a fixed limit is a machine too, whose state is the count.

    def allows(self, state: int, column: int) -> bool:
        if self.limit is not None:
            return state + 1 <= self.limit
        return self.table[state][column] is not None

    def after(self, state: int, column: int) -> int:
        """A call that ran though it was not allowed leaves the machine where it was."""
        if self.limit is not None:
            return state + 1 if self.allows(state, column) else state
        target = self.table[state][column]
        return state if target is None else target

    def may_end(self, state: int) -> bool:
        return not self.states or state in self.may_end_in


def key_of(values: Sequence[Any]) -> str:
    """One text for equal values. A number or a boolean equals the text that spells it."""
    return ascii([each if type(each) is str else spelt(each) for each in values]) if values else ""


def spelt(value: Any) -> Any:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return str(_whole_numbers(value))
    if isinstance(value, Mapping):
        return {key: spelt(item) for key, item in sorted(value.items())}
    return [spelt(item) for item in value] if isinstance(value, list) else value


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, Mapping):
        return {key: _whole_numbers(item) for key, item in value.items()}
    return [_whole_numbers(item) for item in value] if isinstance(value, list) else value
