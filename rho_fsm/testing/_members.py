"""The agents in one session's tree: the user's agent, and its sub-agents at any depth."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from attrs import frozen

from rho_fsm.rules.rule import FINAL_RESULT, Rule
from rho_fsm.runtime.driving.adapters import AgentTool
from rho_fsm.tools import Tool

if TYPE_CHECKING:
    from rho_fsm.runtime._driver import Driver

Via: TypeAlias = tuple[str, ...]  # The tools that lead from the user's agent to a sub-agent.


@frozen(eq=False)
class Member:
    """One agent. For a sub-agent that is not running, `driver` is what its calls would copy."""

    driver: "Driver"
    parent: "Member | None" = None
    via: Via = ()

    @property
    def tools(self) -> dict[str, Tool]:
        return self.driver.adapters.offers[self.driver.stepper.toolset.version].tools

    @property
    def lineage(self) -> list["Member"]:
        """This agent and those above it, whose rules all judge its calls."""
        return [self, *self.parent.lineage] if self.parent else [self]

    def at(self, via: Via) -> "Member | None":
        """Another member of the tree, if the tools that lead to it are still there."""
        if via[: len(self.via)] != self.via:
            return self.parent and self.parent.at(via)
        if via == self.via:
            return self
        tool = self.tools.get(via[len(self.via)])
        return self._child(tool).at(via) if isinstance(tool, AgentTool) else None

    def everyone(self) -> list["Member"]:
        """The whole tree, from the top. An agent that several tools lead to comes once."""
        found = [self.lineage[-1]]
        for member in found:
            for tool in member.tools.values():
                if isinstance(tool, AgentTool) and all(tool.child is not m.driver for m in found):
                    found.append(member._child(tool))
        return found

    def all_tools(self) -> Iterator["Placed"]:
        for member in self.everyone():
            for tool in member.tools.values():
                if tool.name != FINAL_RESULT:
                    yield Placed(self.at(member.via) or member, tool)

    def all_rules(self) -> list[Rule]:
        return [rule for member in self.everyone() for rule in member.driver.adapters.rules]

    def _child(self, tool: AgentTool) -> "Member":
        return Member(tool.child, self, (*self.via, tool.name))


class Placed(NamedTuple):
    """A tool, with the agent that has it."""

    owner: Member
    tool: Tool

    @property
    def path(self) -> Via:
        return (*self.owner.via, self.tool.name)

    @property
    def rules(self) -> list[Rule]:
        """The rules that follow its calls."""
        above = [rule for each in self.owner.lineage for rule in each.driver.adapters.rules]
        return [rule for rule in above if rule.column(self.tool.name) is not None]
