import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rho_fsm import from_json, to_json
from rho_fsm.errors import FormatError
from rho_fsm.events import ToolExecutionEnd
from rho_fsm.formats.codec import EVENT_TYPES

KEYS = ["entry", "message", "role", "content", "type", "id", "parentId", "usage", "turn", "summary"]
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["user", "message", "assistant", "text"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)


def test_an_entry_keeps_the_fields_that_we_do_not_know():
    message = {"role": "user", "content": [{"type": "audio"}], "mood": "fine"}
    line = {"type": "message", "id": "a", "parentId": None, "message": message, "extra": [1]}
    assert to_json(from_json(line)) == line


def test_any_details_become_json():
    loop = []
    loop.append(loop)
    for details in ({"set": {1}, 2: b"x", "nan": float("nan"), "s": "\udce9"}, object(), loop):
        data = to_json(ToolExecutionEnd("a", "f", "", False, details))
        assert json.dumps(data, allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "JSON object"),
        ({"type": "nope"}, "unknown event type"),
        ({"type": "turn_start"}, "turn"),
        ({"type": "message_update", "kind": "text", "delta": None}, "expected str"),
    ],
)
def test_what_is_not_an_event_is_refused_with_the_cause(data, cause):
    with pytest.raises(FormatError, match=cause):
        from_json(data)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([*EVENT_TYPES, "message"]), st.dictionaries(st.sampled_from(KEYS), JSON))
def test_any_json_gives_a_value_or_our_error(kind, fields):
    try:
        value = from_json(fields | {"type": kind})
    except FormatError:
        return
    assert to_json(value)["type"] == kind
