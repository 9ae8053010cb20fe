"""Giving a ledger the calls that a session made without it, so that shared rules count those too.

Such a call was made before there was a ledger, under one that has been lost or replaced, or to a
read-only tool that no shared rule named then.
"""

from collections.abc import Callable, Mapping, Sequence

from attrs import frozen

from rho_fsm.base.replace import replace
from rho_fsm.entries import Entry
from rho_fsm.formats import records
from rho_fsm.ledger._book import Book
from rho_fsm.ledger._calls import Sought, id_of
from rho_fsm.rules.engine import Rulebook
from rho_fsm.rules.rule import Label
from rho_fsm.runtime.driving.logged_calls import LoggedCall, logged_calls
from rho_fsm.tools import Tool


@frozen
class Filler:
    book: Book
    rules: Rulebook
    labels: Mapping[str, Label]
    tools: Callable[[], Mapping[str, Tool]]

    def fill(self, session_id: str, log: Sequence[Entry]) -> int:
        """Returns the number of calls that it added. It blocks."""
        witnesses = self._witnesses(log)
        if witnesses is not None and not any(self.book.lacks(witnesses)):
            return 0

        def ids(logged: LoggedCall) -> tuple[str, str]:
            return logged.ids(_reserver(logged) or session_id, log[0].timestamp)

        calls = self._to_record(log)
        lacks = self.book.lacks([(ids(each), each.ending) for each in calls])
        labels, added = {**self.labels, **records.labels_in(log)}, 0
        for logged in (each for each, is_lacking in zip(calls, lacks, strict=True) if is_lacking):
            booking = logged.booking(_reserver(logged) or session_id, labels)
            # A call of unknown outcome keeps the id by which its session will settle it.
            if not _reserver(logged) and booking.outcome != "unknown":
                booking = replace(booking, alias=ids(logged)[1])
            added += self.book.add(booking)
        return added

    def may_go_uncounted(self, log: Sequence[Entry]) -> bool:
        """Whether the log alone gives a reason to think that the ledger lacks a call."""
        return self._witnesses(log) is None and not all(map(_reserver, self._to_record(log)))

    def _witnesses(self, log: Sequence[Entry]) -> list[Sought] | None:
        """The calls whose presence shows that none is missing. None if all must be looked for.

        The session's calls were added, oldest first, before its last reservation was made.
        """
        acting = {name for name, tool in self.tools().items() if not tool.read_only}
        for rule in (each for each in self.rules.rules if each.scope == "shared"):
            if any(
                t not in acting and not rule.only_unlocks(at) for at, t in enumerate(rule.tools)
            ):
                return None  # It may be new, and count reads that nothing counted then.
        for start in records.starts_in(reversed(log)):
            if start.reserved_by:
                return [([id_of(start.reserved_by, start.call_id)], None)]
            if not start.read_only:
                return None
        return []

    def _to_record(self, log: Sequence[Entry]) -> list[LoggedCall]:
        """Imported calls have no start. They are left out, as each import would add them again."""
        harmless = {name for name, tool in self.tools().items() if tool.read_only}
        return [
            each
            for each in logged_calls(log)
            if each.start
            and (
                not (each.start.read_only or each.call.name in harmless)
                or self.rules.shares(each.call.name)
            )
        ]


def _reserver(logged: LoggedCall) -> str:
    return logged.start.reserved_by if logged.start else ""
