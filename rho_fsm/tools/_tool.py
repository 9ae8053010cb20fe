"""A tool as the agent sees it, whatever it was made from."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from attrs import define, evolve, field, frozen

from rho_fsm.messages import Message, ToolCall, ToolOutput, Usage
from rho_fsm.model import ToolSpec
from rho_fsm.outcomes import Approval
from rho_fsm.schemas.aliases import under_aliases
from rho_fsm.schemas.hints import Field

if TYPE_CHECKING:  # The default lets users write a bare `ToolContext` under strict mypy.
    import typing_extensions

    Deps = typing_extensions.TypeVar("Deps", default=Any)
else:
    Deps = TypeVar("Deps")


async def _no_wait() -> None:
    return None


@define(kw_only=True)
class ToolContext(Generic[Deps]):
    """Given to a tool that has a parameter of this type. The model does not see that parameter."""

    deps: Deps
    # In a sub-agent, these are the top session's ids for the call, as in `pending` and the ledger.
    call_id: str = ""
    session_id: str = ""
    messages: Sequence[Message] = field(default=(), repr=False)  # The conversation so far.
    stopping: bool = False  # Becomes true when the tool is asked to stop.
    approvals: Sequence[Approval] = ()  # Who approved the call, in which role, against which rules.
    budget: float | None = None  # USD that the run may still spend, if it has a cap.
    # Counts a model call that the tool made toward the run's usage and cap.
    spend: Callable[[Usage], None] = field(default=lambda usage: None, repr=False)
    # Emits `tool_execution_update`, from any thread.
    update: Callable[[Any], None] = field(default=lambda partial: None, repr=False)
    # An async tool that sends many updates awaits this between them, so a slow reader can keep up.
    caught_up: Callable[[], Awaitable[None]] = field(default=_no_wait, repr=False)


# Says whether one call needs approval. It is given the call with its validated arguments.
ApprovalCheck: TypeAlias = Callable[[ToolCall, ToolContext[Any]], bool | Awaitable[bool]]


@frozen(kw_only=True)
class Tool:
    spec: ToolSpec
    # Says what is wrong with the arguments, in words for the model, or returns None.
    validate: Callable[[dict[str, Any]], str | None] = field(repr=False)
    # Runs on the event loop, with valid arguments that it must not change. May raise.
    invoke: Callable[[dict[str, Any], ToolContext[Any]], Awaitable[ToolOutput]] = field(repr=False)
    needs_approval: bool = False
    exclusive: bool = False
    idempotent: bool = False
    timeout: float | None = None
    # A model without a price that the tool calls. A cost cap cannot count its calls.
    unpriced_model: str | None = None
    # It can have no effect, so a call that fails or is cut short is never in doubt.
    read_only: bool = False
    # Turns valid arguments into JSON data as the tool receives them: converted, with defaults.
    received: Callable[[dict[str, Any]], dict[str, Any]] = field(default=dict, repr=False)
    # If set, it decides for each call whether approval is needed, and `needs_approval` is true.
    approval_check: ApprovalCheck | None = field(default=None, repr=False)
    # Turns valid arguments into the Python values that the tool receives. By default, `received`.
    values: Callable[[dict[str, Any]], dict[str, Any]] | None = field(default=None, repr=False)
    takes: Sequence[Field] = field(default=(), repr=False, eq=False)  # A function's parameters.
    function: object = field(default=None, repr=False, eq=False)  # Without its decorators.
    returns: Any = field(default=Any, repr=False)  # The type hint of its result.
    external: bool = False  # Something else runs it, and gives its result later.
    # Says what a call would do, for the person who approves it. It is given `received` arguments.
    preview: Callable[[dict[str, Any]], str] | None = field(default=None, repr=False, eq=False)
    # What the model is to call the parameters whose own names providers refuse.
    aliases: Mapping[str, str] = field(factory=dict, repr=False, eq=False)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def spec_for_the_model(self) -> ToolSpec:
        if not self.aliases:
            return self.spec
        return evolve(self.spec, parameters=under_aliases(self.spec.parameters, self.aliases))
