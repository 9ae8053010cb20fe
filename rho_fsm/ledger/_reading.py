"""How an agent reads a call: which keys its tools make of it, and which amounts its rules find.

A tally is for one way of reading. So once a tool normalises a key, or an `of=` function's helper
changes, the rule has a new tally, and the recorded calls are read again for that one.
"""

import logging
from collections.abc import Mapping, Sequence

from rho_fsm.base.replace import replace
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._fingerprint import fingerprint
from rho_fsm.ledger._tallies import Tally, tally_for
from rho_fsm.rules.binding import RuledTool
from rho_fsm.rules.engine import Attempt, Memory, Rulebook
from rho_fsm.rules.evaluator import Evaluator
from rho_fsm.rules.rereading import reread, without_less
from rho_fsm.rules.rule import ANY, Rule

_log = logging.getLogger("rho_fsm")
_UNMEASURED = (
    '"%s" cannot work out the amount of an earlier call to %s, in session %s. If that took effect, '
    "it leaves no room under its key until it leaves the window or is pruned"
)


class UncountableError(Exception):
    pass


class SharedRules:
    """An agent's shared rules, with the tally of each. `known` is for `fingerprint`."""

    def __init__(
        self,
        rules: Sequence[Rule],
        tools: Mapping[str, RuledTool] | None = None,
        known: dict[str, str] | None = None,
    ) -> None:
        self.tools, self._known = tools or {}, {} if known is None else known
        self._of_arguments: dict[str, dict[str, str]] = {}
        shared = [rule for rule in rules if rule.scope == "shared"]
        # Other facts belong to the session that made the call, or to that moment.
        self._of_amounts = {
            function.digest: fingerprint(function.run, self._known)
            for function in (rule.amount_by for rule in shared)
            if function and all(fact.kind in ("label", "now") for fact in function.facts)
        }
        self.tallied = [(rule, self._tally(rule)) for rule in shared]

    def readers(self, tool: str) -> dict[str, str]:
        """What stands behind the keys and amounts of a call that this agent makes."""
        return self._argument_readers(tool) | self._of_amounts

    def reread(self, rule: Rule, tally: Tally, now: int, booking: Booking) -> Attempt:
        """A recorded call, as this agent reads it. What it cannot read stays as it was."""
        call, readers = booking.call, self._argument_readers(booking.call.name)
        sources, arguments = call.written or call.arguments, call.arguments
        if changed := [name for name in readers if booking.readers.get(name) != readers[name]]:
            sources, arguments = reread(self.tools[call.name], call, changed)
        evaluator = Evaluator(Rulebook([rule], booking.labels), self.tools)
        again = Attempt(call.id, call.name, arguments, sources)
        if rule.amount_by and rule.amount_by.digest in self._of_amounts:
            again = evaluator.measured(again, Memory(), booking.started)
        amounts = call.amounts | again.amounts
        if rule.amount_by and rule.amount_by.digest not in amounts:
            _log.warning(_UNMEASURED, rule.name, call.name, booking.session_id)
        arguments = without_less([rule], call.arguments, arguments)
        if any(arguments[name] != value for name, value in call.arguments.items()):
            amounts |= {key: max(old, amounts[key]) for key, old in call.amounts.items()}
        again = Attempt(call.id, call.name, arguments, call.written, amounts)
        self._check_key(rule, tally, now, replace(booking, call=again))
        return again

    def _check_key(self, rule: Rule, tally: Tally, now: int, booking: Booking) -> None:
        """After a renaming, a call that still counts would otherwise count under no key."""
        name, ending = booking.call.name, booking.ending
        column, tool = rule.column(name), self.tools.get(name)
        if column is None or rule.only_unlocks(column):
            return
        if ending and ending.outcome == "no_effect" and column not in rule.reading:
            return
        if ending and rule.within and ending.at <= now - rule.within:
            return
        needed = {*rule.labels, *(tool.spec.parameters.get("required", ()) if tool else ())}
        if lacks := needed.intersection(tally.lacking(booking)):
            raise UncountableError(
                f'"{rule.name}" needs {min(lacks)!r}, which the call to {name} in session '
                f"{booking.session_id} lacks. Give it one with Ledger.rewrite, or prune it"
            )

    def _tally(self, rule: Rule) -> Tally:
        function = rule.amount_by
        measured = (
            {rule.of, *(each.name for each in function.parameters)} if function else {rule.of}
        )
        readers = {
            ANY: {d: r for d, r in self._of_amounts.items() if function and d == function.digest}
        }
        for tool in self.tools:
            if (column := rule.column(tool)) is not None:
                names = {*measured, *(rule.same[column] if rule.same else ())}
                found = self._argument_readers(tool)
                readers[tool] = {n: r for n, r in found.items() if n in names or ANY in names}
        return tally_for(rule, {tool: found for tool, found in readers.items() if found})

    def _argument_readers(self, name: str) -> dict[str, str]:
        """By argument. A text that the tool receives as it was written needs none."""
        if name not in self._of_arguments and (tool := self.tools.get(name)):
            declared = tool.spec.parameters.get("properties", {})
            kinds = {
                argument: (schema.get("type"), schema.get("default"))
                for argument, schema in declared.items()
                if isinstance(schema, dict)
            }
            for field in getattr(tool, "takes", ()):
                if field.name in kinds and field.hint not in (str, int, float, bool):
                    kinds[field.name] = field.hint, kinds[field.name][1]
            self._of_arguments[name] = {
                argument: fingerprint(kind, self._known)
                for argument, kind in kinds.items()
                if kind != ("string", None)
            }
        return self._of_arguments.get(name, {})
