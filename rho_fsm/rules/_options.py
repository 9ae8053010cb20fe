"""What every form of rule has in common: naming tools, and the options."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, Protocol, TypeAlias, get_args

from attrs import evolve, frozen

from rho_fsm.base import callables
from rho_fsm.base.text import mend
from rho_fsm.base.times import MILLISECOND
from rho_fsm.errors import ConfigError
from rho_fsm.model import ToolSpec
from rho_fsm.rules.rule import ANY, Fact, Function, Rule, Scope
from rho_fsm.rules.wording import span

_LONGEST = timedelta(days=100 * 366)


class _HasSpec(Protocol):
    @property
    def spec(self) -> ToolSpec: ...


@frozen
class Ask:
    role: str | None = None
    expires: int | None = None


OneTool: TypeAlias = str | _HasSpec | Callable[..., Any]
Tools: TypeAlias = OneTool | Iterable[OneTool]
Arguments: TypeAlias = str | Fact | Sequence[str | Fact]
Same: TypeAlias = Arguments | Mapping[Any, Arguments] | None
Otherwise: TypeAlias = Literal["refuse", "ask"] | Ask


def ask(role: str | None = None, expires: timedelta | None = None) -> Ask:
    """For `otherwise=`: a person with this role may overrule the rule, until the deadline."""
    if role is not None and not (isinstance(role, str) and role.strip()):
        raise ConfigError(f"a role is a text, not {role!r}")
    return Ask(role, milliseconds(expires, "expires"))


def tool_names(given: Tools, what: str, may_be_empty: bool = False) -> tuple[str, ...]:
    """The names of the given tools. `what` names the parameter, for error messages."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str) and not callable(given)
    items = list(given) if is_list else [given]  # type: ignore[arg-type]
    names = [name_of(each, what) for each in items]
    if not names and not may_be_empty:
        raise ConfigError(f"a rule needs at least one tool in {what}")
    return tuple(dict.fromkeys(sorted(names) if isinstance(given, set | frozenset) else names))


def name_of(tool: Any, what: str) -> str:
    if isinstance(tool, str) and tool:
        return str.__str__(tool)
    if isinstance(spec := getattr(tool, "spec", None), ToolSpec):
        return spec.name
    if callable(tool):
        return callables.tool_name(tool)
    raise ConfigError(f"a rule's {what} is a tool, its name or a list of those, not {tool!r}")


def in_words(names: Sequence[str], others: bool = False) -> str:
    """List the names in prose. With `others`, "*" is written as "any other tool"."""
    words = [("any other tool" if others else "any tool") if n == ANY else n for n in names]
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def milliseconds(given: timedelta | None, what: str) -> int | None:
    if given is None:
        return None
    if not isinstance(given, timedelta) or not MILLISECOND <= given <= _LONGEST:
        raise ConfigError(
            f"{what}= takes a timedelta from a millisecond to 100 years, such as "
            f"timedelta(hours=1), not {given!r}"
        )
    return given // MILLISECOND


def as_machine(
    states: Sequence[str],
    tools: Sequence[str],
    target: Callable[[int, str], int | None],
    may_end_in: Collection[int] | None = None,
) -> dict[str, Any]:
    """A machine's fields. `target` gives the state that a tool leads to, or None to forbid it."""
    tools = tuple(dict.fromkeys(tools))
    return {
        "states": tuple(states),
        "tools": tools,
        "table": tuple(tuple(target(at, tool) for tool in tools) for at in range(len(states))),
        "may_end_in": frozenset(range(len(states)) if may_end_in is None else may_end_in),
    }


def with_options(
    rule: Rule,
    same: Same,
    scope: Scope,
    otherwise: Otherwise,
    name: str | None,
    within: timedelta | None = None,
) -> Rule:
    """Finish a rule whose name so far is the sentence of its form."""
    if scope not in get_args(Scope):
        raise ConfigError(f"a rule's scope is 'session', 'prompt' or 'shared', not {scope!r}")
    if scope == "shared" and (rule.can_owe or rule.hide):
        raise ConfigError(
            "a shared rule can only refuse calls: what a run owes, and which tools it is "
            "offered, belong to one session"
        )
    if not isinstance(otherwise, Ask) and otherwise not in ("refuse", "ask"):
        raise ConfigError(
            f"a rule's otherwise is 'refuse', 'ask' or rules.ask(role), not {otherwise!r}"
        )
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise ConfigError(f"a rule's name is a text, not {name!r}")
    asks = otherwise if isinstance(otherwise, Ask) else Ask()
    compared, labels = _compared(same, rule.tools)
    rule = evolve(
        rule,
        same=compared,
        labels=labels,
        scope=scope,
        within=milliseconds(within, "within"),
        otherwise="refuse" if otherwise == "refuse" else "ask",
        role=asks.role,
        expires=asks.expires,
    )
    name = mend(name or rule.name + _options_in_words(rule))

    def named(function: Function | None) -> Function | None:
        return function and evolve(function, id=f"{function.gives} of {name}")

    return evolve(
        rule,
        name=name,
        condition=named(rule.condition),
        amount_by=named(rule.amount_by),
        limit_by=named(rule.limit_by),
    )


def compared_names(given: object) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The arguments and the labels that one value of `same=` names."""
    items = tuple(given) if isinstance(given, list | tuple) else (given,)
    labels = tuple(each.name for each in items if isinstance(each, Fact) and each.kind == "label")
    names = tuple(each for each in items if isinstance(each, str) and each)
    if not items or len(names) + len(labels) < len(items):
        raise ConfigError(
            f"same= takes an argument's name, a label, a list of those or a dict, not {given!r}"
        )
    if ANY in names and len(names) > 1:
        raise ConfigError('same="*" stands for all the arguments, so it cannot be in a list')
    return names, labels


def _compared(
    same: Same, tools: tuple[str, ...]
) -> tuple[tuple[tuple[str, ...], ...], tuple[str, ...]]:
    if same is None:
        return (), ()
    given = same if isinstance(same, Mapping) else dict.fromkeys(tools, same)
    by_tool = {name_of(tool, "same"): compared_names(each) for tool, each in given.items()}
    if stray := by_tool.keys() - set(tools):
        raise ConfigError(f"same= has the tool {min(stray)!r}, which the rule does not name")
    if missing := [tool for tool in tools if tool not in by_tool]:
        raise ConfigError(f"same= must say which argument of {missing[0]!r} to compare")
    if len({(len(names), names == (ANY,), labels) for names, labels in by_tool.values()}) > 1:
        raise ConfigError(
            "same= must compare the same number of arguments, and the same labels, for each tool"
        )
    names, labels = by_tool[tools[0]]
    return tuple(by_tool[tool][0] for tool in tools) if names else (), labels


def _options_in_words(rule: Rule) -> str:
    words = f" within {span(rule.within)}" if rule.within else ""
    compared = ["/".join(dict.fromkeys(names)) for names in zip(*rule.same, strict=True)]
    if compared == [ANY]:
        words, compared = f"{words} with the same arguments", []
    if compared or rule.labels:
        words += " for the same " + " and ".join([*compared, *rule.labels])
    words += {"prompt": " in one prompt", "shared": " across sessions"}.get(rule.scope, "")
    if rule.condition and rule.form != "only_if":
        words += f", unless {rule.condition.in_a_name}"
    if rule.otherwise == "ask":
        words += f", unless approved by {rule.role}" if rule.role else ", unless approved"
    return words
