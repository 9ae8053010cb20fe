"""What a proof is about, and what it finds."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from attrs import define, field, frozen

from rho_fsm.outcomes import USER, Outcome
from rho_fsm.rules.binding import RuledTool
from rho_fsm.rules.rule import Label, Rule
from rho_fsm.schemas.hints import Field


class ProvedTool(RuledTool, Protocol):
    @property
    def validate(self) -> Callable[[dict[str, Any]], str | None]: ...
    @property
    def takes(self) -> Sequence[Field]: ...
    @property
    def function(self) -> object: ...
    @property
    def needs_approval(self) -> bool: ...
    @property
    def approval_check(self) -> object: ...
    @property
    def external(self) -> bool: ...
    @property
    def read_only(self) -> bool: ...


@frozen(eq=False)
class Child:
    """A sub-agent, with the tool that runs it."""

    tool: ProvedTool
    rules: tuple[Rule, ...] = ()  # Without its shared ones, which the root has taken on.
    labels: Mapping[str, Label] = field(factory=dict)
    nested: bool = False  # Otherwise nobody can be asked about its calls.


@frozen(eq=False)
class Offered:
    """A tool, and the sub-agents through which the model reaches it."""

    tool: ProvedTool
    via: tuple[Child, ...] = ()

    @property
    def name(self) -> str:
        return self.tool.spec.name

    @property
    def always_asks(self) -> bool:
        return self.tool.needs_approval and self.tool.approval_check is None


@frozen(eq=False)
class Subject:
    rules: tuple[Rule, ...]
    tools: tuple[Offered, ...]  # The agent's own come first.
    labels: Mapping[str, Label] = field(factory=dict)
    output_tool: str | None = None
    takes_prose: bool = False

    @cached_property
    def by_name(self) -> dict[str, list[Offered]]:
        found: dict[str, list[Offered]] = {}
        for each in self.tools:
            found.setdefault(each.name, []).append(each)
        return found


@frozen
class Step:
    """One call of a story. Its replay makes up the arguments and the result that it leaves out."""

    tool: str
    arguments: dict[str, Any] = field(factory=dict)
    result: Any = ...  # JSON data, or `...` if any will do.
    outcome: Outcome = "took_effect"
    after_prompt: bool = False  # The user sends a new message first.
    at: int = 0  # Milliseconds since the story began.
    session: int = 0
    labels: Mapping[str, Label] = field(factory=dict)  # Where they differ from the agent's.


@frozen
class Story:
    """Steps that the real engine has let through, in full, and in words."""

    steps: tuple[Step, ...]
    lines: tuple[str, ...]


@frozen
class Unsure:
    why: str


TOO_LARGE = Unsure("the search was too large, so try a deep one")
UNREAL = Unsure("no proof was found, and no example that really runs")
UNREAD = Unsure("that rests on a part of a function that the prover cannot read")


@define
class Findings:
    proved: list[Rule] = field(factory=list)
    broken: list[tuple[Rule, Story]] = field(factory=list)
    dead_tools: list[str] = field(factory=list)
    traps: list[tuple[str, Story]] = field(factory=list)  # Each with the rules that are owed.
    undecided: list[str] = field(factory=list)
    warnings: list[str] = field(factory=list)
    outside: list[str] = field(factory=list)
    steps: int = 0


def covers(claim: Rule, role: str | None = None, expires: int | None = None) -> bool:
    """Whether an approval in this role, by this deadline, is one that the claim asks for.

    A tool's own approval has neither. The user speaks only for the rules that ask for the user.
    """
    in_time = claim.expires is None or (expires is not None and expires <= claim.expires)
    is_entitled = claim.role == role or (claim.role is None and role != USER)
    return claim.otherwise == "ask" and is_entitled and in_time


def judges(rule: Rule, tool: str) -> bool:
    """Whether the rule can ever object to a call of this tool."""
    column = rule.column(tool)
    if column is None:
        return False
    return rule.form == "at_most" or any(row[column] is None for row in rule.table)


def only_tightens(rule: Rule) -> bool:
    """Whether more calls never make it allow more."""
    return rule.form in ("at_most", "never", "only_if")


def binds_one_session(rule: Rule) -> bool:
    """Other sessions may unlock what a shared rule forbids, unless it only gets stricter."""
    return rule.scope != "shared" or only_tightens(rule)
