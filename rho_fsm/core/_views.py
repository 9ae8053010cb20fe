"""What a host may ask about the rules of a state."""

from rho_fsm.core._revision import BEHAVIOURS
from rho_fsm.core._state import State
from rho_fsm.messages import ToolCall
from rho_fsm.rules import views
from rho_fsm.rules.engine import Attempt


def rule_states(state: State, now: int = 0) -> dict[str, list[views.RuleState]]:
    """Where each rule stands. `now`, in Unix milliseconds, says which calls are in a window."""
    state.setup.rulebook.check(state.outline.memory)
    return views.rule_states(state.setup.rulebook, state.outline.memory, now)


def unresolved_calls(state: State) -> list[ToolCall]:
    """The calls of unknown outcome, oldest first, with those of sub-agents."""
    memory = state.outline.memory
    calls = [each.call for each in memory.unresolved.values()] + _cut_short(state)
    if not BEHAVIOURS[state.revision].tracks_doubt:
        registers = [each for keyed in memory.watched for each in keyed.registers.values()]
        matter = {mark.id for register in registers for mark in register.doubts}
        calls = [call for call in calls if call.id in matter]
    return [ToolCall(call.id, call.name, call.arguments) for call in calls]


def _cut_short(state: State) -> list[Attempt]:
    """In an idle session, a call that started and does not wait was cut short by a crash."""
    open, toolset = state.outline.open, state.setup.toolset
    if open is None or state.phase != "idle":
        return []

    def may_have_acted(call: Attempt) -> bool:
        if guest := open.guests.get(call.id):
            return not guest.read_only and call.id.split("/")[0] not in open.suspended
        tool = toolset.find(call.name)
        return call.id not in open.suspended and not (tool and tool.read_only)

    return list(filter(may_have_acted, state.outline.memory.running.values()))
