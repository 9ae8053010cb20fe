"""Unix milliseconds, in which the core and the log keep time."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta

MILLISECOND = timedelta(milliseconds=1)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# A test sets this to move the time that rules, deadlines and the log see.
CLOCK: ContextVar[Callable[[], int] | None] = ContextVar("clock", default=None)


def now() -> int:
    clock = CLOCK.get()
    return clock() if clock else time.time_ns() // 1_000_000


def to_datetime(milliseconds: int) -> datetime:
    return _EPOCH + milliseconds * MILLISECOND


def to_milliseconds(moment: datetime) -> int:
    """A time without a zone is taken as UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // MILLISECOND
