"""A tally is the ledger's index of the calls for one shape of rule.

The shape leaves out what only a verdict needs: the name, the limit, the window's length and the
conditions. It is stored, so every process keeps every tally up to date, whatever its own rules.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import Transaction, as_text
from rho_fsm.rules.engine import Rulebook
from rho_fsm.rules.rule import ANY, Function, Rule

ID_LENGTH = 16
_ANY_WINDOW = 2**59


class Tally(NamedTuple):
    id: str
    shape: str
    rule: Rule  # It has the shape, and nothing else.
    book: Rulebook
    # For each tool, and for "*", the `readers` of a booking whose keys and amount it can take.
    readers: dict[str, dict[str, str]]
    # The position of the last call that it has counted. None if it counts each call as it comes.
    counted_to: int | None = None

    def reads_alike(self, booking: Booking) -> bool:
        if self.lacking(booking):
            return False
        if not self.readers:
            return True
        wanted = self.readers.get(booking.call.name, {}) | self.readers.get(ANY, {})
        return wanted.items() <= booking.readers.items()

    def lacking(self, booking: Booking) -> list[str]:
        """The arguments and labels of the rule's key that the call does not have."""
        rule, call = self.rule, booking.call
        if (column := rule.column(call.name)) is None:
            return []
        names = rule.same[column] if rule.same and rule.tools[column] != ANY else ()
        lacks = [name for name in names if name not in call.arguments and name != ANY]
        if lacks and (column in rule.undoing or rule.only_unlocks(column)):
            lacks = []
        return lacks + [name for name in rule.labels if name not in booking.labels]

    def has_counted(self, booking: Booking) -> bool:
        if self.counted_to is None:
            return True
        return booking.position is not None and booking.position <= self.counted_to


def tally_for(rule: Rule, readers: dict[str, dict[str, str]]) -> Tally:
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
        "readers": readers,
    }
    return _tally(json.dumps(shape, sort_keys=True, separators=(",", ":")))


@lru_cache(maxsize=16)
def tallies_in(text: str) -> Mapping[str, Tally]:
    tallies = [_tally(*each) for each in json.loads(text)]
    return {tally.id: tally for tally in tallies}


def save_tallies(transaction: Transaction, tallies: Iterable[Tally]) -> None:
    """In the mode "alone"."""
    text = as_text([(tally.shape, tally.counted_to) for tally in tallies])
    transaction.write("UPDATE rho_fsm_ledger SET tallies = ?", text)


@lru_cache(maxsize=1024)
def _tally(shape: str, counted_to: int | None = None) -> Tally:
    data, tally_id = json.loads(shape), hashlib.sha256(shape.encode()).hexdigest()[:ID_LENGTH]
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
    return Tally(tally_id, shape, rule, Rulebook([rule], shared=True), data["readers"], counted_to)
