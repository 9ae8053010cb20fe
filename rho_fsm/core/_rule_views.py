"""What a host may ask about the rules of a state."""

import json
from typing import Any

from attrs import frozen

from rho_fsm.core._rule_memory import RuleMemory
from rho_fsm.core._state import State
from rho_fsm.core.log._outline import with_unfinished
from rho_fsm.messages import ToolCall


@frozen
class RuleState:
    """Where one of a rule's machines stands."""

    rule: str
    # The values of the arguments that the rule's `same` names. Empty if the rule has one machine.
    values: tuple[Any, ...]
    states: tuple[str, ...]  # Several, after a call of unknown outcome.
    may_end: bool


def rule_states(state: State) -> dict[str, list[RuleState]]:
    """The machines of each rule, by rule name. With `same`, only those that a call has moved."""
    memory, found = _memory(state), {}
    for index, rule in enumerate(state.setup.rules):
        keys = sorted(memory.of(index).moved) if rule.same else [""]
        standings = [(key, memory.standing(index, key)) for key in keys]
        found[rule.name] = [
            RuleState(
                rule.name,
                tuple(json.loads(key or "[]")),
                tuple(rule.states[each] for each in standing.states),
                standing.may_end(rule),
            )
            for key, standing in standings
        ]
    return found


def unresolved_calls(state: State) -> list[ToolCall]:
    """The calls of unknown outcome that matter to a rule."""
    waiting = state.outline.open.suspended if state.outline.open else ()
    return [call for call in _memory(state).unresolved() if call.id not in waiting]


def _memory(state: State) -> RuleMemory:
    """In an idle session, a call that started and has no result was cut short by a crash."""
    memory, open = state.outline.memory, state.outline.open
    if open and state.phase == "idle":
        return with_unfinished(memory, state.setup.rules, open)
    return memory
