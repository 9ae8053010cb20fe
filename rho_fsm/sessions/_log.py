"""The entries that a store knows of, and the rule that makes them a tree."""

from collections.abc import Sequence

from rho_fsm.entries import Entry
from rho_fsm.errors import FormatError


class Log:
    """Ids are unique and a parent precedes its child, so every entry has a path to a root."""

    def __init__(self) -> None:
        self._by_id: dict[str, Entry] = {}
        self._snapshot: tuple[Entry, ...] = ()

    def __len__(self) -> int:
        return len(self._by_id)

    @property
    def entries(self) -> tuple[Entry, ...]:
        if len(self._snapshot) != len(self._by_id):
            self._snapshot = tuple(self._by_id.values())
        return self._snapshot

    def copy(self) -> "Log":
        twin = Log()
        twin._by_id, twin._snapshot = self._by_id.copy(), self.entries
        return twin

    def check(self, entries: Sequence[Entry]) -> None:
        new: set[str] = set()
        for entry in entries:
            parent = entry.parent_id
            if entry.id in self._by_id or entry.id in new:
                raise FormatError(f"the id {entry.id[:80]!r} belongs to an earlier entry")
            if parent is not None and parent not in self._by_id and parent not in new:
                raise FormatError(f"the parentId {parent[:80]!r} names no earlier entry")
            new.add(entry.id)

    def extend(self, entries: Sequence[Entry]) -> None:
        self.check(entries)
        for entry in entries:
            self._by_id[entry.id] = entry
