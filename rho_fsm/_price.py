"""What a model costs."""

import functools
import operator

from attrs import field, frozen
from attrs.validators import optional

from rho_fsm._validators import AMOUNT
from rho_fsm.messages import Usage


@frozen
class Price:
    """USD per million tokens. The cache's prices default to `input`."""

    input: float = field(validator=AMOUNT)
    output: float = field(validator=AMOUNT)
    cache_read: float | None = field(default=None, validator=optional(AMOUNT))
    cache_write: float | None = field(default=None, validator=optional(AMOUNT))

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
