"""The numbers that govern a run, and what a model costs."""

import functools
import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from attrs import field, frozen
from attrs.validators import optional

from rho_fsm.base.validators import (
    AMOUNT,
    COUNT,
    END_OR_SKIP,
    MODEL,
    POSITIVE_AMOUNT,
    POSITIVE_COUNT,
    true_or_false,
)
from rho_fsm.errors import ConfigError
from rho_fsm.messages import Usage

__all__ = ["Policy", "Price"]


def _sorted_tiers(tiers: "Iterable[tuple[int, Price]]") -> "tuple[tuple[int, Price], ...]":
    with suppress(TypeError, ValueError):
        pairs = [(start, price) for start, price in tiers]
        if all(type(start) is int and isinstance(price, Price) for start, price in pairs):
            return tuple(sorted(pairs, key=operator.itemgetter(0)))
    raise ConfigError("Price.tiers must be pairs such as [(200_000, Price(6, 22.5))]")


@frozen
class Price:
    """USD per million tokens. The cache's prices default to `input`.

    `tiers` pairs a number of tokens with the price of a whole call whose prompt is longer than
    that. With `prefer_reported`, a cost that the server reported is kept as it is.
    """

    input: float = field(validator=AMOUNT)
    output: float = field(validator=AMOUNT)
    cache_read: float | None = field(default=None, validator=optional(AMOUNT))
    cache_write: float | None = field(default=None, validator=optional(AMOUNT))
    tiers: "tuple[tuple[int, Price], ...]" = field(
        default=(), kw_only=True, converter=_sorted_tiers
    )
    prefer_reported: bool = field(default=False, kw_only=True)

    def charge(self, usage: Usage) -> Usage:
        """The `usage` of one call, with its cost filled in."""
        if self.prefer_reported and usage.cost is not None:
            return usage
        for start, price in reversed(self.tiers):
            if usage.total - usage.output > start:
                return price.charge(usage)
        counts = (usage.input, usage.output, usage.cache_read, usage.cache_write)
        rates = (self.input, self.output, self.cache_read, self.cache_write)
        parts = tuple(
            count * (self.input if rate is None else rate) / 1e6
            for count, rate in zip(counts, rates, strict=True)
        )
        # Not `sum`, which rounds differently from Python 3.12 on: a replay must match anywhere.
        return Usage(*counts, functools.reduce(operator.add, parts), parts)


@frozen(kw_only=True)
class Policy:
    """Times are in seconds, and costs in USD."""

    # Enough for long jobs, yet a model that loops is stopped before it is expensive.
    max_iterations: int = field(default=50, validator=POSITIVE_COUNT)
    max_cost: float | None = field(default=None, validator=optional(AMOUNT))
    max_tokens: int | None = field(default=None, validator=optional(COUNT))  # In a whole run.
    max_output_tokens: int | None = field(default=None, validator=optional(POSITIVE_COUNT))

    max_retries: int = field(default=4, validator=COUNT)
    retry_base: float = field(default=1.0, validator=AMOUNT)
    max_retry_wait: float = field(default=60.0, validator=AMOUNT)
    # Reasoning models can be silent for minutes.
    stream_idle_timeout: float = field(default=300.0, validator=POSITIVE_AMOUNT)
    max_consecutive_errors: int = field(default=1, validator=POSITIVE_COUNT)
    fallback_model: str | None = field(default=None, validator=optional(MODEL))

    context_window: int | None = field(default=None, validator=optional(POSITIVE_COUNT))
    reserve_tokens: int = field(default=16384, validator=COUNT)
    keep_recent_tokens: int = field(default=20000, validator=COUNT)
    compaction_model: str | None = field(default=None, validator=optional(MODEL))
    on_compaction_failure: Literal["end", "skip"] = field(default="end", validator=END_OR_SKIP)

    max_tool_concurrency: int = field(default=4, validator=POSITIVE_COUNT)
    condition_timeout: float = field(default=10.0, validator=POSITIVE_AMOUNT)
    stop_grace: float = field(default=2.0, validator=AMOUNT)
    max_tool_output: int = field(default=50000, validator=POSITIVE_COUNT)  # Characters.
    stream_tool_calls: bool = field(default=False, validator=true_or_false)
    keep_unsent: bool = field(default=False, validator=true_or_false)
