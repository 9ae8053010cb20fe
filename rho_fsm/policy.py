"""The numbers that govern a run, and what a model costs."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal

from attrs import Attribute, field, frozen
from attrs.validators import optional

from rho_fsm.errors import ConfigError
from rho_fsm.messages import Usage


def _must_be(wanted: str, holds: Callable[[Any], bool]) -> Callable[..., None]:
    def check(owner: object, attribute: "Attribute[Any]", value: Any) -> None:
        if isinstance(value, bool) or not holds(value):
            name = f"{type(owner).__name__}.{attribute.name}"
            raise ConfigError(f"{name} must be {wanted}, not {value!r}")

    return check


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


_COUNT = _must_be("a whole number, 0 or more", lambda n: isinstance(n, int) and n >= 0)
_POSITIVE_COUNT = _must_be("a whole number, 1 or more", lambda n: isinstance(n, int) and n >= 1)
_AMOUNT = _must_be("a finite number, 0 or more", lambda n: _is_finite(n) and n >= 0)
_POSITIVE_AMOUNT = _must_be("a finite number above 0", lambda n: _is_finite(n) and n > 0)
_MODEL = _must_be("a model's name", lambda name: isinstance(name, str) and bool(name))
_END_OR_SKIP = _must_be("'end' or 'skip'", lambda choice: choice in ("end", "skip"))


@frozen(kw_only=True)
class Policy:
    """Times are in seconds, and costs in USD."""

    # Enough for long jobs, yet a model that loops is stopped before it is expensive.
    max_iterations: int = field(default=50, validator=_POSITIVE_COUNT)
    max_cost: float | None = field(default=None, validator=optional(_AMOUNT))
    max_output_tokens: int | None = field(default=None, validator=optional(_POSITIVE_COUNT))

    max_retries: int = field(default=4, validator=_COUNT)
    retry_base: float = field(default=1.0, validator=_AMOUNT)
    max_retry_wait: float = field(default=60.0, validator=_AMOUNT)
    # Reasoning models can be silent for minutes.
    stream_idle_timeout: float = field(default=300.0, validator=_POSITIVE_AMOUNT)
    max_consecutive_errors: int = field(default=1, validator=_POSITIVE_COUNT)
    fallback_model: str | None = field(default=None, validator=optional(_MODEL))

    context_window: int | None = field(default=None, validator=optional(_POSITIVE_COUNT))
    reserve_tokens: int = field(default=16384, validator=_COUNT)
    keep_recent_tokens: int = field(default=20000, validator=_COUNT)
    compaction_model: str | None = field(default=None, validator=optional(_MODEL))
    on_compaction_failure: Literal["end", "skip"] = field(default="end", validator=_END_OR_SKIP)

    max_tool_concurrency: int = field(default=4, validator=_POSITIVE_COUNT)
    stop_grace: float = field(default=2.0, validator=_AMOUNT)
    max_tool_output: int = field(default=50000, validator=_POSITIVE_COUNT)  # Characters.


@frozen
class Price:
    """USD per million tokens. The cache's prices default to `input`."""

    input: float = field(validator=_AMOUNT)
    output: float = field(validator=_AMOUNT)
    cache_read: float | None = field(default=None, validator=optional(_AMOUNT))
    cache_write: float | None = field(default=None, validator=optional(_AMOUNT))

    def charge(self, usage: Usage) -> Usage:
        """`usage`, with its cost filled in."""
        counts = (usage.input, usage.output, usage.cache_read, usage.cache_write)
        rates = (self.input, self.output, self.cache_read, self.cache_write)
        parts = tuple(
            count * (self.input if rate is None else rate) / 1e6
            for count, rate in zip(counts, rates, strict=True)
        )
        # Not `sum`, which rounds differently from Python 3.12 on: a replay must match anywhere.
        return Usage(*counts, functools.reduce(operator.add, parts), parts)
