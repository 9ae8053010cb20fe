"""The models, tools and hooks that a driver uses to carry out effects."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import msgspec
from attrs import define, evolve, field, frozen

from rho_fsm.core import (
    ModelInfo,
    Outline,
    Setup,
    ToolInfo,
    Toolset,
    check_cap,
    outline_of,
    why_not_labels,
)
from rho_fsm.entries import Entry
from rho_fsm.errors import ConfigError
from rho_fsm.policy import Policy
from rho_fsm.rules.binding import as_rules, check_rules
from rho_fsm.rules.engine import Attempt, Memory, Rulebook
from rho_fsm.rules.evaluator import Evaluator
from rho_fsm.rules.rule import FINAL_RESULT, Label, Rule
from rho_fsm.runtime.driving import hosted
from rho_fsm.runtime.driving.gates import Gate
from rho_fsm.runtime.driving.hooks import CheckInput, Hook, KeepDetails
from rho_fsm.runtime.driving.kept_work import known_outline, note_outline
from rho_fsm.runtime.driving.lifting import Sharing, check_upheld, lifted
from rho_fsm.runtime.driving.models import Models
from rho_fsm.runtime.driving.result import OutputType
from rho_fsm.runtime.driving.tool_context import Address, CallContext, MessagesSoFar
from rho_fsm.tools import Tool, to_tool

if TYPE_CHECKING:
    from rho_fsm.runtime.driving.ledger_log import LedgerLog

ToolLike: TypeAlias = Tool | Callable[..., Any]


@frozen(kw_only=True)
class AgentTool(Tool):
    """A tool that runs an agent."""

    child: Any = field(repr=False, eq=False)  # The `Driver` of which each call runs a copy.
    nested: bool = False  # Its events and its pending calls are part of its parent's run.
    changes_results: bool = False  # Whether that agent has `after_tool_call`.
    sharing: Sharing = field(default=Sharing(), repr=False, eq=False)

    def child_tools(self) -> dict[str, Tool]:
        offer: Offer = self.child.adapters.offers[self.child.stepper.toolset.version]
        return offer.tools

    def child_setup(self) -> Setup:
        setup: Setup = self.child.state.setup
        return setup


def find_tool(tools: dict[str, Tool], path: tuple[str, ...]) -> Tool | None:
    tool = tools.get(path[0])
    if len(path) == 1:
        return tool
    return find_tool(tool.child_tools(), path[1:]) if isinstance(tool, AgentTool) else None


def tools_in_tree(tools: Iterable[Tool]) -> list[Tool]:
    """The tools, and then those of their agents at any depth, apart from their typed results."""
    found = {id(tool): tool for tool in tools}
    for tool in (unvisited := list(found.values())):
        for each in tool.child_tools().values() if isinstance(tool, AgentTool) else ():
            if id(each) not in found and each.name != FINAL_RESULT:
                found[id(each)] = each
                unvisited.append(each)
    return list(found.values())


class Offer(NamedTuple):
    """The system prompt and the actual tools that a `Toolset` describes to the core."""

    system: str | None
    tools: dict[str, Tool]


@define(kw_only=True, repr=False)
class Adapters:
    models: Models
    policy: Policy
    deps: Any
    rules: tuple[Rule, ...]
    before_tool_call: Hook | None = None
    after_tool_call: Hook | None = None
    transform_context: Hook | None = None
    summarize: Hook | None = None
    keep_details: KeepDetails | None = None
    check_input: CheckInput | None = None
    output: OutputType | None = None
    # Keyed by toolset version, so that a turn keeps its tools even if they are changed meanwhile.
    offers: dict[int, Offer] = field(factory=dict)
    labels: dict[str, Label] = field(factory=dict)
    gate: Gate | None = None
    sharing: Sharing = Sharing()  # For a running sub-agent, that of the root.
    caller: Address | None = None  # The call that runs this sub-agent, as the root knows it.
    _evaluators: dict[int, Evaluator] = field(factory=dict, init=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.policy, Policy):
            raise ConfigError(f"policy= takes a Policy(...), not {type(self.policy).__name__}")
        for name in ("keep_details", "check_input"):
            if (hook := getattr(self, name)) is not None and not callable(hook):
                raise ConfigError(f"{name}= takes a function, not {type(hook).__name__}")

    def use_ledger(self, given: Any, tools: Iterable[ToolLike]) -> None:
        """Take the `given` ledger, and the ledger and the shared rules of the sub-agents."""
        children = [(tool.name, tool.sharing) for tool in tools if isinstance(tool, AgentTool)]
        if given is None and not any(child.ledger for _, child in children):
            return
        # Imported here, so that programs without a ledger start sooner.
        from rho_fsm.ledger._ledger import as_ledger

        ledger = None if given is None else as_ledger(given)
        shared = tuple([rule for rule in self.rules if rule.scope == "shared"])
        self.sharing = sharing = lifted(Sharing(ledger, shared, self.labels, self.deps), children)
        self.rules, self.labels = as_rules([*self.rules, *sharing.rules]), dict(sharing.labels)
        self._open_gate()

    def labelled(self, labels: dict[str, Label]) -> "Adapters":
        """These adapters for a session with other values for the labels."""
        adapters = evolve(self, labels=labels, sharing=self.sharing._replace(given=labels))
        adapters._open_gate()
        return adapters

    def _open_gate(self) -> None:
        if self.sharing.ledger is not None:
            from rho_fsm.runtime.driving.ledger_gate import LedgerGate

            self.gate = LedgerGate(
                self.sharing.ledger,
                self.rules,
                self.labels,
                lambda: self._ruled_tools(max(self.offers)),
            )

    @property
    def ledger_log(self) -> "LedgerLog | None":
        """None for a sub-agent too, whose calls reach the ledger through its parent's log."""
        return getattr(self.gate, "log", None)

    def own_tools(self, version: int) -> list[Tool]:
        """The user's tools: all but the one for the typed result."""
        ours = self.output and self.output.tool
        return [tool for tool in self.offers[version].tools.values() if tool is not ours]

    def setup(
        self, model: str, tools: Iterable[ToolLike], system: str | None, effort: str | None
    ) -> Setup:
        fallback, summarizer = self.policy.fallback_model, self.policy.compaction_model
        return Setup(
            info := self.models.describe(model),
            self.policy,
            self.add_toolset(tools, system, info),
            effort,
            self.models.describe(fallback) if fallback else None,
            self.models.describe(summarizer) if summarizer else None,
            self.output.tool.name if self.output else None,
            takes_prose=bool(self.output and self.output.takes_prose),
            rules=self.rules,
            checks_input=self.check_input is not None,
            changes_results=self.after_tool_call is not None,
            labels=self.labels,
            gate=self.gate.kind if self.gate else None,
        )

    def add_toolset(
        self, given: Iterable[ToolLike], system: str | None, model: ModelInfo | None = None
    ) -> Toolset:
        if not isinstance(given, Iterable):
            raise ConfigError("tools takes a list: write tools=[function]")
        tools: dict[str, Tool] = {}
        for tool in map(to_tool, [*given, *([self.output.tool] if self.output else [])]):
            if tool.name in tools:
                raise ConfigError(
                    f"two tools are named {tool.name!r}: rename one, with @tool(name=...)"
                )
            check_cap(self.policy, tool.unpriced_model)
            if isinstance(tool, AgentTool):
                check_upheld(self.sharing, tool.name, tool.sharing)
            tools[tool.name] = tool
        self.check_hosted(tools, model)
        if self.rules:
            check_rules(self.rules, tools_in_tree(tools.values()), may_lack_tools=True)
        version = max(self.offers, default=-1) + 1
        self.offers[version] = Offer(system, tools)
        prompt = msgspec.json.encode([system, [tool.spec for tool in tools.values()]])
        infos = tuple(map(_info, tools.values()))
        return Toolset(infos, version, len(prompt) // 4, hashlib.sha256(prompt).hexdigest()[:12])

    def check_hosted(self, tools: dict[str, Tool], model: ModelInfo | None) -> None:
        if self.rules:
            children = [tool for tool in tools.values() if isinstance(tool, AgentTool)]
            hosted.check_rules(self.rules, tools.values(), tools_in_tree(children))
        if hosted.hosted_among(tools.values()):
            hosted.check_options(tools.values())
            fallback = self.policy.fallback_model
            for each in filter(None, [model, self.models.describe(fallback) if fallback else None]):
                hosted.check_provider(self.models.provider(each.name), each, tools.values())

    def forget_toolsets_before(self, version: int) -> None:
        for old in [each for each in list(self.offers) if each < version]:
            del self.offers[old]
            self._evaluators.pop(old, None)

    def evaluator(self, toolset: int) -> Evaluator:
        if toolset not in self._evaluators:
            self._evaluators[toolset] = Evaluator(
                Rulebook(self.rules, self.labels), self._ruled_tools(toolset), self.deps
            )
        return self._evaluators[toolset]

    def evaluator_for(self, toolset: int, via: tuple[str, ...], name: str) -> Evaluator:
        """A sub-agent's tool may share its name with another."""
        evaluator = self.evaluator(toolset)
        tool = find_tool(self.offers[toolset].tools, (*via, name)) if via else None
        return evaluator.with_tool(tool) if tool else evaluator

    def _ruled_tools(self, toolset: int) -> dict[str, Tool]:
        return {t.name: t for t in reversed(tools_in_tree(self.offers[toolset].tools.values()))}

    def outline_of(self, log: Sequence[Entry], setup: Setup) -> Outline:
        """The outline of a stored session, in which this agent's rules judge the earlier calls."""
        is_own = False  # Whether this agent's functions, with its deps, had a part in it.

        def complete(
            call: Attempt, via: tuple[str, ...], is_received: bool, memory: Memory, now: int
        ) -> Attempt:
            nonlocal is_own
            evaluator = self.evaluator_for(setup.toolset.version, via, call.name)
            whole = evaluator.as_read_now(call, is_received)
            whole = evaluator.with_lacks(evaluator.measured(whole, memory, now))
            is_own = is_own or whole is not call
            return whole

        # The functions are left out, since they may hold on to a request.
        terms = [rule.without_functions for rule in self.rules]
        known = known_outline(log, terms)
        outline = outline_of(log, self.rules, complete, known)
        if not is_own:
            note_outline(log, terms, outline, known)
        if why := why_not_labels(setup.labels, outline):
            raise ConfigError(why)
        return outline

    def context(self, session_id: str, log: Sequence[Entry], call_id: str = "") -> CallContext:
        """A call has the ids under which it is listed, so that a back end's records match."""
        local = Address(session_id, call_id)
        if self.caller and call_id:
            session_id, call_id = self.caller.session_id, f"{self.caller.call_id}/{call_id}"
        return CallContext(
            deps=self.deps,
            call_id=call_id,
            session_id=session_id,
            local=local,
            messages=MessagesSoFar(log),
            log=log,
            sharing=self.sharing,
        )


def _info(tool: Tool) -> ToolInfo:
    return ToolInfo(
        tool.name,
        bool(tool.needs_approval or tool.approval_check),
        bool(tool.exclusive),
        bool(tool.idempotent),
        asks_by_call=tool.approval_check is not None,
        external=bool(tool.external),
        nested=isinstance(tool, AgentTool) and tool.nested,
        delegates=isinstance(tool, AgentTool),
        read_only=bool(tool.read_only),
    )
