"""Looking through a function's wrappers, for its name and the options that `@tool` gave it."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

OPTIONS = "_rho_fsm_options"


def layers(fn: Any, *, unwrap: bool = True) -> Iterator[Any]:
    """`fn`, then what it calls, down through decorators, partials and callable objects."""
    yield fn
    if isinstance(fn, partial):
        yield from layers(fn.func, unwrap=unwrap)
    elif unwrap and hasattr(fn, "__wrapped__"):
        yield from layers(fn.__wrapped__)
    elif not inspect.isroutine(fn) and not inspect.isclass(fn):
        yield from layers(fn.__call__, unwrap=unwrap)


def options_of(fn: Callable[..., Any]) -> dict[str, Any]:
    for layer in layers(fn):
        if options := getattr(layer, OPTIONS, None):
            return dict(options)
    return {}


def name_of(fn: Callable[..., Any]) -> str:
    if isinstance(fn, partial) and not hasattr(fn, "__name__"):
        return name_of(fn.func)
    return getattr(fn, "__name__", type(fn).__name__)


def tool_name(fn: Callable[..., Any]) -> str:
    return options_of(fn).get("name") or name_of(fn)
