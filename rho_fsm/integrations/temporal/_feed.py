"""The numbered records from which clients learn what a session does.

The records are not stored in the history, because a replay recreates them. Records from before a
continue-as-new are therefore read from the workflow run that made them. Only a short tail is
carried over, so that clients that are up to date need not query the earlier run.
"""

import threading
import zlib
from typing import Any

from rho_fsm.integrations.temporal._wire import PIECE_BYTES, Json, encode

_TAIL_BYTES = 64 * 1024
_RUNS_REMEMBERED = 100  # Each remembered run in turn remembers this many earlier runs.
_CLOSED_BYTES = 128 * 2**20

# Temporal replays a closed run for every query, so a worker caches the feeds of recently closed
# runs. Only queries read this cache. The checksum in the key distinguishes a feed from one whose
# closing was rolled back.
_closed: dict[tuple[str, int], "Feed"] = {}
_closed_mutex = threading.Lock()


class Feed:
    def __init__(self, carried: Json) -> None:
        self._first: int = carried.get("first", 0)
        self._lines: list[str] = carried.get("lines", [])
        # For each earlier workflow run: its first position, its id and its checksum.
        self._earlier: list[tuple[int, str, int]] = carried.get("earlier", [])
        self._checksum = 0
        self.size = sum(map(len, self._lines))

    @property
    def end(self) -> int:
        return self._first + len(self._lines)

    def add(self, kind: str, value: Any) -> None:
        self._lines.append(line := encode([kind, value]) + "\n")
        self._checksum = zlib.crc32(line.encode(), self._checksum)
        self.size += len(line)

    def read(self, position: int, skip: int) -> tuple[Json, str]:
        """One page of the feed, starting `skip` characters into the record at `position`.

        If an earlier run holds the record and is not cached, this returns that run's id instead.
        """
        if position < self._first:
            holders = [each for each in self._earlier if each[0] <= position]
            _, run_id, checksum = holders[-1] if holders else self._earlier[0]
            kept = _closed.get((run_id, checksum))
            return kept.read(position, skip) if kept else ({"ask": run_id}, "")
        pieces, room = [], PIECE_BYTES
        for index in range(position - self._first, len(self._lines)):
            pieces.append(piece := self._lines[index][skip : skip + room])
            skip, room = 0, room - len(piece)
            if not room:
                break
        return {}, "".join(pieces)

    def close(self, run_id: str) -> Json:
        """Cache this feed, and return the data with which the next workflow run's feed starts."""
        with _closed_mutex:
            _closed.pop((run_id, self._checksum), None)
            size = self.size + sum(feed.size for feed in _closed.values())
            while _closed and size > _CLOSED_BYTES:
                size -= _closed.pop(next(iter(_closed))).size
            _closed[run_id, self._checksum] = self
        start, size = len(self._lines), 0
        while start and (size := size + len(self._lines[start - 1])) <= _TAIL_BYTES:
            start -= 1
        earlier = [*self._earlier, (self._first, run_id, self._checksum)][-_RUNS_REMEMBERED:]
        return {"first": self._first + start, "lines": self._lines[start:], "earlier": earlier}
