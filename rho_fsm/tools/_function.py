"""Tools from plain functions."""

import inspect
import math
import re
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, TypedDict, TypeVar, Unpack, overload

from attrs import evolve

from rho_fsm.base.callables import OPTIONS, layers, name_of, options_of
from rho_fsm.base.text import describe
from rho_fsm.base.threads import in_thread
from rho_fsm.errors import ConfigError
from rho_fsm.messages import ToolOutput
from rho_fsm.model import ToolSpec
from rho_fsm.schemas.form import NAME_CHARS, NAME_LENGTH
from rho_fsm.tools._results import as_output, collect
from rho_fsm.tools._signature import signature_of
from rho_fsm.tools._tool import ApprovalCheck, Tool, ToolContext

F = TypeVar("F", bound=Callable[..., Any])

_LEGAL_NAME = re.compile(f"[{NAME_CHARS}]{{1,{NAME_LENGTH}}}")
_HINT_BY_TYPE = {
    "Agent": ": use its as_tool(name, description)",
    "str": ": name one with @tool(name=...), or take ours from rho_fsm.tools.workspace_tools",
}


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    needs_approval: bool | ApprovalCheck
    exclusive: bool
    idempotent: bool
    read_only: bool
    timeout: float | None


@overload
def tool(fn: Tool, /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(fn: F, /, **options: Unpack[ToolOptions]) -> F: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
def tool(fn: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Give a function options as a tool. It can still be called as before.

    Given a `Tool`, such as a workspace tool or an MCP server's, it returns a changed copy.

    Args:
        name: What the model calls it. By default, the function's name.
        description: What the model is told of it. By default, the docstring.
        needs_approval: Each call waits for `approve` or `deny`. A function of the call and its
            `ToolContext`, sync or async, decides that for each call.
        exclusive: A batch that includes it runs one call at a time, in order.
        idempotent: A call that a crash interrupted may run again.
        read_only: It can have no effect, so a call that fails is never of unknown outcome.
        timeout: Seconds after which a call ends with an error.
    """
    if unknown := options.keys() - ToolOptions.__annotations__.keys():
        known = ", ".join(ToolOptions.__annotations__)
        raise ConfigError(f"@tool has no option '{min(unknown)}': use {known}")
    for flag in ("exclusive", "idempotent", "read_only"):
        if callable(options.get(flag)):
            raise ConfigError(f"{flag} is True or False; before_tool_call can judge each call")
    if fn is None:
        return partial(tool, **options)
    if isinstance(fn, Tool):
        return _with_options(fn, dict(options))
    _check_callable(fn)
    merged = {**options_of(fn), **options}
    name = merged.setdefault("name", name_of(fn))
    _check_options(name, merged.get("timeout"), merged.get("needs_approval"))
    marked = _wrapper_for(fn)
    setattr(marked, OPTIONS, merged)
    if "<locals>" in marked.__qualname__:
        # Read the signature now, because its hints may name locals that will soon be gone. This can
        # fail for a method, which can be described only once it is bound.
        with suppress(ConfigError):
            signature_of(marked, name)
    return marked


def to_tool(fn: Callable[..., Any] | Tool) -> Tool:
    if isinstance(fn, Tool):
        _check_options(fn.name, fn.timeout, fn.approval_check)
        return fn
    _check_callable(fn)
    options = options_of(fn)
    name = options.pop("name", None) or name_of(fn)
    _check_options(name, options.get("timeout"), options.get("needs_approval"))
    signature = signature_of(fn, name)
    is_async = _is_async(fn)

    async def invoke(arguments: dict[str, Any], context: ToolContext) -> ToolOutput:
        call = signature.bind(fn, arguments, context)
        try:
            value = call() if is_async else await in_thread(partial(_call_and_convert, call))
            # A sync decorator on an async function also returns an awaitable.
            if inspect.isawaitable(value):
                value = await value
            return as_output(await collect(value) if _is_stream(value) else value)
        except SystemExit as error:  # Uncaught, it would stop the event loop.
            raise RuntimeError(f"the tool raised {describe(error)}") from error

    made = Tool(
        spec=ToolSpec(name, signature.description, signature.schema),
        validate=signature.validate,
        invoke=invoke,
        received=signature.received,
        values=signature.values,
        takes=signature.takes,
        function=inspect.unwrap(fn),
        returns=signature.returns,
    )
    return _with_options(made, options) if options else made


def _with_options(made: Tool, options: dict[str, Any]) -> Tool:
    told = {key: options.pop(key) for key in ("name", "description") if key in options}
    if "needs_approval" in options:
        given = options["needs_approval"]
        options["needs_approval"] = bool(given)
        options["approval_check"] = given if callable(given) else None
    return to_tool(evolve(made, spec=evolve(made.spec, **told), **options))


def _call_and_convert(call: Callable[[], Any]) -> Any:
    """Call a sync tool and convert its result on the same thread, as a database cursor needs."""
    value = call()
    return value if inspect.isawaitable(value) or _is_stream(value) else as_output(value)


def _is_stream(value: Any) -> bool:
    return isinstance(value, AsyncIterable) and not isinstance(value, Iterable)


def _wrapper_for(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `fn` in a new function, so that one function can become several tools."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await fn(*args, **kwargs)

    return wraps(fn)(call_async if _is_async(fn) else call)


def _is_async(fn: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, layers(fn, unwrap=False)))


def _check_callable(fn: Any) -> None:
    if not callable(fn):
        kind = type(fn).__name__
        raise ConfigError(f"a tool must be a function, not {kind}{_HINT_BY_TYPE.get(kind, '')}")
    for layer in layers(fn, unwrap=False):
        if inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer):
            raise ConfigError(
                f"tool '{name_of(fn)}' is a generator: return its result, "
                "and report progress with ToolContext.update"
            )


def _check_options(name: object, timeout: Any, approval: object) -> None:
    if not isinstance(name, str) or not _LEGAL_NAME.fullmatch(name):
        raise ConfigError(
            f"providers refuse the tool name {name!r}: use 1 to {NAME_LENGTH} ASCII letters, "
            "digits, _ or -, as in tool(fn, name='look_up')"
        )
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and 0 < timeout < math.inf):
        raise ConfigError(
            f"the timeout of tool '{name}' is {timeout!r}: give seconds above 0, or None"
        )
    if callable(approval):
        _check_approval_function(name, approval)


def _check_approval_function(name: str, check: Callable[..., Any]) -> None:
    try:
        # A decorator's wrapper is what gets called, unless it only passes its arguments on.
        signature = inspect.signature(check, follow_wrapped=False)
        if any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values()):
            signature = inspect.signature(check)
        signature.bind("call", "ctx")
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"needs_approval of tool '{name}' must take the call and its context ({error}): "
            'write needs_approval=lambda call, ctx: call.arguments["cents"] > 5000'
        ) from error
