"""The invariants by name, and the error that reports a broken one."""

EVENT_INVARIANTS = (
    "run-brackets",
    "turn-brackets",
    "message-brackets",
    "deltas-add-up",
    "tool-brackets",
    "results-in-call-order",
    "compaction-brackets",
    "retries-bounded",
)
INVARIANTS = (
    *EVENT_INVARIANTS,
    "approval-first",
    "at-most-once",
    "nothing-lost",
    "quiet-after-stop",
    "caps-hold",
    "stored-before-told",
    "valid-context",
    "always-ends",
    "rules-hold",
    "outcomes-true",
    "reserved-first",
)


class Violation(AssertionError):
    """`invariant` does not hold. `expected` says what should have happened."""

    def __init__(self, invariant: str, expected: str) -> None:
        super().__init__(invariant, expected)
        self.invariant = invariant
        self.expected = expected

    def __str__(self) -> str:
        return f"{self.invariant}: expected {self.expected}"


def expect(holds: object, invariant: str, expected: str) -> None:
    if not holds:
        raise Violation(invariant, expected)
