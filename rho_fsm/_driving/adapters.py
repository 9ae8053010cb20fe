"""All that effects are carried out with: models, tools, hooks. Any driver can use it."""

import hashlib
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import msgspec
from attrs import define, field

from rho_fsm._driving.models import Models
from rho_fsm.core import Setup, ToolInfo, Toolset, check_cap
from rho_fsm.errors import ConfigError
from rho_fsm.messages import Message, ToolCall, ToolOutput
from rho_fsm.policy import Policy
from rho_fsm.tools import Tool, to_tool

T = TypeVar("T")
MaybeAsync: TypeAlias = T | Awaitable[T]
ToolLike: TypeAlias = Tool | Callable[..., Any]
BeforeToolCall: TypeAlias = Callable[[ToolCall], MaybeAsync[str | None]]
AfterToolCall: TypeAlias = Callable[[ToolCall, ToolOutput], MaybeAsync[ToolOutput | None]]
TransformContext: TypeAlias = Callable[[list[Message]], MaybeAsync[Sequence[Message]]]
KeepDetails: TypeAlias = Callable[[str, Any], Any]


async def resolved(value: MaybeAsync[T]) -> T:
    """What a hook gave, whether it is sync or async."""
    return await value if inspect.isawaitable(value) else value


@define(kw_only=True, repr=False)
class Adapters:
    models: Models
    policy: Policy
    system: str | None
    deps: Any
    before_tool_call: BeforeToolCall | None
    after_tool_call: AfterToolCall | None
    transform_context: TransformContext | None
    keep_details: KeepDetails | None
    output_tool: Tool | None
    read_output: Callable[[dict[str, Any]], Any] | None
    # By version: a turn keeps the tools that it began with, whatever is set meanwhile.
    toolsets: dict[int, dict[str, Tool]] = field(factory=dict)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.policy, Policy):
            raise ConfigError(f"policy= takes a Policy(...), not {type(self.policy).__name__}")
        for name in ("before_tool_call", "after_tool_call", "transform_context", "keep_details"):
            if (hook := getattr(self, name)) is not None and not callable(hook):
                raise ConfigError(f"{name}= takes a function, not {type(hook).__name__}")

    @property
    def tools(self) -> list[Tool]:
        """The user's tools, as last set."""
        latest = self.toolsets[max(self.toolsets)]
        return [tool for tool in latest.values() if tool is not self.output_tool]

    def setup(self, model: str, tools: Iterable[ToolLike], effort: str | None) -> Setup:
        fallback, summarizer = self.policy.fallback_model, self.policy.compaction_model
        return Setup(
            self.models.describe(model),
            self.policy,
            self.add_toolset(tools),
            effort,
            self.models.describe(fallback) if fallback else None,
            self.models.describe(summarizer) if summarizer else None,
            self.output_tool.name if self.output_tool else None,
        )

    def add_toolset(self, given: Iterable[ToolLike]) -> Toolset:
        if not isinstance(given, Iterable):
            raise ConfigError("tools takes a list: write tools=[function]")
        tools: dict[str, Tool] = {}
        for tool in map(to_tool, [*given, *filter(None, [self.output_tool])]):
            if tool.name in tools:
                raise ConfigError(
                    f"two tools are named {tool.name!r}: rename one, with @tool(name=...)"
                )
            check_cap(self.policy, tool.unpriced_model)
            tools[tool.name] = tool
        version = max(self.toolsets, default=-1) + 1
        self.toolsets[version] = tools
        prompt = msgspec.json.encode([self.system, [tool.spec for tool in tools.values()]])
        infos = [
            ToolInfo(t.name, t.needs_approval, t.exclusive, t.idempotent) for t in tools.values()
        ]
        return Toolset(
            tuple(infos), version, len(prompt) // 4, hashlib.sha256(prompt).hexdigest()[:12]
        )

    def forget_toolsets_before(self, version: int) -> None:
        for old in [each for each in list(self.toolsets) if each < version]:
            del self.toolsets[old]
