"""Tells a fault that is new from one that a page merely posts again with its history.

A request that has a new fault beside a good message or answer is refused whole. One that repeats a
fault goes ahead without it. A refused request stores nothing, so refusals are kept in memory, and
only by the process that took the thread's latest message. Any other cannot tell, and goes ahead.
"""

from collections import deque

from starlette.exceptions import HTTPException

_MESSAGES, _FAULTS_EACH = 10_000, 100

_by_receipt: dict[str | None, deque[int]] = {}


class Refusals:
    """What was refused since the message that has this receipt."""

    def __init__(self, receipt: str | None) -> None:
        self._faults = _by_receipt.get(receipt)

    @property
    def are_known(self) -> bool:
        return self._faults is not None

    def is_new(self, part_id: str, refusal: HTTPException) -> bool:
        """Whether this is surely the first such refusal of a message or a call. It is noted."""
        fault = hash((part_id, str(refusal.detail)))
        if self._faults is None or fault in self._faults:
            return False
        self._faults.append(fault)
        return True

    def go_on_to(self, receipt: str, calls_wait: bool) -> None:
        """Begin on a new message. The page may still repost its answers to calls that wait."""
        if (faults := self._faults if calls_wait else deque(maxlen=_FAULTS_EACH)) is not None:
            _by_receipt[receipt] = faults
        if len(_by_receipt) > _MESSAGES:
            _by_receipt.pop(next(iter(_by_receipt)), None)
