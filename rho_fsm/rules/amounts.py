"""Exact numbers, for sums and their limits. A float counts as the decimal that it prints as."""

from decimal import Context, Decimal, InvalidOperation
from fractions import Fraction
from typing import Final, TypeAlias

Number: TypeAlias = int | Fraction

_DIGITS = 400  # More than any float has on either side of its point.
# The amount of an earlier call that cannot be worked out any more. It leaves no room.
UNMEASURED: Final[int] = 10 ** (4 * _DIGITS)


def exact(value: object) -> Number | None:
    """`value` as a number, or None if it is not a finite one."""
    if type(value) is int:
        return value if value.bit_length() < 4 * _DIGITS else None
    if isinstance(value, bool):
        return None
    if isinstance(value, float) and value.is_integer():
        return int(value)  # As an argument is stored, which differs only for a very large one.
    if isinstance(value, float | str):
        try:
            value = Decimal(float.__repr__(value) if isinstance(value, float) else value)
        except InvalidOperation:
            return None
    if isinstance(value, Decimal) and not (value.is_finite() and abs(value.adjusted()) < _DIGITS):
        return None
    if not isinstance(value, int | Decimal | Fraction):
        return None
    number = Fraction(value)
    return number.numerator if number.denominator == 1 else number


def written(number: Number) -> str:
    if isinstance(number, int):
        return str(number)
    return f"{Context(prec=30).divide(Decimal(number.numerator), Decimal(number.denominator)):f}"


def stored(number: Number) -> int | str:
    """As JSON that loses nothing. `restored` reverses it."""
    return number if isinstance(number, int) and abs(number) < 2**53 else str(number)


def restored(data: int | str) -> Number:
    if isinstance(data, int):
        return data
    number = int(data) if data.isdigit() else Fraction(data)
    return number.numerator if number.denominator == 1 else number
