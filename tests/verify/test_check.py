import io
import itertools
import json
import tracemalloc

import attrs
import pytest

from rho_fsm import from_json
from rho_fsm.errors import FormatError
from rho_fsm.formats.codec import EVENT_TYPES
from rho_fsm.recordings.reader import read_trace
from rho_fsm.verify import check_trace
from tests.verify.traces import SCENARIOS, as_file, encoded, our_trace

UNBRACKETED = ("queue", "model_change", "error", "tool_execution_update")


def check(trace, **options):
    return check_trace(as_file(trace), **options)


def index_of(trace, kind):
    return next(index for index, event in enumerate(trace) if event["type"] == kind)


def without(trace, kind):
    index = index_of(trace, kind)
    return trace[:index] + trace[index + 1 :]


def rest_can_tell(trace, index, dropped):
    kind, next_kinds = trace[index]["type"], [event["type"] for event in trace[index + 1 :]]
    if kind == "message_update":
        return next(k for k in next_kinds if k not in (kind, *UNBRACKETED)) == "message_end"
    if kind == "compaction_start" and next_kinds[0] == "turn_end":
        return not dropped or trace[index]["reason"] == "overflow"
    return kind not in {*UNBRACKETED, "tool_call_update"} and not (
        dropped and kind.endswith("_request")
    )


def test_the_traces_hold_every_event_and_every_kind_of_compaction():
    events = [event for name in SCENARIOS for event in our_trace(name)]
    assert {event["type"] for event in events} == set(EVENT_TYPES)
    reasons = {event.get("reason") for event in events}
    assert reasons >= {"threshold", "overflow", "manual", "done", "error", "paused", "stopped"}


@pytest.mark.parametrize("name", SCENARIOS)
def test_dropping_or_doubling_an_event_fails_wherever_the_rest_can_tell(name):
    trace = our_trace(name)
    assert check(trace).ok
    for index, event in enumerate(trace):
        for dropped, copies in ((True, []), (False, [event, event])):
            report = check(trace[:index] + copies + trace[index + 1 :])
            if rest_can_tell(trace, index, dropped):
                assert not report.ok, (index, dropped, event)


def test_a_violation_gives_its_line_its_invariant_and_its_sessions_events_around_it():
    trace = without(our_trace("tour"), "retry")
    other = [{"type": "error", "message": "elsewhere", "session_id": "other"}] * len(trace)
    (found,) = check([*itertools.chain(*zip(trace, other, strict=True))]).violations
    assert (found.line, found.invariant) == (15, "message-brackets")
    assert found.session_id == trace[0]["session_id"]
    assert found.expected == "the open assistant message to end first"
    assert [shown.line for shown in found.context] == [7, 9, 11, 13, 15, 17, 19]
    assert found.context[3].summary == 'text " me"'


def test_interleaved_sessions_are_kept_apart():
    rounds = itertools.zip_longest(*map(our_trace, SCENARIOS))
    mixed = [event for event in itertools.chain(*rounds) if event]
    assert check(mixed).ok
    assert not check([event | {"session_id": "one"} for event in mixed]).ok


def test_each_broken_run_is_reported_once_and_only_a_hundred_are_listed():
    good = our_trace("fallback")
    report = check((without(good, "turn_start") + good + without(good, "agent_end") + good) * 60)
    assert (report.violation_count, len(report.violations), report.runs) == (120, 100, 240)


def test_only_a_partial_trace_may_end_inside_a_run():
    trace = our_trace("tour")
    for length in range(1, len(trace)):
        assert check(trace[:length], partial=True).ok
        (found,) = check(trace[:length]).violations
        assert (found.line, found.invariant, found.at_end) == (length, "run-brackets", True)
    assert not check(trace[1:], partial=True).ok


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\n \n\n").rstrip(),
        lambda text: b'{"type":"session","version":3}\n' + text,
        lambda text: text.replace(b"\n", b'\n{"type":"from_the_future","x":NaN}\n'),
        lambda text: text.replace(b"overloaded", rb"\ud83d"),
        lambda text: text.replace(b'"session_id"', b'"a"').replace(b'"time"', b'"b"'),
    ],
)
def test_how_a_trace_was_saved_makes_no_difference(save):
    trace = our_trace("tour")
    assert check_trace(io.BytesIO(save(encoded(trace)))) == check(trace)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"Warning: oops", "not JSON"),
        (b'{"type": "turn_st', "not JSON"),
        (b'{"type": "error", "message": "\xff"}', "not UTF-8"),
        (b"[" * 100_000, "not JSON"),
        (b"[1]", "JSON object"),
        (b'{"type": ["retry"]}', "JSON object"),
        (b'{"type": "turn_start", "turn": "2"}', "not a valid turn_start"),
        (b'{"type": "message_end", "entry": 3}', "not a valid message_end"),
        (b'{"type": "turn_start"}', "not as rho-fsm writes it"),
    ],
    ids=range(9),
)
def test_an_unreadable_line_is_refused_with_its_number(line, message):
    start = encoded([{"type": "agent_start"}, {"type": "turn_start", "turn": 1}])
    with pytest.raises(FormatError, match=f"^line 3: .*{message}"):
        check_trace(io.BytesIO(start + line + b"\n"))


def test_only_a_partial_trace_may_end_inside_a_line(caplog):
    whole = encoded(our_trace("tour")[:10])
    with pytest.raises(FormatError, match=r"^line 10: .*pass --partial"):
        check_trace(io.BytesIO(whole[:-30]))
    assert check_trace(io.BytesIO(whole[:-30]), partial=True).events == 9
    assert "line 10, the last, is incomplete" in caplog.text
    for damaged in (whole[:-30] + b"\n" + whole, whole + b"Killed"):
        with pytest.raises(FormatError, match="not JSON"):
            check_trace(io.BytesIO(damaged), partial=True)


def test_a_file_with_no_event_is_not_a_valid_trace():
    for lines in ([], [{"type": "session"}], [{"type": "log"}]):
        with pytest.raises(FormatError, match="no event"):
            check(lines)
    with pytest.raises(FormatError, match="session file lacks its header"):
        check([{"type": "model_change", "id": "a", "parentId": None, "modelId": "m"}])


def outcome(read, data):
    try:
        return read(data)
    except FormatError:
        return None


def test_the_fast_reader_agrees_with_from_json_on_good_events_and_bad():
    def fast(data):
        return next(read_trace(as_file([data]))).event

    events = [event for name in SCENARIOS for event in our_trace(name)]
    assert [record.event for record in read_trace(as_file(events))] == [*map(from_json, events)]
    for event in {event["type"]: event for event in events}.values():
        for key, wrong in itertools.product(event, (None, 1, 1.5, True, "x", [1], {"id": "a"})):
            data = event | {key: wrong}
            assert outcome(fast, data) == outcome(from_json, data), data
        optional = [f.name for f in attrs.fields(type(fast(event))) if f.default != attrs.NOTHING]
        older = {key: value for key, value in event.items() if key not in optional}
        assert fast(older) == from_json(older)


def test_memory_does_not_grow_with_finished_sessions():
    def peak(sessions):
        end = {"type": "turn_end", "turn": 1, "entry": None, "tool_results": [], "error": None}
        run = [{"type": "agent_start"}, {"type": "turn_start", "turn": 1}, end]
        run.append({"type": "agent_end", "reason": "stopped", "unsent": []})
        lines = (json.dumps(e | {"session_id": str(n)}) for n in range(sessions) for e in run)
        file = io.BytesIO("\n".join(lines).encode())
        tracemalloc.start()
        try:
            assert check_trace(file).runs == sessions
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1500) < 1.5 * peak(150)
