"""Other agents' logs, as they were saved. `logs/make.py` tells what the files in `logs` hold."""

import base64
import io
import json
import tracemalloc
from datetime import timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner

from rho_fsm import draw, rules
from rho_fsm.cli import main
from rho_fsm.errors import ConfigError, FormatError
from rho_fsm.messages import Image, ToolCall
from rho_fsm.rules import audit
from rho_fsm.sessions import from_messages
from rho_fsm.verify import check_trace
from tests.recordings.rig import DONE, ONCE, Recorded, did, lines

LOGS = {path.name: path for path in sorted(Path(__file__).with_name("logs").glob("*.json*"))}
PROMPT = "Refund order 7, café included."
RULES = [ONCE]
PNG = base64.b64encode(b"\x89PNG\xff\xff\xfe\xfb\xef").decode()


def items_of(name):
    text = LOGS[name].read_text(encoding="utf-8")
    data = list(map(json.loads, text.splitlines())) if name.endswith("l") else json.loads(text)
    return data["messages"] if isinstance(data, dict) else data


def found(source, checked=RULES, **options):
    return [(each.conversation, each.call_id) for each in audit(checked, source, **options)]


def run(*arguments, file):
    return CliRunner().invoke(main, [arguments[0], "-", *arguments[1:]], input=file.read())


def checked(file, *options):
    return run("check", "--rules", f"{__name__}:RULES", *options, file=file)


# What the makers' own libraries wrote


@pytest.mark.parametrize("name", LOGS)
def test_the_audit_finds_the_second_refund_in_each_librarys_file(name):
    (breach,) = audit(RULES, LOGS[name])
    assert (breach.conversation, breach.call_id, breach.certain) == (1, "c4", True)
    assert found(items_of(name)) == [(1, "c4")]


@pytest.mark.parametrize("name", LOGS)
def test_rules_read_results_and_know_a_failure(name):
    order = rules.latest("look_up", same="order")
    too_much = rules.only_if("refund", lambda cents, order=order: cents < order["cents"])
    breaches = [(each.call_id, each.kind, each.certain) for each in audit([too_much], LOGS[name])]
    # These two forms do not mark the refund of order 9 as a failure.
    doubt = {"otel-messages.json": True, "openai-agents.json": False}
    doubt["openai-agents-session.jsonl"] = False
    failed = [("c3", "unchecked", doubt[name])] if name in doubt else []
    assert breaches == [("c2", "forbidden", True), *failed, ("c4", "forbidden", True)]


@pytest.mark.parametrize("name", LOGS)
def test_each_file_is_imported_shown_and_viewed(name):
    messages = [entry.message for entry in from_messages(items_of(name)).load()]
    assert (messages[0].text, messages[-1].text) == (PROMPT, "It is refunded.")
    calls = [[call.id for call in each.calls] for each in messages if each.role == "assistant"]
    assert calls == [["c1"], ["c2", "c3"], ["c4"], []]
    shown = run("show", file=io.BytesIO(LOGS[name].read_bytes())).stdout
    assert PROMPT in shown and "Total: 4 replies, 4 calls" in shown
    assert "refund(order=9, cents=100)" in draw.page(LOGS[name], rules=RULES)


# The shapes of a file


@pytest.mark.parametrize("name", ["use-chat.json", "pydantic-ai.json", "openai-agents.json"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_is_json_or_json_lines_of_conversations_or_messages(name, indent):
    items = items_of(name)
    whole = {"id": 7, "messages": items}
    for values, count in [
        ([items], 1),
        ([whole], 1),
        (items, 1),
        ([[items, items]], 2),
        ([[whole, whole]], 2),
        ([items, whole], 2),
    ]:
        text = "\ufeff\n" + "\n".join(json.dumps(each, indent=indent) for each in values)
        file = io.BytesIO(text.replace("\n", "\r\n").encode())
        assert found(file) == [(number + 1, "c4") for number in range(count)]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_trace_may_be_an_array_of_events(indent):
    recorded = Recorded([ToolCall(each, "refund", {"order": 7}) for each in "ab"]).run()
    array = json.dumps(recorded.events, indent=indent).encode()
    assert check_trace(io.BytesIO(array)) == check_trace(recorded.trace)
    assert found(io.BytesIO(array)) == [(1, "b")]
    assert "2 calls" in run("show", file=io.BytesIO(array)).stdout


def test_a_traces_sessions_are_audited_whole_though_they_take_turns():
    first, second = (Recorded([ToolCall("a", "refund", {"order": 7})]).run() for _ in "ab")
    again = Recorded([ToolCall("b", "refund", {"order": 7})]).run()
    later = [event | {"session_id": first.events[0]["session_id"]} for event in again.events]
    assert found(lines(*first.events, *second.events, *later)) == [(1, "b")]


def test_a_breach_names_the_line_of_its_message():
    (breach,) = audit(RULES, LOGS["openai-agents.json"])
    assert '"c4"' in LOGS["openai-agents.json"].read_text().splitlines()[breach.line + 1]


def test_rows_of_interleaved_conversations_are_told_apart():
    rows = [
        message | {"thread_id": thread}
        for call in ("a", "b")
        for message in did(call, "refund", "7")
        for thread in (("x", "y") if call == "a" else ("x",))
    ]
    assert found(lines(*rows)) == [(2, "b")]


def test_a_log_that_is_still_being_written_needs_partial():
    cut = LOGS["openai-agents-session.jsonl"].read_bytes()[:-20]
    with pytest.raises(FormatError, match=r"line 10: it is not JSON.*--partial"):
        audit(RULES, io.BytesIO(cut))
    assert found(io.BytesIO(cut), partial=True) == [(1, "c4")]


@pytest.mark.slow
@pytest.mark.parametrize("loose", [False, True])
def test_memory_does_not_grow_with_the_conversations(loose, tmp_path):
    def peak(count):
        with (tmp_path / "log").open("w") as file:
            for number in range(count):
                messages = [*did("a", "refund", "7"), DONE]
                messages[-2] |= {"content": "Error: " + "x" * 50_000}
                rows = [each | {"chat_id": number} for each in messages]
                file.writelines(json.dumps(each) + "\n" for each in (rows if loose else [rows]))
        tracemalloc.start()
        assert audit(RULES, tmp_path / "log") == []
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1000) < peak(10) + 2_000_000


# Nothing is dropped in silence


def test_an_audit_of_no_calls_says_so():
    result = checked(lines([{"role": "user", "parts": [{"type": "text", "text": "Hello"}]}]))
    assert result.stdout == "nothing to audit: there is no tool call in 1 conversation\n"


def test_what_is_passed_over_is_counted_by_each_reader(caplog):
    messages = [
        {"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]},
        {"type": "web_search_call", "id": "ws_1"},
        {"role": "assistant", "text": "Hello"},
    ]
    saved = {"messages": messages, "response": {"choices": []}}
    assert json.loads(checked(lines(saved), "--json").stdout)["left_out"] == {
        "the key 'response'": 1,
        "'input_audio' blocks": 1,
        "calls that the vendor ran (web_search)": 1,
        "'text' blocks": 1,
    }
    note = "calls that the vendor ran (web_search) (1)"
    assert note in run("show", file=lines(saved)).stdout
    assert note in draw.page(lines(saved))
    for read in (lambda: audit(RULES, messages), lambda: from_messages(messages[1:2])):
        caplog.clear()
        read()
        assert note in caplog.text


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "assistant", "content": "", "functionCalls": [{}]}, "it has 'functionCalls'"),
        ({"role": "assistant", "content": [{"type": "toolCall"}]}, "a 'toolCall' block"),
        ({"role": "assistant", "content": [{"toolUse": {}}]}, "each have a 'type'"),
        ({"role": "user", "parts": [{"functionResponse": {}}]}, "each have a 'type'"),
        ({"role": "assistant", "parts": [{"type": "tool-a", "toolCallId": "a"}]}, "unknown state"),
        ({"kind": "response", "parts": [{"part_kind": "new-call"}]}, "a 'new-call' block"),
        ({"type": "function_call"}, "a 'function_call' block is incomplete"),
        ({"type": "item_reference", "id": "fc_1"}, "refers to an item"),
        ({"speaker": "bot"}, "a form that rho-fsm does not know"),
    ],
)
def test_what_may_hide_a_call_is_refused(message, cause):
    with pytest.raises(FormatError, match=f"line 2: .*{cause}"):
        audit(RULES, lines(DONE, message))


def test_show_and_view_go_to_the_conversation_that_a_breach_names():
    saved = [did("first", "refund", "7"), items_of("use-chat.json"), did("third", "refund", "7")]
    assert checked(lines(*saved)).stdout.startswith("conversation 2, line 2: 'refund' (call 'c4')")
    shown = run("show", "--conversation", "2", file=lines(*saved)).stdout
    page = run("view", "--conversation", "2", "-o", "-", file=lines(*saved)).stdout
    for text in (shown, page):
        assert "c4" in text and "[first]" not in text and '\\"third\\"' not in text
    assert '\\"third\\"' in draw.page(lines(*saved))
    with pytest.raises(ConfigError, match="no conversation 4: the file has 3"):
        draw.page(lines(*saved), conversation=4)


# Cases of single forms


def test_a_denied_call_did_not_run_and_a_waiting_one_may_have():
    def part(call_id, state, **more):
        call = {"toolName": "refund", "toolCallId": call_id, "input": {"order": 7}}
        return {"type": "dynamic-tool", "state": state, **call, **more}

    paid = part("b", "output-available", output="ok")
    for state, certain in [("output-denied", []), ("approval-requested", [False])]:
        messages = [{"role": "assistant", "parts": [part("a", state), paid]}]
        assert [each.certain for each in audit(RULES, messages)] == certain


def test_calls_to_a_hosted_mcp_server_are_judged():
    item = {"type": "mcp_call", "name": "refund", "arguments": '{"order": 7}'}
    items = [item | {"id": "a", "error": "No."}, *[item | {"id": i, "output": "ok"} for i in "bc"]]
    assert found(items) == [(1, "c")]
    use = {"type": "mcp_tool_use", "name": "refund", "input": {"order": 7}}
    answer = {"type": "mcp_tool_result", "content": "ok"}
    content = [each for i in "ab" for each in (use | {"id": i}, answer | {"tool_use_id": i})]
    assert found([{"role": "assistant", "content": content}]) == [(1, "b")]


def test_langchain_holds_a_call_twice_and_it_counts_once():
    block = {"type": "tool_use", "id": "a", "name": "refund", "input": {"order": 7}}
    call = {"id": "a", "name": "refund", "args": {"order": 7}}
    reply, _ = from_messages([{"type": "ai", "content": [block], "tool_calls": [call]}]).load()
    assert len(reply.message.calls) == 1


@pytest.mark.parametrize(
    "message",
    [
        {
            "role": "user",
            "parts": [{"type": "file", "mediaType": "image/png", "url": f"data:image/png;,{PNG}"}],
        },
        {"role": "user", "parts": [{"type": "blob", "mime_type": "image/png", "content": PNG}]},
        {"role": "user", "content": [{"type": "input_image", "image_url": f"data:;base64,{PNG}"}]},
        {"type": "human", "content": [{"type": "image", "base64": PNG, "mime_type": "image/png"}]},
        {
            "role": "user",
            "content": [
                {"type": "image", "source": {"type": "data", "value": PNG, "mimeType": "image/png"}}
            ],
        },
        {
            "kind": "request",
            "parts": [
                {
                    "part_kind": "user-prompt",
                    "content": [
                        {
                            "kind": "binary",
                            "media_type": "image/png",
                            "data": base64.urlsafe_b64encode(base64.b64decode(PNG)).decode(),
                        }
                    ],
                }
            ],
        },
    ],
)
def test_an_image_is_imported_from_each_form(message):
    assert from_messages([message]).load()[0].message.content == (Image(PNG, "image/png"),)


def test_spans_in_otlp_read_as_those_of_the_sdk():
    def pairs(attributes):
        return [{"key": k, "value": {"stringValue": str(v)}} for k, v in attributes.items()]

    spans = [
        {"traceId": "t", "spanId": "s", "attributes": pairs(each["attributes"])}
        for each in items_of("otel-spans.jsonl")
    ]
    batches = [{"resourceSpans": [{"scopeSpans": [{"spans": s}]}]} for s in (spans[:3], spans[3:])]
    assert found(lines(*batches)) == [(1, "c4")]


# The coding agents' lines are typed here, after their formats. Neither program wrote them.


def claude(role, block, second=0, **more):
    message = {"role": role, "content": block if isinstance(block, str) else [block]}
    time = f"2030-01-01T00:00:{second:02}.000Z"
    return {"type": role, "message": message, "sessionId": "s", "timestamp": time, **more}


def uses(call_id, second=0, **more):
    block = {"type": "tool_use", "id": call_id, "name": "refund", "input": {"order": 7}}
    return claude("assistant", block, second, uuid=call_id, **more)


def gets(call_id, second=0, **more):
    block = {"type": "tool_result", "tool_use_id": call_id, "content": "ok", **more}
    return claude("user", block, second)


def test_claude_codes_log_has_other_lines_repeated_lines_and_late_results():
    log = [
        {"type": "file-history-snapshot", "snapshot": {}},
        claude("user", "Caveat: the program wrote this.", isMeta=True),
        claude("user", PROMPT),
        *[uses("a"), uses("b"), gets("b", is_error=True), uses("c"), uses("c"), gets("a")],
        gets("c") | {"sessionId": "resumed", "parentUuid": "c"},
        uses("d", sessionId="another", parentUuid=None),
    ]
    report = json.loads(checked(lines(*log), "--json").stdout)
    assert [(each["call_id"], each["line"]) for each in report["breaches"]] == [("c", 7)]
    assert (report["conversations"], report["calls"]) == (2, 4)
    assert sum(report["left_out"].values()) == 3
    assert from_messages(log).load()[0].message.text == PROMPT


def test_a_logs_times_decide_a_window():
    slowly = [rules.at_most(1, "refund", within=timedelta(seconds=10))]
    log = [uses("a"), gets("a", 1), uses("b", 20), gets("b", 21), uses("c", 25), gets("c", 26)]
    assert found(lines(*log), slowly) == [(1, "c")]


def test_codexs_log_is_read_and_a_command_that_exits_1_is_in_doubt():
    def call(call_id, output):
        made = {"type": "function_call", "name": "refund", "arguments": '{"order": 7}'}
        answer = {"type": "function_call_output", "output": output}
        return [made | {"call_id": call_id}, answer | {"call_id": call_id}]

    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": PROMPT}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        *call("a", "Exit code: 1\nOutput:"),
        *call("b", "Exit code: 0\nOutput:"),
    ]
    log = [
        {"type": "session_meta", "payload": {"id": "s"}},
        {"type": "event_msg", "payload": {"type": "user_message", "message": PROMPT}},
        *[{"type": "response_item", "payload": item} for item in items],
    ]
    assert [(b.call_id, b.line, b.certain) for b in audit(RULES, lines(*log))] == [("b", 7, False)]
    assert from_messages(log).load()[1].message.thinking == "Hm."
