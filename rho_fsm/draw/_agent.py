"""Draws a user's agent on one page: its rules, its tools against those rules, and its limits."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from rho_fsm.core import Setup
from rho_fsm.draw import _rule_terms as terms
from rho_fsm.draw._agent_tree import Numbered, Row, Tree
from rho_fsm.draw._graph import Node, Panel, arrows_of, write
from rho_fsm.draw._graphviz import ATTENTION, BAD, INK, PAPER, SHADE, Language
from rho_fsm.draw._table import Cell, Line, Look, Table, heading, wrapped
from rho_fsm.errors import ConfigError
from rho_fsm.recordings.summary import counted
from rho_fsm.rules.binding import as_rules
from rho_fsm.rules.rule import Rule
from rho_fsm.verify._verify import Described

_SEPARATE_TOOLS = 12  # With more tools than this, those that are treated alike share a row.
_COLUMNS = 12  # With more rules than this, the table of tools goes on in another one.
_INDENT = 4
_HELPING, _ASKING = "#dbeafe", "#fef3c7"


def agent(
    agent: Described | Setup | Sequence[Rule],
    format: Language = "mermaid",
    *,
    rules_only: bool = False,
) -> str:
    """An agent's rules, tools, sub-agents and limits, as Mermaid or DOT text.

    A list of rules is drawn alone, as are an agent's with `rules_only`.
    """
    if isinstance(agent, list | tuple):
        rules = [Numbered(*each) for each in enumerate(as_rules(agent), 1)]
        return write("agent", [_rules(rules), *_charts(rules)], format)
    if isinstance(agent, Setup):
        setup, tree = agent, Tree(agent, ())
    elif isinstance(agent, Described):
        setup, tree = agent.setup, Tree(agent.setup, agent.ruled_tools)
    else:
        kind = type(agent).__name__
        raise ConfigError(f"draw.agent takes an Agent or a list of rules, not {kind}")
    if rules_only:
        return write("agent", [_rules(tree.rules), *_charts(tree.rules)], format)
    tables = [_rules(tree.rules), *_tools(tree), _limits(setup)]
    return write("agent", [*tables, *_charts(tree.rules)], format)


# The rules


def _rules(rules: Sequence[Numbered]) -> Table:
    if not rules:
        return Table("No rules", [])
    reads = any(terms.readings(each.rule) for each in rules)
    titles = ["", "Rule", *(["Reads"] if reads else []), "Holds", "If it would be broken"]
    rows = [[heading(title) for title in titles]]
    for owner, own in itertools.groupby(rules, lambda each: each.owner):
        if owner:
            lead = f"The sub-agent {owner} has these too"
            rows.append([Cell(wrapped(lead), SHADE, span=len(titles))])
        rows += [_rule(number, rule, reads) for number, rule, _ in own]
    return Table("Rules", rows)


def _rule(number: int, rule: Rule, reads: bool) -> list[Cell]:
    def lines(texts: Iterable[str], width: int) -> list[Line]:
        return [line for text in texts for line in wrapped(text, width)]

    says, holds = terms.statement(rule), lines(terms.reach(rule), 26)
    breach = lines(terms.consequence(rule), 24)
    # A default name only repeats the rest of the row.
    if not _words([rule.name]) <= _words(line.text for line in (*says, *holds, *breach)):
        says = [*wrapped(rule.name, terms.WIDTH, "strong"), *says]
    readings = [
        line._replace(indent=_INDENT if index else 0)
        for text in terms.readings(rule)
        for index, line in enumerate(wrapped(text, 42))
    ]
    return [
        heading(str(number), centred=True),
        Cell(says),
        *([Cell(readings)] if reads else []),
        Cell(holds),
        Cell(breach, _ASKING if rule.otherwise == "ask" else PAPER),
    ]


def _words(texts: Iterable[str]) -> set[str]:
    return {word for text in texts for word in re.findall(r"\w+", text)}


def _charts(rules: Sequence[Numbered]) -> list[Panel]:
    """The other forms' machines would say no more than their sentences do."""
    return [_chart(number, rule) for number, rule, _ in rules if rule.form == "machine"]


def _chart(number: int, rule: Rule) -> Panel:
    nodes = [
        Node(name, [name], INK, state == 0)
        if rule.may_end(state)
        else Node(name, [name, "the run may not end here"], ATTENTION, state == 0)
        for state, name in enumerate(rule.states)
    ]
    moves = [(a, terms.tool_in_words(tool, rule.tools), b) for a, tool, b in rule.transitions]
    return Panel(f"Rule {number}: {rule.name}", nodes, arrows_of(moves))


# The tools


def _tools(tree: Tree) -> Iterator[Table]:
    for start in range(0, max(len(tree.rules), 1) if tree.rows else 0, _COLUMNS):
        rules, rows = tree.rules[start : start + _COLUMNS], tree.rows
        if start:
            rows = [r for r in rows if r.leads or any(r.parts.get(each.number) for each in rules)]
        asks = any(row.asks for row in rows)
        head = [heading("Tool"), *([heading("Needs approval", centred=True)] if asks else [])]
        head += [heading(f"Rule {each.number}", centred=True) for each in rules]
        body = [_tool(names, row, rules, asks) for names, row in _alike(rows, rules)]
        used = {part for row in rows for each in rules for part in row.parts.get(each.number, ())}
        key = "; ".join(f"{part}: {what}" for part, what in terms.PARTS.items() if part in used)
        notes = [f"{key}.", "Red refuses a call, and yellow asks a person."] if key else []
        if any(each.number not in row.parts for row in rows for each in rules):
            notes.append("Grey is outside the agent that has the rule.")
        yield Table("Tools, continued" if start else "Tools", [head, *body], [" ".join(notes)])


def _alike(rows: Sequence[Row], rules: Sequence[Numbered]) -> list[tuple[list[str], Row]]:
    """The rows to show, each with the names of the tools that it stands for."""
    groups: dict[object, tuple[list[str], Row]] = {}
    section = 0  # Only the tools of one agent may share a row.
    for index, row in enumerate(rows):
        section += 1 if row.leads else 0
        parts = tuple(row.parts.get(each.number) for each in rules)
        is_apart = row.leads or len(rows) <= _SEPARATE_TOOLS
        key = index if is_apart else (section, row.depth, row.traits, row.asks, parts)
        groups.setdefault(key, ([], row))[0].append(row.name)
    return list(groups.values())


def _tool(names: list[str], row: Row, rules: Sequence[Numbered], asks: bool) -> list[Cell]:
    indent, width = row.depth * _INDENT, max(48, 130 - 9 * len(rules))
    look: Look = "strong" if row.leads else "plain"
    lines = wrapped([f"{name}," for name in names[:-1]] + names[-1:], width, look, indent)
    traits = wrapped(", ".join(row.traits), width, "quiet", indent)
    if len(traits) == 1 and lines and len(lines[-1].text + traits[0].text) + indent < width:
        lines[-1] = lines[-1]._replace(aside=traits.pop().text)
    lines += traits
    approval = Cell(wrapped(row.asks), _ASKING if row.asks else PAPER, centred=True)
    parts = [_part(row.parts.get(number), rule) for number, rule, _ in rules]
    return [Cell(lines), *([approval] if asks else []), *parts]


def _part(parts: tuple[str, ...] | None, rule: Rule) -> Cell:
    if not parts:
        return Cell(fill=SHADE if parts is None else PAPER)
    lines = [Line(part) for part in parts]
    if terms.STOPPING.isdisjoint(parts):
        return Cell(lines, _HELPING, centred=True)
    if rule.otherwise == "ask":
        return Cell(lines, _ASKING, centred=True)
    return Cell(lines, BAD, PAPER, centred=True)


# The limits


def _limits(setup: Setup) -> Table:
    policy, errors = setup.policy, setup.policy.max_consecutive_errors

    def limit(text: str, value: float | None) -> str:
        return "" if value is None else text.format(f"{value:,.12g}")

    groups = {
        "Model": [
            setup.model.name,
            f"at most {counted(policy.max_retries, 'retry', 'retries')}",
            f"then {setup.fallback.name}" if setup.fallback else "",
            limit("retried after {} s of silence", policy.stream_idle_timeout),
            limit("at most {} tokens a reply", policy.max_output_tokens),
        ],
        "A run": [
            f"at most {counted(policy.max_iterations, 'turn')}",
            limit("at most ${}", policy.max_cost),
            limit("at most {} tokens", policy.max_tokens),
            f"fails after {counted(errors, 'failed turn')}" + (" in a row" if errors > 1 else ""),
        ],
        "Calls": [
            f"{policy.max_tool_concurrency:,} at a time",
            limit("{} characters a result", policy.max_tool_output),
            limit("{} s to wind up on a stop", policy.stop_grace),
        ],
        "Context": [
            limit("a window of {} tokens", policy.context_window or setup.model.context_window)
            or "the window is unknown",
            limit("a compaction keeps up to {} tokens", policy.keep_recent_tokens),
            f"summaries by {setup.summarizer.name}" if setup.summarizer else "",
        ],
    }
    cells = [
        Cell([line for text in texts for line in wrapped(text, 44)]) for texts in groups.values()
    ]
    return Table("Limits", [[heading(title) for title in groups], cells])
