"""A tally is the ledger's index of the calls for one shape of rule.

The shape leaves out what only a verdict needs: the name, the limit, the window's length and the
conditions. It is stored, so every process keeps every tally up to date, whatever its own rules.
"""

import hashlib
import json
from functools import lru_cache
from typing import Final, NamedTuple

from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import Query, Row, as_text
from rho_fsm.rules.engine import Rulebook
from rho_fsm.rules.rule import Function, Rule

READ_TALLIES: Final[Query] = "SELECT shape, counted_to FROM rho_fsm_ledger_tallies", ()
_ANY_WINDOW = 2**59


class Tally(NamedTuple):
    id: str
    shape: str
    book: Rulebook  # It has the shape as its one rule.
    remeasures: bool  # An agent with the rule can work out the amount of another agent's call.
    # The position of the last call that it has counted. None if it counts each call as it comes.
    counted_to: int | None = None

    @property
    def rule(self) -> Rule:
        return self.book.rules[0]

    def has_counted(self, booking: Booking) -> bool:
        if self.counted_to is None:
            return True
        return booking.position is not None and booking.position <= self.counted_to


def tally_for(rule: Rule) -> Tally:
    function = rule.amount_by
    shape = {
        "form": rule.form,
        "tools": rule.tools,
        "same": rule.same,
        "labels": rule.labels,
        "windowed": bool(rule.within),
        "table": rule.table,
        "may_end_in": sorted(rule.may_end_in),
        "undoing": sorted(rule.undoing),
        "reading": sorted(rule.reading),
        "of": rule.of,
        "amount_by": function and function.digest,
        # Other facts belong to the session that made the call, or to that moment.
        "remeasures": bool(function and all(f.kind in ("label", "now") for f in function.facts)),
    }
    return _tally(as_text(shape))


def tallies_in(rows: list[Row]) -> dict[str, Tally]:
    tallies = [_tally(*row) for row in rows]
    return {tally.id: tally for tally in tallies}


@lru_cache(maxsize=1024)
def _tally(shape: str, counted_to: int | None = None) -> Tally:
    data, tally_id = json.loads(shape), hashlib.sha256(shape.encode()).hexdigest()[:16]
    digest = data["amount_by"]
    rule = Rule(
        name=tally_id,
        scope="shared",
        form=data["form"],
        tools=tuple(data["tools"]),
        same=tuple(map(tuple, data["same"])),
        labels=tuple(data["labels"]),
        within=_ANY_WINDOW if data["windowed"] else None,
        states=tuple(map(str, range(len(data["table"])))),
        table=tuple(map(tuple, data["table"])),
        may_end_in=frozenset(data["may_end_in"]),
        undoing=frozenset(data["undoing"]),
        reading=frozenset(data["reading"]),
        of=data["of"],
        amount_by=digest and Function(id="", gives="amount", parameters=(), text="", digest=digest),
    )
    return Tally(tally_id, shape, Rulebook([rule], shared=True), data["remeasures"], counted_to)
