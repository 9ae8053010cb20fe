"""Revisions of the core's behaviour, and every difference between them.

Journals and Temporal histories are replayed through `step`, and must get the same steps as when
they were recorded. So a change to what an existing program sees needs a new revision. A feature
that a program has to ask for needs none. Stored data that names none is at revision 1.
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
    # Events, results and requests have the outcome, the cause and the received arguments.
    states_facts: bool
    # An approval covers only what its request showed, and a call is checked again after a wait.
    exact_approvals: bool
    # Every call of unknown outcome is listed, and the model is told of it and of its resolution.
    tracks_doubt: bool
    # A run that pauses first lets subscribers stop it, and a stopped run leaves no call waiting.
    stops_cleanly: bool
    # Under a cap, a reply without usage is counted by an estimate.
    estimates_usage: bool


BEHAVIOURS: Final = {
    1: Behaviour(*[False] * 10),
    2: Behaviour(*[True] * 5, *[False] * 5),
    3: Behaviour(*[True] * 10),
}
LATEST_REVISION: Final = max(BEHAVIOURS)
