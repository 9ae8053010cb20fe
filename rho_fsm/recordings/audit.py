"""`audit`, which finds breaches of rules in recorded conversations."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from rho_fsm.recordings.breach import Breach
from rho_fsm.rules import Rule

if TYPE_CHECKING:
    from rho_fsm.recordings.reader import Source


def audit(
    rules: Iterable[Rule], source: "Source", *, partial: bool = False, absent: Collection[str] = ()
) -> list[Breach]:
    """The breaches in a trace, a session, or JSON Lines of `{"messages": [...]}`, in their order.

    `source` is a path, a binary file or a session's store. With `partial`, a trace may end inside
    a line. Raises `FormatError` if the source cannot be read. A tool or an argument that a rule
    names and no call has is logged as a warning. If it is a near miss for a name that calls do
    have, that is a `ConfigError`. `absent` lists such names that are right as they are.
    """
    # Imported late, because only an audit needs the trace readers.
    from rho_fsm.recordings.audit_judge import find_breaches

    return find_breaches(rules, source, partial, {absent} if isinstance(absent, str) else absent)
