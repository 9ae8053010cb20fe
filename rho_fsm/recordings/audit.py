"""`audit`, which finds breaches of rules in recorded conversations."""

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from rho_fsm.errors import ConfigError
from rho_fsm.recordings.breach import Breach
from rho_fsm.rules import Rule
from rho_fsm.rules.rule import Label

if TYPE_CHECKING:
    from rho_fsm.recordings.sources import Sources


def audit(
    rules: Iterable[Rule],
    source: "Sources",
    tools: Iterable[Any] = (),
    labels: Mapping[str, Label] | None = None,
    now: datetime | None = None,
    deps: Any = None,
    failed: Callable[[str], bool] | None = None,
    *,
    partial: bool = False,
    absent: Collection[str] = (),
) -> list[Breach]:
    """The breaches of the rules in what was recorded, conversation by conversation.

    Raises `FormatError` if a source cannot be read, and `ConfigError` if it cannot decide a rule.

    Args:
        rules: The rules, which need not be those that the agent ran with.
        source: A path, a binary file or a session's store, a conversation in memory, or a list of
            these. A file is a trace, a session, or another agent's saved messages or log.
        tools: They give arguments and results their types, as in an agent.
        labels: For a conversation that lacks one of these names.
        now: The time, for a source that has none.
        deps: What `rules.DEPS` stands for.
        failed: Says whether a result's text is a failure, for a form that does not mark them.
        partial: Whether a trace may end inside a line.
        absent: Names in the rules that are right, though they are near misses for those of calls.
    """
    # Imported late, because only an audit needs the readers.
    from rho_fsm.recordings.auditor import Auditor
    from rho_fsm.recordings.near_miss import NamesInUse
    from rho_fsm.recordings.replay import setting_of
    from rho_fsm.recordings.sources import read_each

    if failed is not None and not callable(failed):
        raise ConfigError('failed= takes a function, such as lambda text: text.startswith("Error")')
    setting, names = setting_of(rules, tools, labels, now, deps), NamesInUse()
    auditor = Auditor(setting, failed, names)
    for path, records in read_each(source, partial=partial):
        auditor.read(records, path)
    breaches = auditor.finish()
    names.check(setting, {absent} if isinstance(absent, str) else absent)
    return breaches
