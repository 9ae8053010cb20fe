"""Draws a user's agent: its rules, its tools, and the lifecycle with the limits of its policy."""

import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

from attrs import evolve

from rho_fsm.core import Setup, ToolInfo
from rho_fsm.draw._graph import Arrow, Node, Panel, machine, write
from rho_fsm.draw._graphviz import INK, MUTED, Language
from rho_fsm.draw._lifecycle import COLORS, phases, spine_first
from rho_fsm.errors import ConfigError
from rho_fsm.recordings.summary import counted
from rho_fsm.rules import Rule
from rho_fsm.runtime import Agent

_ATTENTION = "#b45309"
# A longer chain of states that only count calls is drawn as its first state and one more box.
_LONGEST_CHAIN = 4
_SEPARATE_TOOLS = 12  # With more tools than this, those with the same options share one box.
_LINE, _TITLE = 60, 90  # In characters.


def agent(agent: Agent[Any], format: Language = "mermaid") -> str:
    """Each rule's machine, the tools and the lifecycle of `agent`, as Mermaid or DOT text."""
    if not isinstance(agent, Agent):
        raise ConfigError(f"draw.agent takes an Agent, not {type(agent).__name__}")
    setup = agent.setup
    rules = [_rule(number, rule) for number, rule in enumerate(setup.rules, 1)]
    timeouts = {tool.name: tool.timeout for tool in agent.tools}
    tools = [_tools(setup, timeouts)] if setup.toolset.tools else []
    return write("agent", [*rules, *tools, _lifecycle(setup)], format)


def _rule(number: int, rule: Rule) -> Panel:
    if rule.form == "at_most":
        counts = range(int(rule.limit or 0) + 1)
        table = tuple((n + 1 if rule.allows(n, 0) else None,) * len(rule.tools) for n in counts)
        states = tuple(f"{n} used" for n in counts)
        rule = evolve(rule, states=states, table=table, may_end_in=frozenset(counts))
    boxes = _boxes(rule)
    named = {tool: _tool_in_words(rule, tool) for tool in rule.tools}
    moves = dict.fromkeys(
        (boxes[source], named[tool], boxes[target])
        for source, row in enumerate(rule.table)
        for tool, target in zip(rule.tools, row, strict=True)
        if target is not None
    )
    verb = "asks before" if rule.otherwise == "ask" else "hides" if rule.hide else "refuses"
    nodes = []
    for box, state in {box: state for state, box in enumerate(boxes)}.items():
        row = zip(rule.tools, rule.table[state], strict=True)
        barred = [named[tool] for tool, target in row if target is None]
        lines = [box, *(_wrapped(f"{verb} {', '.join(barred)}") if barred else [])]
        may_end = state in rule.may_end_in
        lines += [] if may_end else ["the run may not end here"]
        nodes.append(Node(box, lines, INK if may_end else _ATTENTION, initial=box == boxes[0]))
    title, *rest = textwrap.wrap(f"Rule {number}: {rule.name}", _TITLE)
    arrows = machine(title, moves, boxes[0], ()).arrows
    return Panel(title, nodes, arrows, [*rest, *(f"({text})" for text in _rule_options(rule))])


def _boxes(rule: Rule) -> list[str]:
    """Return the name of the box that shows each state."""

    def shape(state: int) -> tuple[object, ...]:
        steps = [None if target is None else target - state for target in rule.table[state]]
        only_counts = 1 in steps and set(steps) <= {None, 1}
        return (steps, state in rule.may_end_in) if only_counts else (state,)

    boxes = list(rule.states)
    for _, alike in itertools.groupby(range(len(boxes)), shape):
        if len(chain := list(alike)) > _LONGEST_CHAIN:
            first, last = chain[1], chain[-1]
            boxes[first : last + 1] = [f"{boxes[first]} … {boxes[last]}"] * (len(chain) - 1)
    return boxes


def _tool_in_words(rule: Rule, tool: str) -> str:
    if tool != "*":
        return tool
    return "any other tool" if len(rule.tools) > 1 else "any tool"


def _rule_options(rule: Rule) -> Iterator[str]:
    """Describe the rule's options, which a title does not show if the rule has a custom name."""
    if rule.same and rule.same[0] == ("*",):
        yield "one machine for each tool and its arguments"
    elif rule.same:
        compared = ("/".join(dict.fromkeys(names)) for names in zip(*rule.same, strict=True))
        yield f"one machine for each {' and '.join(compared)}"
    if rule.scope == "prompt":
        yield "starts afresh at each prompt"


def _tools(setup: Setup, timeouts: dict[str, float | None]) -> Panel:
    tools = setup.toolset.tools
    groups: dict[tuple[str, tuple[str, ...], str], list[str]] = {}
    for tool in tools:
        options = tuple(_tool_options(setup, tool, timeouts.get(tool.name)))
        apart = tool.name if len(tools) <= _SEPARATE_TOOLS else ""
        groups.setdefault((_approval(tool), options, apart), []).append(tool.name)
    nodes, arrows = [Node("", ["the model", setup.model.name], MUTED)], []
    for (approval, options, _), names in groups.items():
        color = _ATTENTION if approval else INK
        nodes.append(Node(names[0], [*_wrapped(", ".join(names)), *options], color))
        arrows.append(Arrow("", names[0], [approval] if approval else [], color))
    return Panel("Tools", nodes, arrows)


def _approval(tool: ToolInfo) -> str:
    if tool.asks_by_call:
        return "some calls need approval"
    return "every call needs approval" if tool.needs_approval else ""


def _tool_options(setup: Setup, tool: ToolInfo, timeout: float | None) -> Iterator[str]:
    numbers = [
        str(n) for n, rule in enumerate(setup.rules, 1) if rule.column(tool.name) is not None
    ]
    if numbers:
        yield from _wrapped(f"under rule{'s' * (len(numbers) > 1)} {', '.join(numbers)}")
    options = {
        "gives the typed result": tool.name == setup.output_tool,
        "its result comes from outside": tool.external,
        "runs a nested agent": tool.nested,
        "exclusive": tool.exclusive,
        "idempotent": tool.idempotent,
    }
    yield from (text for text, holds in options.items() if holds)
    if timeout is not None:
        yield f"times out after {_number(timeout)} s"


def _lifecycle(setup: Setup) -> Panel:
    notes = _policy_notes(setup)
    nodes = [
        Node(phase, [phase, *filter(None, notes.get(phase, ()))], COLORS[phase], phase == "idle")
        for phase in phases()
    ]
    arrows = [Arrow(edge.source, edge.target, [edge.guard], MUTED) for edge in spine_first()]
    return Panel("The lifecycle, with this agent's policy", nodes, arrows)


def _policy_notes(setup: Setup) -> dict[str, list[str]]:
    """Describe the policy's limits for each phase. A limit that is not set gives an empty line."""
    policy = setup.policy

    def limit(text: str, value: float | None) -> str:
        return "" if value is None else text.format(_number(value))

    window = policy.context_window or setup.model.context_window
    return {
        "streaming": [
            limit("fails after {} s of silence", policy.stream_idle_timeout),
            limit("at most {} tokens a reply", policy.max_output_tokens),
        ],
        "compacting": [
            limit("a window of {} tokens", window) or "the window is unknown",
            limit("reserves up to {} tokens", policy.reserve_tokens),
            limit("keeps up to {} tokens", policy.keep_recent_tokens),
            f"by {setup.summarizer.name}" if setup.summarizer else "",
        ],
        "retrying": [
            f"at most {counted(policy.max_retries, 'retry', 'retries')}",
            f"waits about {_number(min(policy.retry_base, policy.max_retry_wait))} s, "
            f"up to {_number(policy.max_retry_wait)} s",
            f"then tries {setup.fallback.name}" if setup.fallback else "",
        ],
        "tools_running": [
            f"{counted(policy.max_tool_concurrency, 'call')} at a time",
            limit("{} characters a result", policy.max_tool_output),
            limit("{} s to wind up on a stop", policy.stop_grace),
        ],
        "turn_end": [
            f"at most {counted(policy.max_iterations, 'turn')} a run",
            limit("at most ${} a run", policy.max_cost),
            limit("at most {} tokens a run", policy.max_tokens),
            f"ends after {counted(policy.max_consecutive_errors, 'error')} in a row",
        ],
    }


def _number(value: float) -> str:
    return f"{value:,.12g}"


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _LINE, break_long_words=False, break_on_hyphens=False)
