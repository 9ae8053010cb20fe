"""What a model costs."""

import functools
import operator
from collections.abc import Iterable
from contextlib import suppress

from attrs import field
from attrs.validators import optional

from rho_fsm._frozen import frozen
from rho_fsm.base.validators import AMOUNT
from rho_fsm.errors import ConfigError
from rho_fsm.messages import Usage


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
