"""The facts that a condition can ask for, as the defaults of its parameters.

They are typed as `Any`, so that such a parameter can have the type of the value that it gets.
"""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal

from rho_fsm.errors import ConfigError
from rho_fsm.rules._options import Same, Tools, compared_names, milliseconds, name_of, tool_names
from rho_fsm.rules.rule import ANY, Fact

NOW: Any = Fact(kind="now")
SAID: Any = Fact(kind="said")
DEPS: Any = Fact(kind="deps")


def label(name: str) -> Any:
    """That one of the session's `labels`. It may also stand in any `same=`."""
    if not isinstance(name, str) or not name:
        raise ConfigError(f"a label's name is a text, not {name!r}")
    return Fact(kind="label", name=name)


def latest(
    tools: Tools,
    same: Same = None,
    updated_by: Tools = (),
    since: Tools = (),
    within: timedelta | None = None,
) -> Any:
    """The newest result of `tools` or of `updated_by`. A call of `since` makes it missing."""
    return _fact("latest", tools, same, within, updated_by, since)


def history(tools: Tools, same: Same = None, within: timedelta | None = None) -> Any:
    """The calls that took effect, oldest first, with `tool`, `arguments`, `result` and `time`."""
    return _fact("history", tools, same, within)


def _fact(
    kind: Literal["latest", "history"],
    tools: Tools,
    same: Same,
    within: timedelta | None,
    updated_by: Tools = (),
    since: Tools = (),
) -> Fact:
    sources = tool_names(tools, "tools")
    updating = tool_names(updated_by, "updated_by", may_be_empty=True)
    undoing = tool_names(since, "since", may_be_empty=True)
    if both := set(undoing) & {*sources, *updating}:
        raise ConfigError(f"{min(both)!r} cannot both give a fact and undo it: take it from since=")
    names = tuple(dict.fromkeys((*sources, *updating, *undoing)))
    given = {} if same is None else same if isinstance(same, Mapping) else {ANY: same}
    by_tool = {name_of(tool, "same"): compared_names(each)[0] for tool, each in given.items()}
    if any(each == (ANY,) for each in by_tool.values()):
        raise ConfigError('a fact cannot have same="*": name the arguments to compare')
    if len(set(map(len, by_tool.values()))) > 1:
        raise ConfigError("same= must compare the same number of arguments for each tool")
    unnamed = [tool for tool in names if by_tool and tool not in by_tool and ANY not in by_tool]
    if unnamed:
        raise ConfigError(f"same= must say which argument of {unnamed[0]!r} to compare")
    return Fact(
        kind=kind,
        tools=names,
        same=tuple((tool, each) for tool, each in by_tool.items() if each),
        within=milliseconds(within, "within"),
        updating=frozenset(names.index(tool) for tool in updating if tool not in sources),
        undoing=frozenset(map(names.index, undoing)),
    )
