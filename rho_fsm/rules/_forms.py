"""The four short forms of a rule. Each becomes a table of states."""

from collections.abc import Sequence

from rho_fsm import limits
from rho_fsm.core import Rule
from rho_fsm.errors import ConfigError
from rho_fsm.rules._options import Otherwise, Same, Scope, Tools, in_words, make_rule, tool_names


def requires(
    tools: Tools,
    after: Tools,
    *,
    same: Same = None,
    scope: Scope = "session",
    otherwise: Otherwise = "refuse",
    name: str | None = None,
) -> Rule:
    """`tools` may run only once one of `after` has taken effect."""
    guarded, first = tool_names(tools, "tools"), tool_names(after, "after")
    _refuse_keys_by_tool(same, guarded, first)

    def target(state: int, tool: str) -> int | None:
        if state == 0 and tool in guarded:
            return None
        return 1 if tool in first else state

    return make_rule(
        f"{in_words(guarded, others=True)} only after {in_words(first, others=True)}",
        ("locked", "unlocked"),
        (*guarded, *first),
        target,
        same=same,
        scope=scope,
        otherwise=otherwise,
        name=name,
    )


def never(
    tools: Tools,
    after: Tools,
    *,
    same: Same = None,
    scope: Scope = "session",
    otherwise: Otherwise = "refuse",
    name: str | None = None,
) -> Rule:
    """`tools` may not run once one of `after` may have taken effect."""
    guarded, first = tool_names(tools, "tools"), tool_names(after, "after")
    _refuse_keys_by_tool(same, guarded, first)

    def target(state: int, tool: str) -> int | None:
        if state == 1 and tool in guarded:
            return None
        return 1 if tool in first else state

    return make_rule(
        f"never {in_words(guarded, others=True)} after {in_words(first, others=True)}",
        ("allowed", "forbidden"),
        (*guarded, *first),
        target,
        same=same,
        scope=scope,
        otherwise=otherwise,
        name=name,
    )


def at_most(
    count: int,
    tools: Tools,
    *,
    same: Same = None,
    scope: Scope = "session",
    otherwise: Otherwise = "refuse",
    name: str | None = None,
) -> Rule:
    """`tools` may take effect at most `count` times in total."""
    if type(count) is not int or not 0 <= count <= limits.RULE_COUNT:
        raise ConfigError(
            f"at_most takes a whole number from 0 to {limits.RULE_COUNT:,} first, not {count!r}"
        )
    counted = tool_names(tools, "tools")
    times = {1: "once", 2: "twice"}.get(count, f"{count} times")
    return make_rule(
        f"{in_words(counted, others=len(counted) > 1)} at most {times}",
        [f"{used} used" for used in range(count + 1)],
        counted,
        lambda state, tool: state + 1 if state < count else None,
        same=same,
        scope=scope,
        otherwise=otherwise,
        name=name,
    )


def must(
    tools: Tools,
    after: Tools | None = None,
    *,
    same: Same = None,
    scope: Scope = "session",
    otherwise: Otherwise = "refuse",
    name: str | None = None,
) -> Rule:
    """One of `tools` must take effect before the run is done.

    With `after`, that is required again after each call to one of those tools. Otherwise once is
    enough.
    """
    owed, causes = tool_names(tools, "tools"), () if after is None else tool_names(after, "after")
    if otherwise == "ask":
        raise ConfigError("must refuses no call, so there is nothing to ask about: drop otherwise=")
    if same is not None and not causes:
        raise ConfigError("must needs after= to use same=, since those calls give it the values")
    _refuse_keys_by_tool(same, owed, causes)
    states = ("settled", "owed") if causes else ("owed", "settled")
    when = f"after {in_words(causes, others=True)}" if causes else "before the run is done"
    return make_rule(
        f"must call {in_words(owed, others=bool(causes))} {when}",
        states,
        (*owed, *causes),
        lambda state, tool: states.index("owed" if tool in causes else "settled"),
        may_end_in=[states.index("settled")],
        same=same,
        scope=scope,
        otherwise=otherwise,
        name=name,
    )


def _refuse_keys_by_tool(same: Same, tools: Sequence[str], after: Sequence[str]) -> None:
    if same == "*" and after and set(tools).isdisjoint(after):
        raise ConfigError(
            'same="*" keeps each tool apart, so one tool could never affect another: '
            "name the arguments to compare"
        )
