"""Checks for the fields of settings, with messages that say what is wanted."""

import math
from collections.abc import Callable
from typing import Any

from attrs import Attribute

from rho_fsm.errors import ConfigError


def _must_be(wanted: str, holds: Callable[[Any], bool]) -> Callable[..., None]:
    def check(owner: object, attribute: "Attribute[Any]", value: Any) -> None:
        if isinstance(value, bool) or not holds(value):
            name = f"{type(owner).__name__}.{attribute.name}"
            raise ConfigError(f"{name} must be {wanted}, not {value!r}")

    return check


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


COUNT = _must_be("a whole number, 0 or more", lambda n: isinstance(n, int) and n >= 0)
POSITIVE_COUNT = _must_be("a whole number, 1 or more", lambda n: isinstance(n, int) and n >= 1)
AMOUNT = _must_be("a finite number, 0 or more", lambda n: _is_finite(n) and n >= 0)
POSITIVE_AMOUNT = _must_be("a finite number above 0", lambda n: _is_finite(n) and n > 0)
MODEL = _must_be("a model's name", lambda name: isinstance(name, str) and bool(name))
END_OR_SKIP = _must_be("'end' or 'skip'", lambda choice: choice in ("end", "skip"))


def true_or_false(owner: object, attribute: "Attribute[Any]", value: Any) -> None:
    if not isinstance(value, bool):
        name = f"{type(owner).__name__}.{attribute.name}"
        raise ConfigError(f"{name} must be True or False, not {value!r}")
