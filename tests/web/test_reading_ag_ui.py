"""`check`, `view` and `audit` on AG-UI streams, ours and other frameworks'."""

import io
import json
import random

import pytest
from click.testing import CliRunner
from hypothesis import given, settings

from rho_fsm import rules
from rho_fsm.cli import main
from rho_fsm.draw import aggregate, page
from rho_fsm.errors import FormatError
from rho_fsm.recordings.reader import read_trace
from rho_fsm.testing import assert_valid, event_streams
from rho_fsm.verify import check_trace
from rho_fsm.web import to_ag_ui
from tests.web.support import as_lines, violations


def event(kind, **fields):
    return {"type": kind, **fields}


START = event("RUN_STARTED", threadId="t", runId="1")
FINISH = event("RUN_FINISHED", threadId="t", runId="1")
OPEN = event("TEXT_MESSAGE_START", messageId="m")
TEXT = event("TEXT_MESSAGE_CONTENT", messageId="m", delta="é")
CLOSE = event("TEXT_MESSAGE_END", messageId="m")


def calling(id, name, **arguments):
    return [
        event("TOOL_CALL_START", toolCallId=id, toolCallName=name),
        event("TOOL_CALL_ARGS", toolCallId=id, delta=json.dumps(arguments)),
        event("TOOL_CALL_END", toolCallId=id),
    ]


def result(id, **more):
    return event("TOOL_CALL_RESULT", toolCallId=id, messageId=f"{id}!", content="ok", **more)


# It has what we never send: chunks, steps, state, activities and the old names for reasoning.
FOREIGN = [
    START,
    event("STEP_STARTED", stepName="plan", timestamp=1_800_000_000_000),
    event("THINKING_START"),
    event("THINKING_TEXT_MESSAGE_START"),
    event("THINKING_TEXT_MESSAGE_CONTENT", delta="Hm."),
    event("THINKING_TEXT_MESSAGE_END"),
    event("THINKING_END"),
    event("TEXT_MESSAGE_CHUNK", messageId="a", delta="One "),
    event("TEXT_MESSAGE_CHUNK", delta="moment."),
    event("TOOL_CALL_CHUNK", toolCallId="c", toolCallName="refund", parentMessageId="a"),
    event("TOOL_CALL_CHUNK", delta='{"order": 7}'),
    event("STATE_SNAPSHOT", snapshot={}),
    event("SUBAGENT_STARTED", subagentRunId="s", name="clerk", parentToolCallId="c"),
    event("SUBAGENT_STARTED", subagentRunId="s2", name="aide", parentSubagentRunId="s"),
    event("TEXT_MESSAGE_CHUNK", messageId="b", delta="Paying.", subagentRunId="s"),
    event("REASONING_MESSAGE_CHUNK", messageId="r", delta="So.", subagentRunId="s2"),
    event("ACTIVITY_SNAPSHOT", messageId="x", activityType="bar", content={}, subagentRunId="s"),
    event("TEXT_MESSAGE_CHUNK", delta=" Paid."),
    event("SUBAGENT_ERROR", subagentRunId="s2", message="It gave up."),
    event("SUBAGENT_FINISHED", subagentRunId="s"),
    result("c"),
    event("STEP_FINISHED", stepName="plan"),
    event("SOMETHING_NEWER"),
    OPEN,
    TEXT,
    CLOSE,
    FINISH,
]
ASKS = FINISH | {"outcome": {"type": "interrupt", "interrupts": [{"id": "i", "reason": "why"}]}}


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (FOREIGN, []),
        ([event("RUN_ERROR", message="At once.")], []),
        ([START, OPEN, event("RUN_ERROR", message="x"), START, FINISH], []),
        ([START, *calling("c", "f"), FINISH, START, result("c"), FINISH], []),
        ([OPEN], [(1, "run-brackets")]),
        ([START, OPEN, FINISH], [(3, "message-brackets")]),
        ([START, TEXT, FINISH, START, CLOSE], [(2, "message-brackets"), (5, "message-brackets")]),
        ([START, event("RUN_ERROR", message="x"), FINISH], [(3, "run-brackets")]),
        ([START, OPEN, CLOSE], [(3, "run-brackets")]),
        ([START, OPEN | {"role": "tool"}, CLOSE, FINISH], [(2, "message-brackets")]),
        ([START, START, FINISH], [(2, "run-brackets")]),
        ([START, FINISH | {"runId": "2"}], [(2, "run-brackets")]),
        ([START, result("c"), FINISH], [(2, "tool-brackets")]),
        ([START, *calling("c", "f"), result("c"), result("c"), FINISH], [(6, "tool-brackets")]),
        ([START, event("STEP_STARTED", stepName="s"), FINISH], [(3, "turn-brackets")]),
        ([START, OPEN, TEXT | {"delta": 7}, CLOSE, FINISH], [(3, "message-brackets")]),
        ([START, OPEN, TEXT | {"subagentRunId": "s"}, CLOSE, FINISH], [(3, "message-brackets")]),
        ([START, ASKS, START | {"input": {"messages": []}}, FINISH], [(3, "run-brackets")]),
    ],
)
def test_a_stream_is_held_to_the_order_of_ag_ui(events, expected):
    assert violations(events) == expected


def as_sse(events, form="data: {}\n\n", **options):
    return "".join(form.format(json.dumps(each, **options)) for each in events)


@pytest.mark.parametrize(
    "text",
    [
        as_sse(FOREIGN),
        as_sse(FOREIGN).rstrip(),
        as_sse(FOREIGN, "data:{}\r\n\r\n") + "data: [DONE]\r\n\r\n",
        "\ufeff\n: hello\n\nretry: 5\n" + as_sse(FOREIGN, "event: x\nid: 1\ndata: {}\n: ping\n\n"),
        "\ufeff" + as_sse(FOREIGN).replace(', "', ',\ndata: "'),
        "\ufeff" + as_sse(FOREIGN, "{}\r\n\r\n"),
    ],
    ids=["plain", "no last break", "CRLF", "other fields", "several lines", "JSON Lines"],
)
def test_a_stream_reads_the_same_however_it_was_saved(text):
    read = [record.event for record in read_trace(io.BytesIO(text.encode()))]
    assert read == [record.event for record in read_trace(as_lines(FOREIGN))]


def test_a_violation_names_the_line_of_the_file():
    text = ": hi\n\n" + as_sse([START, TEXT, FINISH]).replace(', "runId', ',\ndata: "runId')
    [found] = check_trace(io.BytesIO(text.encode())).violations
    assert "TEXT_MESSAGE_CONTENT" in text.splitlines()[found.line - 1]


def test_a_stream_that_is_cut_off_needs_partial():
    cut = as_sse([START, OPEN, TEXT]).encode()[:-9]
    assert check_trace(io.BytesIO(cut), partial=True).ok
    with pytest.raises(FormatError, match=r"line 5: .*--partial"):
        check_trace(io.BytesIO(cut))


def test_a_line_that_is_no_part_of_an_event_is_named():
    with pytest.raises(FormatError, match="line 3: it is not part"):
        check_trace(io.BytesIO(as_sse([START]).encode() + b"Bad gateway\n"))


def test_the_commands_read_a_stream(tmp_path):
    (path := tmp_path / "run.sse").write_text(as_sse(FOREIGN))
    checked = CliRunner().invoke(main, ["check", str(path)])
    assert checked.stdout == "ok: 27 events in 1 run, in the order that AG-UI requires\n"
    assert "refund(order=7)" in page(path)
    assert "Paying. Paid." in page(path)


def test_an_audit_finds_the_call_that_took_effect_against_a_rule():
    refused = result("b", metadata={"isError": True})
    first = [START, *calling("a", "pay", order=7), *calling("b", "pay", order=7)]
    first += [result("a"), refused, *calling("c", "pay", order=7), *calling("d", "pay", order=8)]
    events = [*first, ASKS, START, result("d"), result("c"), FINISH]
    found = rules.audit([rules.at_most(1, "pay", same="order")], as_lines(events))
    assert [breach.call_id for breach in found] == ["c"]


def test_an_audit_judges_the_edited_arguments_that_a_snapshot_gives():
    edited = {"id": "b", "type": "function", "function": {"name": "pay", "arguments": '{"n": 1}'}}
    snapshot = [{"id": "m", "role": "assistant", "toolCalls": [edited]}]
    events = [START, *calling("a", "pay", n=1), result("a"), *calling("b", "pay", n=2), ASKS]
    events += [START, event("MESSAGES_SNAPSHOT", messages=snapshot), result("b"), FINISH]
    found = rules.audit([rules.at_most(1, "pay", same="n")], as_lines(events))
    assert [breach.call_id for breach in found] == ["b"]


def outcomes(events):
    return {(e.id, e.name, e.is_error) for e in events if e.type == "tool_execution_end"}


@settings(max_examples=30, deadline=None)
@given(event_streams())
def test_our_own_streams_are_legal_and_read_back_with_the_same_calls(events):
    stream = to_ag_ui(events)
    assert violations(stream) == []
    read = [record.event for record in read_trace(as_lines(stream)) if record.event]
    assert outcomes(read) == outcomes(events)


def test_the_events_inferred_from_a_foreign_stream_are_a_legal_trace():
    records = [r for r in read_trace(as_lines(FOREIGN)) if r.event and r.session_id == "t"]
    assert_valid([record.event for record in records])


def test_a_stream_in_any_order_can_be_drawn():
    chance = random.Random(1)
    for _ in range(15):
        events = chance.choices([*FOREIGN, ASKS, *calling("c", "f")], k=40)
        assert violations([START, *events, OPEN, FINISH])
        assert "RUN_STARTED" in page(as_lines([START, *events]))
        assert aggregate(as_lines([START, *events]))


def test_a_result_may_be_for_any_of_the_replies_that_a_snapshot_leaves_open():
    """A withheld sub-agent's waiting call comes as a second reply of the root."""

    def asking(id):
        made = {"id": id, "type": "function", "function": {"name": "pay", "arguments": "{}"}}
        return {"id": f"{id}-reply", "role": "assistant", "toolCalls": [made]}

    waits = {"type": "interrupt", "interrupts": [{"id": "b", "reason": "x", "toolCallId": "b"}]}
    snapshot = event("MESSAGES_SNAPSHOT", messages=[asking("a"), asking("b")])
    stream = [START, snapshot, result("a"), FINISH | {"outcome": waits}]
    assert not violations(stream)
    [breach] = rules.audit([rules.never("pay")], as_lines(stream))
    assert breach.call_id == "a"
