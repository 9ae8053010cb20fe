"""Giving a ledger the calls that a session made without it, so that shared rules count those too.

Such a call was made before there was a ledger, under one that has been lost or replaced, or to a
read-only tool that no shared rule named then.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from attrs import frozen

from rho_fsm.entries import Entry, last_reply_at
from rho_fsm.formats import records
from rho_fsm.ledger._book import Book
from rho_fsm.ledger._late import LateCall
from rho_fsm.rules.engine import Rulebook
from rho_fsm.rules.rule import FINAL_RESULT, Label
from rho_fsm.runtime.driving.logged_calls import LoggedCall, logged_calls
from rho_fsm.tools import Tool

_MOST_SESSIONS = 2_000  # That a process remembers having filled from.


class _Filled(NamedTuple):
    """The ledger was seen to have all of a session's calls before one of its entries."""

    at: int
    entry: tuple[str, int]  # Its id and time.
    terms: object  # What decided which reads to leave out.
    last: list[LateCall]  # If the ledger loses this call, it has been replaced or restored.


@frozen
class Filler:
    book: Book
    rules: Rulebook
    labels: Mapping[str, Label]
    tools: Callable[[], Mapping[str, Tool]]

    def has_filled(self, session_id: str) -> bool:
        return session_id in self.book.filled

    def fill(self, session_id: str, log: Sequence[Entry], in_full: bool = False) -> int:
        """Returns the number of calls that it added. It blocks.

        Only `in_full` adds imported calls. A host may import its own history for each request, and
        the ledger has those calls already.
        """
        harmless = {name for name, tool in self.tools().items() if tool.read_only}
        terms = harmless, [rule.tools for rule in self.rules.rules if rule.scope == "shared"]

        def counts(logged: LoggedCall) -> bool:
            start, name, ending = logged.start, logged.call.name, logged.ending
            if name == FINAL_RESULT:
                return False
            if (name in harmless or (start and start.read_only)) and not self.rules.shares(name):
                return False
            return bool(start or (in_full and ending and ending.outcome == "took_effect"))

        def calls_from(first: int, labels: dict[str, Label]) -> list[LateCall]:
            counted = filter(counts, logged_calls(log[first:]))
            return [each.as_late(session_id, log[0].timestamp, labels) for each in counted]

        known: _Filled | None = self.book.filled.pop(session_id, None)
        calls, added = None, 0
        if known and not in_full and (known.terms, known.entry) == (terms, _mark(log, known.at)):
            calls = [*known.last, *calls_from(known.at, {})]
        if calls is None or self.book.lacks(calls):
            calls = calls_from(0, {**self.labels, **records.labels_in(log)})
            added = sum(map(self.book.add, self.book.lacks(calls)))
        at, last = last_reply_at(log) or 0, [each.without_values() for each in calls[-1:]]
        self.book.filled[session_id] = _Filled(at, _mark(log, at), terms, last)
        if len(self.book.filled) > _MOST_SESSIONS:
            with suppress(KeyError):  # Another thread may get there first.
                self.book.filled.popitem(last=False)
        return added


def _mark(log: Sequence[Entry], at: int) -> tuple[str, int]:
    return (log[at].id, log[at].timestamp) if at < len(log) else ("", 0)
