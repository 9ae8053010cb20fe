"""Which tools and rules some ordeals reached, so that no test passes for want of trying."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping

from attrs import define, field


class UnreachedWarning(UserWarning):
    """A test's ordeals have ended without reaching some tools or rules."""


@define
class Reach:
    """Counts the ordeals in which each tool took effect, and in which each rule stopped a call.

    A rule also counts when it has a person asked, or keeps a run from ending. A sub-agent's tool is
    named like `helper/refund`.
    """

    ordeals: int = 0
    tools: Counter[str] = field(factory=Counter)
    rules: Counter[str] = field(factory=Counter)

    @property
    def missed(self) -> list[str]:
        """The tools, and then the rules, that no ordeal reached."""
        return [*_zeros(self.tools), *_zeros(self.rules)]

    def add(self, other: "Reach") -> None:
        self.ordeals += other.ordeals
        self.tools.update(other.tools)
        self.rules.update(other.rules)

    def __str__(self) -> str:
        lines = [f"Of {self.ordeals} ordeals:"]
        for counts, verb in ((self.tools, "took effect"), (self.rules, "stood in the way")):
            lines += [f"{n:>6} {verb}: {name}" for name, n in counts.most_common()]
        return "\n".join(lines)


class Tally:
    """Adds up a strategy's ordeals for each test that uses it, and warns as the test ends.

    Hypothesis has no hook for the end of a test, so this counts up to the number of examples.
    """

    def __init__(self) -> None:
        self._by_test: dict[tuple[object, ...], tuple[Reach, set[str]]] = {}

    def add(self, one: Reach, ordeal: object) -> None:
        import hypothesis  # `Reach` can be had without it.

        if not hypothesis.currently_in_test_context():
            return
        examples = hypothesis.settings().max_examples
        test = (os.environ.get("PYTEST_CURRENT_TEST"), examples, *one.tools, *one.rules)
        total, earlier = self._by_test.setdefault(test, (Reach(), set()))
        if total.ordeals < examples:
            total.add(one)
            earlier.discard(repr(ordeal))
        if total.ordeals < examples:
            earlier.add(repr(ordeal))
            return
        try:
            if total.missed:
                warnings.warn(_complaint(total), UnreachedWarning, stacklevel=3)
        except UnreachedWarning:
            # Warnings are errors. Hypothesis repeats examples, and each must end as it did before.
            if repr(ordeal) not in earlier:
                raise
        else:
            del self._by_test[test]


def _complaint(reach: Reach) -> str:
    lines = [f"In {reach.ordeals} ordeals, this test never reached:"]
    lines += [f"  the tool {name}, which never took effect" for name in _zeros(reach.tools)]
    lines += [f'  the rule "{name}", which never stood in the way' for name in _zeros(reach.rules)]
    advice = "Supply values with ordeals(arguments=...), or judge it with ordeals(reach=Reach())."
    return "\n".join([*lines, advice])


def _zeros(counts: Mapping[str, int]) -> Iterable[str]:
    return [name for name, count in counts.items() if not count]
