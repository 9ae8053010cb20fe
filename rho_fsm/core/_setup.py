"""What the core is told about the agent: descriptions only, never a function or a key."""

from functools import cached_property
from typing import Literal

from attrs import field, frozen

from rho_fsm.base.key_marks import NOT_IN_KEY
from rho_fsm.errors import ConfigError
from rho_fsm.policy import Policy, Price
from rho_fsm.rules.binding import check_labels
from rho_fsm.rules.engine import Rulebook
from rho_fsm.rules.rule import Label, Rule


@frozen
class ModelInfo:
    name: str  # As the user gave it.
    # The rest follows from the name.
    id: str = field(metadata=NOT_IN_KEY)  # The model's id in its provider's API.
    provider: str = field(default="", metadata=NOT_IN_KEY)
    api: str = field(default="", metadata=NOT_IN_KEY)
    price: Price | None = field(default=None, metadata=NOT_IN_KEY)
    context_window: int | None = field(default=None, metadata=NOT_IN_KEY)


@frozen
class ToolInfo:
    name: str
    needs_approval: bool = False
    exclusive: bool = False
    idempotent: bool = False
    asks_by_call: bool = False  # Each call's check decides whether that call needs approval.
    external: bool = False  # Its calls wait for a result from outside.
    nested: bool = False  # The tool runs an agent whose pending calls are passed up to this run.
    delegates: bool = False  # The tool runs an agent, nested or not, whose calls our rules judge.
    read_only: bool = False


@frozen
class Toolset:
    """The tools and the system prompt of a turn."""

    tools: tuple[ToolInfo, ...] = field(default=(), metadata=NOT_IN_KEY)  # See `version`.
    version: int = 0  # Lets a driver tell the tools of this turn from those set since.
    prompt_tokens: int = 0  # An estimate of the system prompt and the tools' schemas.
    prompt_hash: str = ""  # A hash of the system prompt and the tools' schemas.

    def find(self, name: str) -> ToolInfo | None:
        for tool in self.tools:
            if tool.name == name:
                return tool
        return None


@frozen
class Setup:
    model: ModelInfo
    policy: Policy = field(default=Policy(), metadata=NOT_IN_KEY)
    toolset: Toolset = Toolset()
    effort: str | None = None
    fallback: ModelInfo | None = None
    summarizer: ModelInfo | None = None
    output_tool: str | None = None  # The tool that a run has to end with.
    takes_prose: bool = False  # An answer in plain text will do in place of `output_tool`.
    rules: tuple[Rule, ...] = field(default=(), metadata=NOT_IN_KEY)
    checks_input: bool = False  # The driver has a `check_input` for each message from the user.
    changes_results: bool = False  # The driver has an `after_tool_call`, which may redact.
    labels: dict[str, Label] = field(factory=dict, metadata=NOT_IN_KEY, hash=False)
    # Who else has a say in each call, through `Reserve`, and learns its end through `Settle`.
    gate: Literal["ledger", "parent"] | None = None

    def __attrs_post_init__(self) -> None:
        check_cap(self.policy, self.unpriced_model)
        check_labels(self.rules, self.labels)
        if self.gate != "ledger" and (shared := [r for r in self.rules if r.scope == "shared"]):
            raise ConfigError(
                f'the rule "{shared[0].name}" holds across sessions, so it needs a ledger: pass '
                'ledger="shop.ledger", or a PostgreSQL URL'
            )
        for rule in self.rules:
            if rule.scope == "shared" and self.output_tool in rule.tools:
                raise ConfigError(
                    f'the shared rule "{rule.name}" names {self.output_tool}, but a typed result '
                    "is not recorded in the ledger: put the rule on the tool that acts"
                )

    @cached_property
    def rulebook(self) -> Rulebook:
        return Rulebook(self.rules, self.labels)

    def passes_on(self, tool: str) -> bool:
        """Whether the agent that this tool runs may put its calls straight to our parent.

        Without rules we have no say in them, the root records them, and its events show them.
        """
        is_nested = (info := self.toolset.find(tool)) is not None and info.nested
        return self.gate == "parent" and not self.rules and is_nested

    @property
    def unpriced_model(self) -> str | None:
        models = (self.model, self.fallback, self.summarizer)
        return next((model.name for model in models if model and model.price is None), None)


def check_cap(policy: Policy, unpriced_model: str | None) -> None:
    if policy.max_cost is not None and unpriced_model:
        raise ConfigError(
            f"max_cost needs the price of {unpriced_model!r}, which is unknown: pass "
            f"prices={{{unpriced_model!r}: Price(input=..., output=...)}} (to a command, "
            "--price IN OUT), or install the 'prices' extra if it is a well-known model"
        )
