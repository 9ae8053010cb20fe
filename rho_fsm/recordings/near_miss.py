"""Tells a mistyped name from the name of a sibling, such as `get_orders` beside `get_order`."""

import difflib
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from rho_fsm.errors import ConfigError
from rho_fsm.recordings.calls import Call
from rho_fsm.recordings.replay import Setting
from rho_fsm.rules import Rule

_logger = logging.getLogger("rho_fsm")
_SHORTEST = 4  # Shorter words differ by one letter all the time, as `get` and `set` do.


class NamesInUse:
    """The tools and arguments that calls have, to hold against those that rules name."""

    def __init__(self) -> None:
        self._arguments: dict[str, set[str]] = defaultdict(set)
        self._real: set[str] = set()  # A call that had no effect may hold the model's own slip.

    def see(self, call: Call) -> None:
        self._arguments[call.name].update(call.arguments)
        if call.outcome != "no_effect":
            self._real.update([call.name, *call.arguments])

    def check(self, setting: Setting, absent: Collection[str]) -> None:
        if not self._arguments:
            _logger.warning("the source has no tool calls")
        for what, name, known in dict.fromkeys(_names_never_seen(setting.rules, self._arguments)):
            if name not in absent and name not in setting.tools:
                _report_name(what, name, known, known & self._real)


def _names_never_seen(
    rules: Sequence[Rule], seen: dict[str, set[str]]
) -> Iterator[tuple[str, str, frozenset[str]]]:
    """For each name that no call uses, yield a message, the name, and those that it may mean."""
    facts = [fact for rule in rules for fact in rule.facts]
    unnamed = frozenset(seen) - {tool for watch in (*rules, *facts) for tool in watch.tools}
    for tool in (tool for watch in (*rules, *facts) for tool in watch.tools):
        if tool != "*" and tool not in seen:
            yield f"a rule names the tool {tool!r}, which is never called", tool, unnamed
    for rule in rules:
        for column, tool in enumerate(rule.tools):
            called = [name for name in seen if rule.column(name) == column]
            known = frozenset(argument for name in called for argument in seen[name])
            for name in rule.same[column] if rule.same and called else ():
                if name != "*" and name not in known:
                    which = "no call" if tool == "*" else f"no call to {tool!r}"
                    yield f"a rule compares the argument {name!r}, which {which} has", name, known


def _report_name(what: str, name: str, known: Collection[str], real: Collection[str]) -> None:
    """Only a near miss is an error, because a recording does not list all tools."""
    if meant := [other for other in real if is_near_miss(name, other)]:
        raise ConfigError(
            f"{what}: did you mean {min(meant)!r}? If the name is right, pass absent=[{name!r}] "
            f"(to the command, --absent {name})"
        )
    nearest = difflib.get_close_matches(name, known, n=1)
    _logger.warning("%s%s", what, f": the nearest is {nearest[0]!r}" if nearest else "")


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
