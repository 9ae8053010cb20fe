"""The short forms of a rule."""

import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any, TypeAlias, overload

from rho_fsm.errors import ConfigError
from rho_fsm.rules._options import (
    Otherwise,
    Same,
    Tools,
    as_machine,
    in_words,
    tool_names,
    with_options,
)
from rho_fsm.rules.amounts import exact, written
from rho_fsm.rules.rule import Rule, Scope
from rho_fsm.rules.source import read_function

Condition: TypeAlias = Callable[..., Any]

_NOT_GIVEN: Any = ()  # Not None, which a variable that was left unset would pass for.


@overload
def only_if(
    tools: Tools, condition: Condition, *, otherwise: Otherwise = ..., name: str | None = ...
) -> Rule: ...
@overload
def only_if(
    tools: Tools, *, otherwise: Otherwise = ..., name: str | None = ...
) -> Callable[[Condition], Rule]: ...
def only_if(
    tools: Tools,
    condition: Condition = _NOT_GIVEN,
    *,
    otherwise: Otherwise = "refuse",
    name: str | None = None,
) -> Rule | Callable[[Condition], Rule]:
    """`tools` run only if the condition returns True. Without one, this is a decorator."""
    guarded = tool_names(tools, "tools")
    if condition is _NOT_GIVEN:
        return partial(only_if, guarded, otherwise=otherwise, name=name)
    function = read_function(condition, "condition")
    if name is None and inspect.isroutine(condition) and (told := inspect.getdoc(condition)):
        name = told.splitlines()[0]
    rule = Rule(
        name=f"{in_words(guarded)} only if {function.in_a_name}",
        form="only_if",
        condition=function,
        **as_machine(["checked at each call"], guarded, lambda state, tool: None),
    )
    return with_options(rule, None, "session", otherwise, name)


def requires(
    tools: Tools,
    after: Tools,
    *,
    since: Tools = (),
    unless: Condition | None = None,
    within: timedelta | None = None,
    same: Same = None,
    scope: Scope = "session",
    otherwise: Otherwise = "refuse",
    name: str | None = None,
) -> Rule:
    """`tools` may run only once one of `after` has taken effect, and none of `since` after it."""
    guarded, first = tool_names(tools, "tools"), tool_names(after, "after")
    undoing = tool_names(since, "since", may_be_empty=True)
    _refuse_keys_by_tool(same, guarded, first)
    if both := set(first) & set(undoing):
        raise ConfigError(f"{min(both)!r} cannot be in both after= and since=")

    def target(state: int, tool: str) -> int | None:
        if state == 0 and tool in guarded:
            return None
        return 1 if tool in first else 0 if tool in undoing else state

    machine = as_machine(("locked", "unlocked"), (*guarded, *first, *undoing), target)
    sentence = f"{in_words(guarded, others=True)} only after {in_words(first, others=True)}"
    rule = Rule(
        name=sentence + (f" since the last {in_words(undoing, others=True)}" if undoing else ""),
        form="requires",
        undoing=frozenset(map(machine["tools"].index, undoing)),
        condition=None if unless is None else read_function(unless, "condition"),
        **machine,
    )
    return with_options(rule, same, scope, otherwise, name, within)


def never(
    tools: Tools,
    after: Tools = _NOT_GIVEN,
    *,
    after_reading: Tools = _NOT_GIVEN,
    unless: Condition | None = None,
    within: timedelta | None = None,
    same: Same = None,
    scope: Scope = "session",
    otherwise: Otherwise = "refuse",
    name: str | None = None,
) -> Rule:
    """`tools` may not run once one of `after` may have taken effect, or once one of
    `after_reading` has given the model anything. With neither, they may never run.
    """
    guarded = tool_names(tools, "tools")
    acted = () if after is _NOT_GIVEN else tool_names(after, "after")
    read = () if after_reading is _NOT_GIVEN else tool_names(after_reading, "after_reading")
    first = (*acted, *read)
    _refuse_keys_by_tool(same, guarded, first)
    if not first and (within or same is not None or scope != "session"):
        raise ConfigError("never needs after= or after_reading= to use within=, same= or scope=")

    def target(state: int, tool: str) -> int | None:
        if tool in guarded and (state == 1 or not first):
            return None
        return 1 if tool in first else state

    states = ("allowed", "forbidden") if first else ("forbidden",)
    machine = as_machine(states, (*guarded, *first), target)
    causes = [in_words(acted, others=True)] if acted else []
    causes += [f"reading {in_words(read, others=True)}"] if read else []
    when = f" after {' or '.join(causes)}" if causes else ""
    rule = Rule(
        name=f"never {in_words(guarded, others=bool(first))}{when}",
        form="never",
        reading=frozenset(map(machine["tools"].index, read)),
        condition=None if unless is None else read_function(unless, "condition"),
        **machine,
    )
    return with_options(rule, same, scope, otherwise, name, within)


def at_most(
    limit: int | float | Decimal | Fraction | Condition,
    tools: Tools,
    of: str | Condition | None = None,
    *,
    within: timedelta | None = None,
    same: Same = None,
    scope: Scope = "session",
    otherwise: Otherwise = "refuse",
    name: str | None = None,
) -> Rule:
    """`tools` take effect at most `limit` times. With `of`, that limits a sum of their amounts."""
    limit_by = read_function(limit, "limit") if callable(limit) else None
    number = None if isinstance(limit, str) else exact(limit)
    if not limit_by and (number is None or number < 0 or (of is None and type(limit) is not int)):
        wanted = "a whole number" if of is None else "a finite number"
        raise ConfigError(f"at_most takes {wanted}, 0 or more, or a function first, not {limit!r}")
    amount_by = None if of is None or isinstance(of, str) else read_function(of, "amount")
    counted = tool_names(tools, "tools")
    most = limit_by.in_a_name if limit_by else written(number or 0)
    if of is None:
        most = {"1": "once", "2": "twice"}.get(most, f"{most} times")
    else:
        most = f"{most} in total of {amount_by.in_a_name if amount_by else of}"
    rule = Rule(
        name=f"{in_words(counted, others=len(counted) > 1)} at most {most}",
        form="at_most",
        tools=counted,
        limit=number,
        limit_by=limit_by,
        of=of if isinstance(of, str) else None,
        amount_by=amount_by,
    )
    return with_options(rule, same, scope, otherwise, name, within)


def must(
    tools: Tools,
    after: Tools | None = None,
    *,
    same: Same = None,
    scope: Scope = "session",
    otherwise: Otherwise = "refuse",
    name: str | None = None,
) -> Rule:
    """One of `tools` must take effect before the run is done.

    With `after`, that is required again after each call to one of those tools. Otherwise once is
    enough.
    """
    owed, causes = tool_names(tools, "tools"), () if after is None else tool_names(after, "after")
    if otherwise != "refuse":
        raise ConfigError("must refuses no call, so there is nothing to ask about: drop otherwise=")
    if same is not None and not causes:
        raise ConfigError("must needs after= to use same=, since those calls give it the values")
    _refuse_keys_by_tool(same, owed, causes)
    states = ("settled", "owed") if causes else ("owed", "settled")
    when = f"after {in_words(causes, others=True)}" if causes else "before the run is done"
    machine = as_machine(
        states,
        (*owed, *causes),
        lambda state, tool: states.index("owed" if tool in causes else "settled"),
        may_end_in=[states.index("settled")],
    )
    sentence = f"must call {in_words(owed, others=bool(causes))} {when}"
    return with_options(Rule(name=sentence, form="must", **machine), same, scope, otherwise, name)


def _refuse_keys_by_tool(same: Same, tools: Sequence[str], after: Sequence[str]) -> None:
    if same == "*" and after and set(tools).isdisjoint(after):
        raise ConfigError(
            'same="*" keeps each tool apart, so one tool could never affect another: '
            "name the arguments to compare"
        )
