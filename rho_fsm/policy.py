"""The numbers that govern a run, and what a model costs."""

from typing import Literal

from attrs import field, frozen
from attrs.validators import optional

from rho_fsm._price import Price
from rho_fsm.base.validators import (
    AMOUNT,
    COUNT,
    END_OR_SKIP,
    MODEL,
    POSITIVE_AMOUNT,
    POSITIVE_COUNT,
    true_or_false,
)

__all__ = ["Policy", "Price"]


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
    stop_grace: float = field(default=2.0, validator=AMOUNT)
    max_tool_output: int = field(default=50000, validator=POSITIVE_COUNT)  # Characters.
    stream_tool_calls: bool = field(default=False, validator=true_or_false)
