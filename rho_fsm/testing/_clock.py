"""The time of day in an ordeal, which follows its virtual loop and can also jump ahead."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from rho_fsm.base import times
from rho_fsm.rules.rule import Rule
from rho_fsm.testing._story import Story

SECOND = 1000
_HOUR = 3600 * SECOND
_LONG_SPANS = (_HOUR, 25 * _HOUR, 32 * 24 * _HOUR, 367 * 24 * _HOUR)


def now() -> datetime:
    """The time that rules see, in UTC. An ordeal moves it, so a fake back end should use it too."""
    return times.to_datetime(times.now())


class Clock:
    """It starts at the present, because a test's data is often dated from that."""

    def __init__(self, story: Story) -> None:
        self._story = story
        self._origin = times.now()  # The time at which the loop's own clock read 0.
        self._loop: asyncio.AbstractEventLoop | None = None

    def __call__(self) -> int:
        return self._origin + (round(self._loop.time() * SECOND) if self._loop else 0)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        token = times.CLOCK.set(self)
        try:
            yield
        finally:
            times.CLOCK.reset(token)

    def follow(self, loop: asyncio.AbstractEventLoop) -> None:
        """Go on with the loop of a new process."""
        self._origin, self._loop = self(), loop

    def skip(self, milliseconds: int) -> None:
        self._origin += milliseconds
        self._story.tell(f"Time passes: {timedelta(seconds=round(milliseconds / SECOND))}.")


def spans_that_matter(rules: Sequence[Rule]) -> list[int]:
    """Jumps to just past, just short of and halfway through each window and deadline."""
    facts = [fact for rule in rules for fact in rule.facts]
    lengths = {each.within for each in (*rules, *facts)} | {rule.expires for rule in rules}
    spans = [
        span
        for length in sorted(filter(None, lengths))
        for span in (length + SECOND, length - SECOND, length // 2)
        if span > 0
    ]
    return [*spans, *_LONG_SPANS] if any(fact.kind == "now" for fact in facts) else spans
