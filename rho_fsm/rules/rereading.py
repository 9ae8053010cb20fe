"""Reading an earlier call as its tool would now, which may normalise a key that it once did not."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeAlias

from rho_fsm.base.text import plain
from rho_fsm.rules.amounts import exact
from rho_fsm.rules.binding import RuledTool
from rho_fsm.rules.engine import Attempt
from rho_fsm.rules.rule import Rule

_Arguments: TypeAlias = dict[str, Any]


def reread(tool: RuledTool, call: Attempt, names: Iterable[str]) -> tuple[_Arguments, _Arguments]:
    """The call's arguments as written and as received, with those of `names` read again.

    Each is read by itself, and stays as it was if the tool no longer takes it.
    """
    written, received = call.written or call.arguments, call.arguments
    for name in names:
        with suppress(Exception):
            source, value = _reread(tool, name, call)
            written, received = written | source, received | value
    return written, received


def without_less(rules: Iterable[Rule], then: _Arguments, now: _Arguments) -> _Arguments:
    """A validator that is new does not make less of an amount that the tool was given then."""
    for name in filter(None, (rule.of for rule in rules)):
        if (exact(then.get(name)) or 0) > (exact(now.get(name)) or 0):
            now = now | {name: then[name]}
    return now


def _reread(tool: RuledTool, name: str, call: Attempt) -> tuple[_Arguments, _Arguments]:
    """A value stays if the tool still makes it from what was written. Otherwise the value says best
    what the call did, unless the tool would change it again and again, as by adding a prefix.
    """

    def read(arguments: _Arguments) -> tuple[_Arguments, _Arguments]:
        source = {name: arguments[name]} if name in arguments else {}
        return source, {name: plain(tool.received(plain(source)))[name]}

    written = call.arguments if call.written is None else call.written
    with suppress(Exception):
        if (found := read(written))[1][name] == call.arguments[name]:
            return found
    with suppress(Exception):
        source, once = read(call.arguments)
        if read(once)[1] == once:
            return source, once
    return read(written)
