from typing import get_args

from hypothesis import find, given, settings

from rho_fsm import from_json, to_json
from rho_fsm.codec import EVENT_TYPES
from rho_fsm.events import EndReason
from rho_fsm.testing import assert_valid, event_streams

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def test_streams_are_legal_and_soon_reach_every_event_and_every_reason():
    types, reasons = set(), set()

    @SEEDED
    @given(event_streams())
    def look(events):
        assert_valid(events)
        assert [from_json(to_json(event) | {"extra": 1}) for event in events] == events
        types.update(event.type for event in events)
        reasons.update(event.reason for event in events if event.type == "agent_end")

    look()
    assert (types, len(types)) == (
        set(EVENT_TYPES) - {"tool_call_update", "tool_result_request"},
        18,
    )
    assert reasons == set(get_args(EndReason)) - {"token_cap"}


def test_a_stream_shrinks_to_little_more_than_what_is_looked_for():
    def has_retry(events):
        return any(event.type == "retry" for event in events)

    assert len(find(event_streams(), has_retry, settings=SEEDED)) <= 12
