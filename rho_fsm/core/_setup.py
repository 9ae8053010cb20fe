"""What the core is told about the agent: descriptions only, never a function or a key."""

from attrs import frozen

from rho_fsm.errors import ConfigError
from rho_fsm.policy import Policy, Price


@frozen
class ModelInfo:
    name: str  # As the user gave it.
    id: str  # As its provider knows it.
    provider: str = ""
    api: str = ""
    price: Price | None = None
    context_window: int | None = None


@frozen
class ToolInfo:
    name: str
    needs_approval: bool = False
    exclusive: bool = False
    idempotent: bool = False


@frozen
class Toolset:
    tools: tuple[ToolInfo, ...] = ()
    version: int = 0  # Lets a driver tell the tools of this turn from those set since.
    prompt_tokens: int = 0  # An estimate of the system prompt and the tools' schemas.
    prompt_hash: str = ""  # Of the same.

    def find(self, name: str) -> ToolInfo | None:
        return next((tool for tool in self.tools if tool.name == name), None)


@frozen
class Setup:
    model: ModelInfo
    policy: Policy = Policy()
    toolset: Toolset = Toolset()
    effort: str | None = None
    fallback: ModelInfo | None = None
    summarizer: ModelInfo | None = None
    output_tool: str | None = None  # The tool that a run has to end with.

    def __attrs_post_init__(self) -> None:
        check_cap(self.policy, self.unpriced_model)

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
