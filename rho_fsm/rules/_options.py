"""What every form of rule has in common: naming tools, and the options."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from rho_fsm.base.text import mend
from rho_fsm.core import Rule
from rho_fsm.errors import ConfigError
from rho_fsm.tools import Tool, to_tool

OneTool: TypeAlias = str | Tool | Callable[..., Any]
Tools: TypeAlias = OneTool | Iterable[OneTool]
Arguments: TypeAlias = str | Sequence[str]
Same: TypeAlias = Arguments | Mapping[Any, Arguments] | None
Scope: TypeAlias = Literal["session", "prompt"]
Otherwise: TypeAlias = Literal["refuse", "ask"]


def tool_names(given: Tools, what: str) -> tuple[str, ...]:
    """The names of the given tools. `what` names the parameter, for error messages."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str) and not callable(given)
    items = list(given) if is_list else [given]  # type: ignore[arg-type]
    names = [_name_of(each, what) for each in items]
    if not names:
        raise ConfigError(f"a rule needs at least one tool in {what}")
    return tuple(dict.fromkeys(sorted(names) if isinstance(given, set | frozenset) else names))


def in_words(names: Sequence[str], others: bool = False) -> str:
    """List the names in prose. With `others`, "*" is written as "any other tool"."""
    words = [("any other tool" if others else "any tool") if n == "*" else n for n in names]
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def make_rule(
    sentence: str,
    states: Sequence[str],
    tools: Sequence[str],
    target: Callable[[int, str], int | None],
    *,
    may_end_in: Collection[int] | None = None,
    hide: bool = False,
    same: Same,
    scope: Scope,
    otherwise: Otherwise,
    name: str | None,
) -> Rule:
    """`target` gives the state that a tool leads to from a state, or None if it may not run."""
    if scope not in ("session", "prompt"):
        raise ConfigError(f"a rule's scope is 'session' or 'prompt', not {scope!r}")
    if otherwise not in ("refuse", "ask"):
        raise ConfigError(f"a rule's otherwise is 'refuse' or 'ask', not {otherwise!r}")
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise ConfigError(f"a rule's name is a text, not {name!r}")
    tools = tuple(dict.fromkeys(tools))
    compared = _compared(same, tools)
    return Rule(
        name=mend(name or sentence + _options_in_words(compared, scope, otherwise)),
        states=tuple(states),
        tools=tools,
        table=tuple(tuple(target(at, tool) for tool in tools) for at in range(len(states))),
        may_end_in=frozenset(range(len(states)) if may_end_in is None else may_end_in),
        same=compared,
        scope=scope,
        otherwise=otherwise,
        hide=hide,
    )


def _name_of(tool: Any, what: str) -> str:
    if isinstance(tool, str) and tool:
        return str.__str__(tool)
    if isinstance(tool, Tool) or callable(tool):
        return to_tool(tool).name
    raise ConfigError(f"a rule's {what} is a tool, its name or a list of those, not {tool!r}")


def _compared(same: Same, tools: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    if same is None:
        return ()
    if not isinstance(same, Mapping):
        return (_argument_names(same),) * len(tools)
    by_tool = {_name_of(tool, "same"): _argument_names(names) for tool, names in same.items()}
    if stray := by_tool.keys() - set(tools):
        raise ConfigError(f"same= has the tool {min(stray)!r}, which the rule does not name")
    if missing := [tool for tool in tools if tool not in by_tool]:
        raise ConfigError(f"same= must say which argument of {missing[0]!r} to compare")
    if len({(len(names), names == ("*",)) for names in by_tool.values()}) > 1:
        raise ConfigError("same= must compare the same number of arguments for each tool")
    return tuple(by_tool[tool] for tool in tools)


def _argument_names(given: object) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ConfigError(
            f"same= takes an argument's name, a list of them or a dict, not {given!r}"
        )
    if "*" in names and len(names) > 1:
        raise ConfigError('same="*" stands for all the arguments, so it cannot be in a list')
    return names


def _options_in_words(same: tuple[tuple[str, ...], ...], scope: Scope, otherwise: Otherwise) -> str:
    words = ""
    if same and same[0] == ("*",):
        words += " with the same arguments"
    elif same:
        words += " for the same " + " and ".join(
            "/".join(dict.fromkeys(n)) for n in zip(*same, strict=True)
        )
    words += " in one prompt" if scope == "prompt" else ""
    return words + (", unless approved" if otherwise == "ask" else "")
