"""Reads an agent and its sub-agents as numbered rules, and rows of tools under those rules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rho_fsm.core import Setup, ToolInfo
from rho_fsm.draw._rule_terms import parts_in_facts, parts_of
from rho_fsm.rules.rule import ANY, Rule
from rho_fsm.runtime.driving.adapters import AgentTool
from rho_fsm.tools import Tool


class Numbered(NamedTuple):
    number: int
    rule: Rule
    owner: str = ""  # The tools that lead to the sub-agent whose rule it is.


class Row(NamedTuple):
    name: str
    depth: int
    traits: tuple[str, ...]
    asks: str  # Which of its calls need approval, whatever the rules say.
    # The tool's parts, by the number of each rule that its agent is under.
    parts: Mapping[int, tuple[str, ...]]
    leads: bool = False  # The rows of its sub-agent follow.


class Tree:
    def __init__(self, setup: Setup, tools: Iterable[Any]) -> None:
        self.rules: list[Numbered] = []
        self.rows: list[Row] = []
        self._numbered: dict[int, list[Numbered]] = {}  # By the identity of an agent's setup.
        self._listed: set[tuple[int, frozenset[int]]] = set()
        by_name = {tool.spec.name: tool for tool in reversed(list(tools))}
        self._add(setup, by_name, (), [])
        self.rows += self._absent()

    def _add(
        self, setup: Setup, tools: Mapping[str, Any], path: tuple[str, ...], above: list[Numbered]
    ) -> None:
        own = self._rules_of(setup, path)
        ruling = [*above, *(each for each in own if each not in above)]
        self._listed.add(_place(setup, ruling))
        for info in sorted(setup.toolset.tools, key=lambda info: info.delegates):
            tool, is_result = tools.get(info.name), info.name == setup.output_tool
            # A sub-agent's typed result is its own affair.
            parts = {
                n: _parts(rule, info.name, tool) for n, rule, _ in (own if is_result else ruling)
            }
            row = Row(
                info.name, len(path), tuple(_traits(info, tool, is_result)), _asks(info), parts
            )
            if not isinstance(tool, AgentTool):
                self.rows.append(row)
                continue
            child, inner = tool.child_setup(), (*path, info.name)
            kind = "nested sub-agent" if info.nested else "sub-agent that can ask nobody"
            traits = [f"a {kind}, on {child.model.name}", *row.traits]
            # One agent may serve several tools, and even itself.
            listed = _place(child, [*ruling, *self._rules_of(child, inner)]) in self._listed
            traits += ["its tools are listed above"] if listed else []
            self.rows.append(row._replace(traits=tuple(traits), leads=True))
            if not listed:
                self._add(child, tool.child_tools(), inner, ruling)

    def _rules_of(self, setup: Setup, path: tuple[str, ...]) -> list[Numbered]:
        if id(setup) not in self._numbered:
            numbered = enumerate(setup.rules, len(self.rules) + 1)
            self._numbered[id(setup)] = [Numbered(*each, " / ".join(path)) for each in numbered]
            self.rules += self._numbered[id(setup)]
        return self._numbered[id(setup)]

    def _absent(self) -> list[Row]:
        """The tools that a rule names, and that no agent under that rule has."""
        absent: dict[str, dict[int, tuple[str, ...]]] = {}
        for number, rule, _ in self.rules:
            present = {ANY, *(row.name for row in self.rows if number in row.parts)}
            for name in (name for each in (rule, *rule.facts) for name in each.tools):
                if name not in present:
                    absent.setdefault(name, {})[number] = _parts(rule, name, None)
        return [Row(name, 0, ("not a tool of this agent",), "", p) for name, p in absent.items()]


def _place(setup: Setup, ruling: Iterable[Numbered]) -> tuple[int, frozenset[int]]:
    return id(setup), frozenset(each.number for each in ruling)


def _parts(rule: Rule, name: str, tool: Any) -> tuple[str, ...]:
    column = rule.column(name)
    own = [] if column is None or _lacks_key(rule, column, tool) else parts_of(rule, column)
    return tuple(dict.fromkeys([*own, *parts_in_facts(rule, name)]))


def _lacks_key(rule: Rule, column: int, tool: Any) -> bool:
    """Whether "*" passes this tool by, since it does not have the arguments that are compared."""
    if tool is None or not rule.same or rule.tools[column] != ANY or column in rule.undoing:
        return False
    return not {*rule.same[column]} <= {ANY, *tool.spec.parameters.get("properties", ())}


def _asks(info: ToolInfo) -> str:
    return "some calls" if info.asks_by_call else "every call" if info.needs_approval else ""


def _traits(info: ToolInfo, tool: Any, is_result: bool) -> Iterator[str]:
    traits = {
        "gives the typed result": is_result,
        "read-only": info.read_only,
        "external": info.external,
        "exclusive": info.exclusive,
        "idempotent": info.idempotent and not (is_result or info.read_only),
    }
    yield from (text for text, holds in traits.items() if holds)
    if isinstance(tool, Tool) and tool.timeout is not None:
        yield f"times out after {tool.timeout:,.12g} s"
