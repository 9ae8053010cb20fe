"""A rule as plain data: a state machine over tool calls. `rho_fsm.rules` makes them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Final, Literal

from attrs import frozen

ANY: Final = "*"
FINAL_RESULT: Final = "final_result"  # `ANY` does not match this tool, so that a run can still end.


@frozen(kw_only=True)
class Rule:
    """A state is identified by its index in `states`. The machine starts in state 0."""

    name: str
    states: tuple[str, ...]
    tools: tuple[str, ...]  # "*" stands for every tool that is not named.
    # For each state and each of `tools`: the next state, or None if the tool may not run there.
    table: tuple[tuple[int | None, ...], ...]
    may_end_in: frozenset[int]
    # For each of `tools`, the arguments whose values choose the machine. ("*",) stands for the
    # tool with all its arguments. If this is empty, there is one machine.
    same: tuple[tuple[str, ...], ...] = ()
    scope: Literal["session", "prompt"] = "session"
    otherwise: Literal["refuse", "ask"] = "refuse"
    hide: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def transitions(self) -> Iterator[tuple[str, str, str]]:
        """Each transition as the names of its source, its tool and its target."""
        for source, row in zip(self.states, self.table, strict=True):
            for tool, target in zip(self.tools, row, strict=True):
                if target is not None:
                    yield source, tool, self.states[target]

    def column(self, tool: str) -> int | None:
        """The tool's index in `tools`, or None if the rule does not apply to the tool."""
        if tool in self.tools:
            return self.tools.index(tool)
        return self.tools.index(ANY) if ANY in self.tools and tool != FINAL_RESULT else None

    def key(self, tool: str, arguments: Mapping[str, Any]) -> str | None:
        """The key of the machine that judges a call, or None if the rule does not apply to it."""
        if (column := self.column(tool)) is None:
            return None
        if not self.same:
            return ""
        names = self.same[column]
        if names == (ANY,):
            return _canonical([tool, arguments])
        if self.tools[column] == ANY and not all(name in arguments for name in names):
            return None
        return _canonical([arguments.get(name) for name in names])

    def allows(self, state: int, column: int) -> bool:
        return self.table[state][column] is not None

    def after(self, state: int, column: int) -> int:
        """A call that ran though it was not allowed leaves the machine where it was."""
        target = self.table[state][column]
        return state if target is None else target


def _canonical(values: list[Any]) -> str:
    return json.dumps(_whole_numbers(values), sort_keys=True, ensure_ascii=False)


def _whole_numbers(value: Any) -> Any:
    """Convert whole floats to ints, so that 40.0 and 40 select the same machine."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, Mapping):
        return {key: _whole_numbers(item) for key, item in value.items()}
    return [_whole_numbers(item) for item in value] if isinstance(value, list) else value
