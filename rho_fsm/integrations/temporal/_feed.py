"""The numbered records from which clients learn what a session does.

They are in no history: a replay makes them again. So those from before a continue-as-new are read
from the workflow run that made them, bar a short tail that saves live clients the trip.
"""

import threading
import zlib
from typing import Any

from rho_fsm.integrations.temporal._wire import PIECE_BYTES, Json, encode

_TAIL_BYTES = 64 * 1024
_RUNS_REMEMBERED = 100  # Each of those remembers as many again.
_CLOSED_BYTES = 128 * 2**20

# Temporal replays a closed run for every query, so a worker keeps the feeds of the latest. Only
# queries read them. The checksum in the key tells a feed from one whose closing was rolled back.
_closed: dict[tuple[str, int], "Feed"] = {}
_closed_mutex = threading.Lock()


class Feed:
    def __init__(self, carried: Json) -> None:
        self._first: int = carried.get("first", 0)
        self._lines: list[str] = carried.get("lines", [])
        # Of earlier workflow runs: the first position, the run's id, the checksum.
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
        """A piece of the text from `skip` characters into a record, or else the run to ask."""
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
        """What the next workflow run's feed begins with."""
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
