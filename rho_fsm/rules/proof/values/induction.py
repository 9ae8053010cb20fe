"""Proves a claim for runs of any length, by an invariant that z3 finds and plain queries check."""

from collections.abc import Sequence

import z3

from rho_fsm.rules.proof.values.calls import Run
from rho_fsm.rules.proof.values.question import Question
from rho_fsm.rules.proof.values.step import Step
from rho_fsm.rules.proof.values.stores import Cell, Followed
from rho_fsm.rules.proof.values.symbols import BOOL, Symbols, Term, Truth, both, either


def is_impossible(formulas: Sequence[Truth], effort: int) -> bool:
    """`effort` is in z3's own steps, so that no verdict depends on how busy the machine is."""
    solver = z3.SimpleSolver()
    solver.set("rlimit", effort)
    solver.add(*formulas)
    return bool(solver.check() == z3.unsat)


class Induction:
    """Any one step, from any state of the registers that the breaking call will use."""

    def __init__(self, question: Question, effort: int) -> None:
        self._effort, fractional, known = effort, set[Cell](), -1
        while known < len(fractional):
            known, symbols = len(fractional), Symbols(flat=True)
            values = {slot: symbols.fresh() for slots in question.slots for slot in slots}
            followed = [[values[slot] for slot in slots] for slots in question.slots]
            self.run = Run(question, symbols, store := Followed(symbols, followed, fractional))
            self.step = step = Step(self.run, 1)
        breaches = []
        for call, breach in zip(step.calls, step.breaches, strict=True):
            # Each value is followed because the breaking call has it. The claim's come first.
            pinned: dict[int, Term] = {}
            for index, key in step.keys(call):
                pinned = dict(zip(question.slots[index], key, strict=True)) | pinned
            breaches.append(both(breach, *[values[slot] == each for slot, each in pinned.items()]))
        self._breach = both(either(*breaches), step.now == 0)
        self._goes_on = both(step.is_allowed, step.now <= 0)
        cells, kept = list(store.before), list(values.values())
        self._first = [*kept, *[store.before[each].sort().cast(0) for each in cells]]
        self._before = [*kept, *[store.before[each] for each in cells]]
        self._after = [*kept, *[store.after(each) for each in cells]]

    def is_impossible(self, *formulas: Truth) -> bool:
        symbols = self.run.symbols
        return is_impossible([*symbols.facts, *symbols.nonlinear, *formulas], self._effort)

    def proves(self) -> bool:
        if self.is_impossible(self._breach):
            return True
        if not self._before or (invariant := self._find_invariant()) is None:
            return False
        before, after, first = (
            invariant(each) for each in (self._before, self._after, self._first)
        )
        return (
            is_impossible([z3.Not(first)], self._effort)
            and self.is_impossible(before, self._goes_on, z3.Not(after))
            and self.is_impossible(before, self._breach)
        )

    def _find_invariant(self) -> Term:
        symbols = self.run.symbols
        holds = z3.Function("holds", *[each.sort() for each in self._before], BOOL)
        known = both(holds(*self._before), *symbols.facts)
        solver = z3.SolverFor("HORN")
        solver.set("rlimit", self._effort)
        solver.set("spacer.global", True)
        clauses = [
            holds(*self._first),
            z3.Implies(both(known, self._goes_on), holds(*self._after)),
            z3.Implies(both(known, self._breach), False),
        ]
        solver.add(*[z3.ForAll(symbols.variables, each) for each in clauses])
        try:
            if solver.check() != z3.sat:
                return None
        except z3.Z3Exception:  # It has run out of steps.
            return None
        found = solver.model().eval(holds(*self._before))
        return lambda state: z3.substitute(found, *zip(self._before, state, strict=True))
