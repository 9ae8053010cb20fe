"""What the model of one session has learnt, and the arguments that it would try because of that."""

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rho_fsm import events
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import AssistantMessage
from rho_fsm.outcomes import Cause, Outcome
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.testing._arguments import Options, Supplied, chosen, options_for
from rho_fsm.testing._clues import Clue, RuleClues, clues_in_data, clues_in_text, ranked
from rho_fsm.testing._members import Member, Placed, Via

REJECTIONS = ("failed", "raised", "blocked")  # The causes that no rule could have foreseen.

_MOST_CANDIDATES = 40
_OF_ANOTHER_SESSION = 0.05  # Its values come last, but they do come: they are somebody else's.


class Made(NamedTuple):
    """A call that has ended, with its arguments as the model wrote them."""

    path: Via
    arguments: dict[str, Any]
    outcome: Outcome | None
    cause: Cause | None

    @property
    def failed(self) -> bool:
        """Whether it is the call that was at fault, and not the moment."""
        return self.outcome != "took_effect" and self.cause not in ("cancelled", "interrupted")


class Knowledge:
    """It is shared by the session's agent and its sub-agents, and outlasts their processes."""

    def __init__(self, supplied: Supplied, prompt: str, company: list["Knowledge"]) -> None:
        """`company` has the knowledge of each of the ordeal's sessions."""
        self.supplied, self._company = supplied, company
        self.made: list[Made] = []
        self._clues = clues_in_text(prompt, "prompt")  # The newest first.
        self._from_rules: RuleClues | None = None
        self._written: dict[tuple[str, str], dict[str, Any]] = {}

    def on_event(self, member: Member, event: events.Event) -> Made | None:
        """Returns the call that the event ends, if any."""
        session = member.driver.session_id
        match event:
            case events.MessageEnd(MessageEntry(message=AssistantMessage() as reply)):
                self._written |= {(session, call.id): call.arguments for call in reply.calls}
                self.made += [
                    Made((*member.via, call.name), call.arguments, call.outcome, "returned")
                    for call in reply.hosted_calls
                ]
            case events.ToolExecutionEnd():
                arguments = self._written.get((session, event.id), {})
                made = Made((*member.via, event.name), arguments, event.outcome, event.cause)
                self.made.append(made)
                if not event.is_error:
                    self._clues[:0] = clues_in_text(event.text, event.name)
                return made
        return None

    def last_use(self, path: Via) -> dict[str, Any] | None:
        """The arguments of the tool's last call that took effect."""
        uses = (m for m in reversed(self.made) if m.path == path and m.outcome == "took_effect")
        return next((each.arguments for each in uses), None)

    def options(self, placed: Placed) -> Options:
        """The values for each argument. Those with which calls have only failed move back."""
        if self._from_rules is None:
            self._from_rules = RuleClues(placed.owner.all_rules())
            self._clues += clues_in_data(placed.owner.lineage[-1].driver.adapters.labels)
        compared, clues = self._from_rules.compared, [*self._clues, *self._from_rules.clues]
        clues += self._of_others()

        def suggest(name: str, own: list[Any], fits: Callable[[Any], bool]) -> list[Any]:
            names = {name, *compared.get(name, ())}
            given = [(m.arguments[n], m.cause) for m in self.made for n in names & {*m.arguments}]

            def failures(value: Any) -> int:
                causes = [cause for each, cause in given if each in (value, [value])]
                return 0 if "returned" in causes else sum(each in REJECTIONS for each in causes)

            fitting = (clue for clue in clues if fits(clue.value))
            return ranked(name, own, fitting, compared.get(name, ()), failures)

        return options_for(placed.tool.spec, self.supplied, placed.tool, suggest)

    def candidates(
        self, placed: Placed, fixed: dict[str, Any], seed: int
    ) -> Iterator[dict[str, Any]]:
        """Valid arguments that include those of `fixed` which the tool has, the likeliest first."""
        options = self.options(placed)
        options |= {name: [value] for name, value in fixed.items() if name in options}
        seen: list[dict[str, Any]] = []
        for choices in _choices([len(each) for each in options.values()], seed):
            if (arguments := chosen(options, choices)) not in seen:
                seen.append(arguments)
                if not problem_with(placed.tool, arguments):
                    yield arguments

    def _of_others(self) -> Iterator[Clue]:
        for other in self._company:
            if other is not self:
                yield from (clue._replace(weight=_OF_ANOTHER_SESSION) for clue in other._clues)


def _choices(counts: list[int], seed: int) -> Iterator[list[int]]:
    """Places in lists of these lengths. They lean to the front, and seed 0 starts at the front."""
    rng, front = random.Random(seed), [0] * len(counts)

    def leaning(chance_of_next: float) -> list[int]:
        return [next((at for at in range(n) if rng.random() > chance_of_next), 0) for n in counts]

    if seed:
        yield leaning(0.3)
    yield front
    for place in range(1, max(counts, default=0)):
        for at, count in enumerate(counts):
            if place < count:
                yield [*front[:at], place, *front[at + 1 :]]
    for _ in range(_MOST_CANDIDATES):
        yield leaning(0.6)
