"""The bounds of an exploration. A scenario is small, so that every order within it can be tried."""

from functools import cached_property
from typing import Any

from attrs import evolve, fields, frozen

from rho_fsm.core import BEHAVIOURS, LATEST_REVISION, ModelInfo, Setup, ToolInfo, Toolset
from rho_fsm.errors import ConfigError
from rho_fsm.policy import Policy, Price
from rho_fsm.rules.rule import Fact, Function, Label, Rule

FAILURES = ("transient", "long_wait", "quota", "fatal", "overflow")


@frozen
class ExploredTool:
    """A tool, and what the explorer has it and the model do."""

    info: ToolInfo
    arguments: tuple[dict[str, Any], ...] = ({},)  # The model calls it with each of these.
    terminates: bool = False  # Its result ends the run. With `typed_result`, it gives the result.
    blocked: bool = False  # Its check refuses it.
    missing: bool = False  # The model calls it, and the agent has no such tool.
    removed: bool = False  # The process that follows a crash has no such tool.
    dated: bool = False  # Once time has passed, it receives other arguments for the same call.
    result: str = "result"  # As a JSON object, it may say what a call was about.
    # It runs a sub-agent, whose model calls each of these once, with their first arguments.
    child: tuple["ExploredTool", ...] = ()


_STOCK = {
    tool.info.name: tool
    for tool in (
        ExploredTool(ToolInfo("plain")),
        ExploredTool(ToolInfo("approval", needs_approval=True)),
        ExploredTool(ToolInfo("exclusive", exclusive=True)),
        ExploredTool(ToolInfo("idempotent", idempotent=True)),
        ExploredTool(ToolInfo("idempotent_approval", idempotent=True, needs_approval=True)),
        ExploredTool(ToolInfo("terminating"), terminates=True),
        ExploredTool(ToolInfo("blocked"), blocked=True),
        ExploredTool(ToolInfo("unknown"), missing=True),
    )
}


@frozen(kw_only=True)
class Scenario:
    """The bounds of one exploration.

    Every scenario includes a subscriber's command at any event, a pause while a call waits, and a
    message during a write that then fails.
    """

    name: str
    policy: Policy  # Its `max_iterations` and `max_retries` are bounds too.
    runs: int = 2  # The total number of prompts, resumes and manual compactions.
    crashes: int = 1
    store_failures: int = 1  # Writes that are refused, or that succeed but are not acknowledged.
    calls: int = 0  # The most tool calls in one reply.
    tools: tuple[str | ToolInfo | ExploredTool, ...] = ()  # A string names a stock tool.
    failures: tuple[str, ...] = ()  # The ways in which a model call may fail, from `FAILURES`.
    messages: int = 0  # The total number of steering and follow-up messages.
    notices: int = 0
    model_changes: int = 0
    stop_after_turn: bool = False
    early_pause: bool = False  # A pause may come before any call waits for approval.
    manual_compaction: bool = False
    deltas: bool = False
    truncation: bool = False
    typed_result: bool = False
    stops: bool = True  # A stop may come at any moment.
    rules: tuple[Rule, ...] = ()
    # The monitor checks these too, but the core does not enforce them.
    claims: tuple[Rule, ...] = ()
    tool_failures: bool = False  # A tool may fail, with no effect or with an unknown outcome.
    resolutions: int = 0  # How many unknown outcomes the host may resolve.
    edits: bool = False  # An approval may change a call to another of its tool's `arguments`.
    automatic_pause: bool = False  # Runs begin as `Agent.run` begins them.
    queued_prompts: bool = False  # A prompt may be given with `on_pending="queue"`.
    repeated_call_ids: bool = False  # The server numbers the calls of each reply from 0.
    reopened_without_approvals: bool = False  # The next process's tools lack `needs_approval`.
    # The total number of replies with calls. With None, only the other bounds limit it.
    batches: int | None = None
    ledger: bool = False  # Calls are reserved and settled. A shared rule implies this.
    rival: str | None = None  # Another session on the ledger calls this tool once.
    lost_answers: int = 0  # Requests to the ledger that fail, before or after it carries them out.
    ticks: int = 0  # How often time may pass, as far as the end of the shortest window or deadline.
    condition_failures: bool = False  # A rule's function may raise, or give no answer in time.
    late_results: bool = False  # An external call's result may come after the call was closed.
    revision: int = LATEST_REVISION

    @property
    def compacts(self) -> bool:
        return bool(
            self.manual_compaction or "overflow" in self.failures or self.policy.context_window
        )

    @cached_property
    def explored_tools(self) -> tuple[ExploredTool, ...]:
        return tuple(map(self._explored, self.tools))

    @cached_property
    def tools_in_tree(self) -> dict[str, ExploredTool]:
        children = [each for tool in self.explored_tools for each in tool.child]
        return {tool.info.name: tool for tool in (*children, *self.explored_tools)}

    @cached_property
    def functions(self) -> dict[str, Function]:
        return {each.id: each for rule in self.rules for each in rule.functions}

    @property
    def facts(self) -> list[Fact]:
        return [fact for each in self.functions.values() for fact in each.facts]

    @property
    def has_ledger(self) -> bool:
        return self.ledger or any(rule.scope == "shared" for rule in self.rules)

    @property
    def resolves(self) -> bool:
        """Whether anything can still change a call that has ended."""
        return bool(self.resolutions or self.late_results)

    @property
    def tick(self) -> int:
        """The shortest window or deadline, in milliseconds. It is 0 if there is none."""
        spans = [each.within for each in (*self.rules, *self.facts)]
        return min(filter(None, [*spans, *(rule.expires for rule in self.rules)]), default=0)

    @property
    def labels(self) -> dict[str, Label]:
        """One value for each label that a rule needs."""
        read = [fact.name for fact in self.facts if fact.kind == "label"]
        return dict.fromkeys([*read, *(name for rule in self.rules for name in rule.labels)], "1")

    def tool(self, name: str) -> ExploredTool:
        return self.tools_in_tree[name]

    def model(self, name: str) -> ModelInfo:
        cap = self.policy.max_cost  # Priced so that one output token costs half the cap.
        return ModelInfo(name, name, price=None if cap is None else Price(0, cap * 1e6 / 2))

    def toolset(self, reopened: bool = False) -> Toolset:
        tools = [t for t in self.explored_tools if not (t.missing or (reopened and t.removed))]
        infos = tuple(evolve(t.info, delegates=True) if t.child else t.info for t in tools)
        if reopened and self.reopened_without_approvals:
            infos = tuple(evolve(info, needs_approval=False) for info in infos)
        return Toolset(infos, version=int(reopened and infos != self.toolset().tools))

    def setup(self) -> Setup:
        fallback, summarizer = self.policy.fallback_model, self.policy.compaction_model
        ending = (tool.info.name for tool in self.explored_tools if tool.terminates)
        return Setup(
            self.model("first"),
            self.policy,
            self.toolset(),
            fallback=self.model(fallback) if fallback else None,
            summarizer=self.model(summarizer) if summarizer else None,
            output_tool=next(ending, "terminating") if self.typed_result else None,
            rules=self.rules,
            labels=self.labels,
            gate="ledger" if self.has_ledger else None,
        )

    def under(self, policy: Policy) -> "Scenario":
        """This scenario with a user's policy, whose turns and retries are capped at its bounds."""
        bounded = evolve(
            policy,
            max_iterations=min(policy.max_iterations, self.policy.max_iterations),
            max_retries=min(policy.max_retries, self.policy.max_retries),
            # Keep these limits only in the scenarios that explore them. In the others they would
            # only multiply the states.
            context_window=policy.context_window if self.compacts else None,
            max_cost=policy.max_cost if self.failures else None,
            max_tokens=policy.max_tokens and 2 if self.failures or self.policy.max_tokens else None,
        )
        return evolve(self, policy=bounded)

    def check(self) -> None:
        """Raise `ConfigError` if exploring this would prove nothing, or not what it says."""
        if problem := self._problem():
            raise ConfigError(f"in the scenario {self.name!r}, {problem}")

    def _problem(self) -> str | None:
        if not isinstance(self.policy, Policy):
            return f"policy must be a Policy, not {type(self.policy).__name__}"
        for each in fields(Scenario):
            value = getattr(self, each.name)
            is_count = each.type is int or (each.name == "batches" and value is not None)
            if is_count and (type(value) is not int or value < 0):
                return f"{each.name} must be a whole number, 0 or more, not {value!r}"
            if each.default == () and not isinstance(value, tuple | list):
                return f"{each.name} must be a tuple, not {value!r}"
        names = [tool.info.name for tool in self.explored_tools]
        ruled = {name for rule in (*self.rules, *self.claims) for name in rule.tools}
        if wrong := [name for name in self.failures if name not in FAILURES]:
            return f"there is no failure {wrong[0]!r}: use {', '.join(FAILURES)}"
        if len(set(names)) < len(names):
            return "two tools have one name"
        if bool(self.calls) != bool(names):
            return "the model can call no tool: give both tools and calls, the most in one reply"
        if names and self.batches == 0:
            return "the model can call no tool: batches must be 1 or more, or None"
        if ruled and "*" not in ruled and ruled.isdisjoint(self.tools_in_tree):
            return "the rules name none of the tools"
        if any(each.child for tool in self.explored_tools for each in tool.child):
            return "a sub-agent has a sub-agent: only one level is explored"
        if (self.rival or self.lost_answers) and not self.has_ledger:
            return "rival and lost_answers need a ledger: give a shared rule, or ledger=True"
        if self.rival is not None and self.rival not in names:
            return f"the rival's tool {self.rival!r} is not one of the tools"
        if self.ticks and not self.tick:
            return "time changes nothing: ticks needs a rule with within= or expires="
        if self.revision not in BEHAVIOURS:
            return f"there is no revision {self.revision}"
        return None if self.runs else "nothing can happen: runs must be 1 or more"

    def _explored(self, tool: str | ToolInfo | ExploredTool) -> ExploredTool:
        if isinstance(tool, ExploredTool | ToolInfo):
            return tool if isinstance(tool, ExploredTool) else ExploredTool(tool)
        if not isinstance(tool, str) or tool not in _STOCK:
            raise ConfigError(
                f"in the scenario {self.name!r}, there is no stock tool {tool!r}: describe your "
                f"own with rho_fsm.core.ToolInfo(name, ...), or use one of {', '.join(_STOCK)}"
            )
        return _STOCK[tool]
