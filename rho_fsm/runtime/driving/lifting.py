"""A sub-agent's calls reach the ledger through the root, so the root takes on its shared rules."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rho_fsm.errors import ConfigError
from rho_fsm.rules.binding import labels_read
from rho_fsm.rules.rule import Label, Rule

if TYPE_CHECKING:
    from rho_fsm.ledger import Ledger


class Sharing(NamedTuple):
    """An agent's ledger and shared rules, with the labels and `deps` that those rules are given."""

    ledger: "Ledger | None" = None
    rules: tuple[Rule, ...] = ()
    labels: Mapping[str, Label] = {}
    deps: Any = None
    given: Mapping[str, Label] = {}  # Where one agent serves many sessions, this session's labels.


def lifted(root: Sharing, children: Iterable[tuple[str, Sharing]]) -> Sharing:
    """`root` with all that its sub-agents, by name, are held to."""
    for name, child in children:
        if child.ledger is None:
            continue
        agent, labels = f"the sub-agent {name!r}", dict(root.labels)
        if root.ledger not in (None, child.ledger):
            raise ConfigError(
                f"{agent} has another ledger than its parent, through which its calls are "
                "recorded: pass the same ledger= to both"
            )
        new = [rule for rule in child.rules if rule not in root.rules]
        for rule in child.rules:
            its = f'the shared rule "{rule.name}" of {agent}'
            for label in labels_read(rule):
                if labels.setdefault(label, child.labels[label]) != child.labels[label]:
                    raise ConfigError(
                        f"{its} reads the label {label!r}, for which its parent has another "
                        f"value: pass labels={{{label!r}: {labels[label]!r}}} to both"
                    )
            kinds = {fact.kind for fact in rule.facts}
            if "deps" in kinds and child.deps is not None and child.deps is not root.deps:
                raise ConfigError(f"its parent judges {its}: pass the same deps= to both")
            if "said" in kinds and rule in new:
                raise ConfigError(
                    f"its parent judges {its}, and SAID is then what the user said to the parent. "
                    "If that is meant, add the rule to the parent's rules=[...]"
                )
        # A rule that is added later may read any of them in the calls that are recorded now.
        labels = {**child.labels, **labels}
        root = Sharing(child.ledger, (*root.rules, *new), labels, root.deps)
    return root


def check_upheld(root: Sharing, name: str, child: Sharing) -> None:
    """For a sub-agent that the root did not have among its tools when it was built."""
    needed = lifted(root, [(name, child)])
    if (needed.ledger, needed.rules) != (root.ledger, root.rules):
        raise ConfigError(
            f"the sub-agent {name!r} has a ledger or shared rules that its parent lacks: build the "
            "parent with it in tools=[...], or with the same ledger= and shared rules=[...]"
        )
