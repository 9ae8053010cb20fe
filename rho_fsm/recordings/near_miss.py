"""Tells a mistyped name from the name of a sibling, such as `get_orders` beside `get_order`."""

import re

_SHORTEST = 4  # Shorter words differ by one letter all the time, as `get` and `set` do.


def is_near_miss(name: str, other: str) -> bool:
    """Whether they differ only in case and separators, or by one slip inside one word."""
    ours, theirs = _words(name), _words(other)
    if "".join(ours) == "".join(theirs):
        return True
    if len(ours) != len(theirs):
        return False
    differing = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
    return len(differing) == 1 and _is_slip(*sorted(differing[0], key=len))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _is_slip(short: str, long: str) -> bool:
    """Two letters are swapped, or one is added, dropped or changed. A plural is no slip."""
    if short.isdigit() or long == short + "s":
        return False
    at = next((at for at, letter in enumerate(short) if letter != long[at]), len(short))
    one, two = short[at:], long[at:]
    swapped = one[:2] == two[:2][::-1] and one[2:] == two[2:]
    return swapped or (len(long) >= _SHORTEST and two[1:] in (one, one[1:]))
