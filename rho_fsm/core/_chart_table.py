"""The lifecycle chart read into a table, which the explorer walks because that is much faster.

Real runs always use python-statemachine's engine. A test checks that both take the same steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from rho_fsm.core._draft import Draft
from rho_fsm.core._lifecycle import Lifecycle

Callback = Callable[[Draft], Any]


class _Row(NamedTuple):
    guards: list[Callback]
    actions: list[Callback]
    target: str
    entry_actions: list[Callback]


def _functions(specs: Any) -> list[Callback]:
    """The callbacks that the chart declares, without those that are looked up by convention."""
    return [spec.func.on_draft for spec in specs if not spec.is_convention]


def _rows(on_event: bool) -> dict[str, list[_Row]]:
    return {
        state.id: [
            _Row(_functions(each.cond), _functions(each.on), target.id, _functions(target.enter))
            for each in state.transitions
            for target in each.targets
            if bool(list(each.events)) == on_event
        ]
        for state in Lifecycle.states
    }


class TableChart:
    """A table-driven replacement for `Lifecycle`, whose only event is `advance`."""

    def __init__(self) -> None:
        self.model = Draft()
        self._on_event, self._eventless = _rows(on_event=True), _rows(on_event=False)

    def advance(self) -> None:
        if not self._take(self._on_event):
            raise ValueError(f"no transition on advance is enabled in {self.model.phase}")
        while self._take(self._eventless):
            pass

    def _take(self, table: dict[str, list[_Row]]) -> bool:
        draft = self.model
        for row in table[draft.phase or ""]:
            for guard in row.guards:
                if not guard(draft):
                    break
            else:
                for action in row.actions:
                    action(draft)
                draft.phase = row.target
                for action in row.entry_actions:
                    action(draft)
                return True
        return False
