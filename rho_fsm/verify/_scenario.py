"""The bounds of an exploration. A scenario is small, so that every order within it can be tried."""

from attrs import evolve, frozen

from rho_fsm.core import ModelInfo, Setup, ToolInfo, Toolset
from rho_fsm.policy import Policy, Price

TOOLS = Toolset(
    (
        ToolInfo("plain"),
        ToolInfo("approval", needs_approval=True),
        ToolInfo("exclusive", exclusive=True),
        ToolInfo("idempotent", idempotent=True),
        ToolInfo("idempotent_approval", idempotent=True, needs_approval=True),
        ToolInfo("terminating"),
        ToolInfo("blocked"),
    )
)
FAILURES = ("transient", "long_wait", "quota", "fatal")


@frozen(kw_only=True)
class Scenario:
    """In every scenario a stop may come at any moment, and a pause while an approval waits."""

    name: str
    policy: Policy  # Its `max_iterations` and `max_retries` are bounds too.
    runs: int = 2  # Prompts, resumes and manual compactions, in all.
    crashes: int = 1
    store_failures: int = 1
    calls: int = 0  # In one reply.
    tools: tuple[str, ...] = ()  # Names from `TOOLS`, or "unknown".
    failures: tuple[str, ...] = ()  # From `FAILURES`, or "overflow".
    messages: int = 0  # Steering and follow-ups, in all.
    notices: int = 0
    model_changes: int = 0
    stop_after_turn: bool = False
    early_pause: bool = False  # Before there is an approval to wait for.
    manual_compaction: bool = False
    deltas: bool = False
    truncation: bool = False
    typed_result: bool = False

    @property
    def compacts(self) -> bool:
        return bool(
            self.manual_compaction or "overflow" in self.failures or self.policy.context_window
        )

    def model(self, name: str) -> ModelInfo:
        cap = self.policy.max_cost  # A token of output costs half of it.
        return ModelInfo(name, name, price=None if cap is None else Price(0, cap * 1e6 / 2))

    def setup(self) -> Setup:
        fallback, summarizer = self.policy.fallback_model, self.policy.compaction_model
        return Setup(
            self.model("first"),
            self.policy,
            TOOLS,
            fallback=self.model(fallback) if fallback else None,
            summarizer=self.model(summarizer) if summarizer else None,
            output_tool="terminating" if self.typed_result else None,
        )

    def under(self, policy: Policy) -> "Scenario":
        """This scenario with a user's policy, whose turns and retries are cut to its bounds."""
        bounded = evolve(
            policy,
            max_iterations=min(policy.max_iterations, self.policy.max_iterations),
            max_retries=min(policy.max_retries, self.policy.max_retries),
            # Elsewhere these would only multiply the states of what is explored here anyway.
            context_window=policy.context_window if self.compacts else None,
            max_cost=policy.max_cost if self.failures else None,
        )
        return evolve(self, policy=bounded)


_TOOL_USE = Scenario(
    name="tools",
    policy=Policy(max_iterations=1, max_tool_concurrency=2),
    calls=2,
    tools=("exclusive", "idempotent_approval"),
)
_FAILURES = Scenario(
    name="failures",
    policy=Policy(
        max_iterations=3,
        max_retries=2,
        fallback_model="spare",
        max_cost=1,
        max_consecutive_errors=2,
    ),
    runs=1,
    calls=1,
    tools=("plain",),
    failures=FAILURES,
    stop_after_turn=True,
    deltas=True,
    truncation=True,
)
_COMPACTION = Scenario(
    name="compaction",
    policy=Policy(max_iterations=2, max_retries=1, context_window=400),
    runs=1,
    calls=1,
    tools=("plain",),
    failures=("transient", "overflow"),
    messages=1,
)
_MANUAL = Scenario(
    name="manual compaction",
    policy=Policy(max_iterations=1, max_retries=0, keep_recent_tokens=100),
    crashes=0,
    failures=("fatal",),
    messages=1,
    notices=1,
    stop_after_turn=True,
    manual_compaction=True,
)
_QUEUES = Scenario(
    name="queues",
    policy=Policy(max_iterations=3),
    runs=1,
    calls=1,
    tools=("approval", "terminating"),
    messages=2,
    notices=1,
)
_SLOTS = Scenario(
    name="three calls",
    policy=Policy(max_iterations=1, max_tool_concurrency=2),
    store_failures=0,
    calls=3,
    tools=("plain",),
)
_TYPED = Scenario(
    name="typed result",
    policy=Policy(max_iterations=5),
    runs=1,
    calls=1,
    tools=("terminating", "blocked", "unknown"),
    typed_result=True,
)
_MIXED = Scenario(
    name="mixed",
    policy=Policy(
        max_iterations=2,
        max_retries=0,
        fallback_model="spare",
        max_cost=1,
        context_window=400,
        on_compaction_failure="skip",
    ),
    runs=1,
    calls=1,
    tools=("approval",),
    failures=("quota", "overflow"),
    model_changes=1,
    stop_after_turn=True,
    early_pause=True,
)

STANDARD = (_TOOL_USE, _SLOTS, _FAILURES, _COMPACTION, _MANUAL, _QUEUES, _TYPED, _MIXED)
DEEP = (
    evolve(_TOOL_USE, tools=("plain", "exclusive", "idempotent_approval", "unknown")),
    evolve(
        _TOOL_USE, name="crash after crash", runs=3, crashes=2, tools=("idempotent", "approval")
    ),
    evolve(_SLOTS, store_failures=1),
    evolve(_FAILURES, runs=2),
    evolve(_COMPACTION, runs=2, messages=0),
    evolve(_MANUAL, crashes=1, calls=1, tools=("approval",), notices=0),
    evolve(_QUEUES, stop_after_turn=True),
    evolve(_TYPED, messages=1),
    _MIXED,
)
