"""Revisions of the core's behaviour, and every difference between them.

Journals and Temporal histories are replayed through `step`, and must get the same steps as when
they were recorded. So a change to what an existing program sees needs a new revision. A feature
that a program has to ask for needs none. A state that names no revision is at revision 1.
"""

from typing import Final, NamedTuple


class Behaviour(NamedTuple):
    # Queued messages, approval requests, decisions and surprising outcomes are stored.
    logs_what_waits: bool
    # A step ends after `turn_end`, so that subscribers' commands hold before the next turn.
    rests_between_turns: bool
    # A call id is never used twice in a session, and generated ids depend on the session's id.
    unique_call_ids: bool
    # A typed result waits for the other calls of its reply, and is accepted only if they worked.
    typed_result_goes_last: bool
    # Results are clipped to fit the context window, and a cut-off summary is asked for again.
    guards_the_window: bool


BEHAVIOURS: Final = {
    1: Behaviour(False, False, False, False, False),
    2: Behaviour(True, True, True, True, True),
}
LATEST_REVISION: Final = max(BEHAVIOURS)
