"""The user's hooks: their types, and calling them whatever their signatures."""

import contextvars
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from rho_fsm.errors import ConfigError
from rho_fsm.messages import Message, ToolCall, ToolOutput
from rho_fsm.tools import ToolContext

T = TypeVar("T")
MaybeAsync: TypeAlias = T | Awaitable[T]
BeforeToolCall: TypeAlias = (
    Callable[[ToolCall], MaybeAsync[str | None]]
    | Callable[[ToolCall, ToolContext[Any]], MaybeAsync[str | None]]
)
AfterToolCall: TypeAlias = (
    Callable[[ToolCall, ToolOutput], MaybeAsync[ToolOutput | None]]
    | Callable[[ToolCall, ToolOutput, ToolContext[Any]], MaybeAsync[ToolOutput | None]]
)
TransformContext: TypeAlias = (
    Callable[[list[Message]], MaybeAsync[Sequence[Message]]]
    | Callable[[list[Message], ToolContext[Any]], MaybeAsync[Sequence[Message]]]
)
KeepDetails: TypeAlias = Callable[[str, Any], Any]
CheckInput: TypeAlias = Callable[[str], MaybeAsync[str]]
Summarize: TypeAlias = Callable[[list[Message]], MaybeAsync[str]]

_active: contextvars.ContextVar[tuple["Hook", ...]] = contextvars.ContextVar("hooks", default=())


async def resolved(value: MaybeAsync[T]) -> T:
    """A hook's return value, awaited if the hook is async."""
    return await value if inspect.isawaitable(value) else value


class Hook:
    """A user's function of `arity` arguments. If it requires one more, it is given the context."""

    def __init__(self, name: str, function: Callable[..., Any], arity: int) -> None:
        if not callable(function):
            raise ConfigError(f"{name}= takes a function, not {type(function).__name__}")
        self.name, self.function = name, function
        self._takes_context = not _accepts(function, arity) and _accepts(function, arity + 1)

    @classmethod
    def optional(cls, name: str, function: Callable[..., Any] | None, arity: int) -> "Hook | None":
        return None if function is None else cls(name, function, arity)

    @property
    def is_active(self) -> bool:
        """Whether the current code was called by this hook, directly or indirectly."""
        return self in _active.get()

    async def __call__(self, *arguments: Any, context: ToolContext[Any]) -> Any:
        token = _active.set((*_active.get(), self))
        try:
            extra = (context,) if self._takes_context else ()
            return await resolved(self.function(*arguments, *extra))
        finally:
            _active.reset(token)


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except ValueError:  # A built-in with no signature.
        return True
    except TypeError:
        return False
    return True
