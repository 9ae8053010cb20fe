"""The numbered records from which clients learn what a session does.

They are in no history: a replay makes them again. So those from before a continue-as-new are read
from the workflow run that made them, bar a short tail that saves live clients the trip.
"""

from typing import Any

from rho_fsm.integrations.temporal._wire import PIECE_BYTES, Json, encode

_TAIL_BYTES = 64 * 1024
_RUNS_REMEMBERED = 100  # Each of those remembers as many again.


class Feed:
    def __init__(self, carried: Json) -> None:
        self._first: int = carried.get("first", 0)
        self._lines: list[str] = carried.get("lines", [])
        self._earlier: list[tuple[int, str]] = carried.get("earlier", [])  # First position, run.
        self.size = 0  # Of the records that this workflow run made.

    @property
    def end(self) -> int:
        return self._first + len(self._lines)

    def add(self, kind: str, value: Any) -> None:
        self._lines.append(line := encode([kind, value]) + "\n")
        self.size += len(line)

    def read(self, position: int, skip: int) -> tuple[Json, str]:
        """A piece of the text from `skip` characters into a record, or else the run to ask."""
        if position < self._first:
            holders = [run for first, run in self._earlier if first <= position]
            return {"ask": holders[-1] if holders else self._earlier[0][1]}, ""
        pieces, room = [], PIECE_BYTES
        for index in range(position - self._first, len(self._lines)):
            pieces.append(piece := self._lines[index][skip : skip + room])
            skip, room = 0, room - len(piece)
            if not room:
                break
        return {}, "".join(pieces)

    def carry(self, run_id: str) -> Json:
        start, size = len(self._lines), 0
        while start and (size := size + len(self._lines[start - 1])) <= _TAIL_BYTES:
            start -= 1
        earlier = [*self._earlier, (self._first, run_id)][-_RUNS_REMEMBERED:]
        return {"first": self._first + start, "lines": self._lines[start:], "earlier": earlier}
