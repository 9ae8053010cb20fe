"""Each protocol's quirks, and that opaque reasoning goes back as it came."""

import pytest

from rho_fsm.messages import Usage
from tests.providers.rig import assistant, play, request, result, sent, user
from tests.support import wire
from tests.support.server import Call, Say
from tests.support.wire import chunk


def chat(*chunks):
    return play("chat", *chunks, chunk("stop"), "[DONE]")


def fragment(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}} | fields])


def replayed(api, outcome, **options):
    reply = assistant(*outcome.reply.content)
    results = [result(call.id, "r") for call in reply.calls]
    body = sent(api, request(user("hi"), reply, *results), **options)
    return body["input"][1:] if api == "responses" else body["messages"][1]


A, B = '{"a":1}', '{"b":2}'
TWO_CALLS = {
    "one index": [fragment("f", A, index=0, id="a"), fragment("f", B, index=0, id="b")],
    "no index": [fragment("f", A, id="a"), fragment("f", B, id="b")],
    "no index or id": [fragment("f", A, id=""), fragment("f", B, id="")],
    "one id": [fragment("f", A, index=0, id="a"), fragment("f", B, index=1, id="a")],
    "objects": [fragment("f", {"a": 1}, index=0), fragment("f", {"b": 2}, index=1)],
    "interleaved": [
        *(fragment("f", "", index=0, id="a"), fragment("f", '{"b"', index=1, id="b")),
        *(fragment("", A, index=0, id=""), fragment(None, ":2}", index=1)),
    ],
    "names repeated": [
        *(fragment("f", '{"a":', index=0, id="a"), fragment("f", "1}", index=0, id="a")),
        fragment("f", B, index=1, id="b"),
    ],
    "a new id on each fragment": [
        *(fragment("f", '{"a":', index=0, id="a"), fragment(None, "1}", index=0, id="x")),
        fragment("f", B, index=1, id="b"),
    ],
    "a late name": [
        *(fragment(index=0, id="a"), fragment("f", A, index=0)),
        *(fragment("f", B, index=1, id="b"), fragment("", "", index=2)),
    ],
}


@pytest.mark.parametrize("chunks", TWO_CALLS.values(), ids=TWO_CALLS)
def test_chat_fragments_find_their_call(chunks):
    assert chat(*chunks).calls == [("f", {"a": 1}), ("f", {"b": 2})]


def test_chat_reads_the_legacy_call_and_an_unstreamed_answer():
    assert chat(chunk(function_call={"name": "f", "arguments": A})).calls == [("f", {"a": 1})]
    whole = b'{"choices":[{"message":{"content":"ok"},"finish_reason":"stop"}]}'
    assert play("chat", whole).reply.content[0].text == "ok"


@pytest.mark.parametrize(
    "fields",
    [["reasoning"], ["reasoning_content"], ["reasoning_text"], ["reasoning_content", "reasoning"]],
)
def test_chat_thinking_shows_once_and_returns_in_its_own_field(fields):
    outcome = chat(chunk(**dict.fromkeys(fields, "hm")), chunk(content="ok"))
    plain = {"role": "assistant", "content": "ok"}
    assert outcome.said("thinking") == "hm"
    assert replayed("chat", outcome) == plain | {fields[0]: "hm"}
    assert replayed("chat", outcome, echo_reasoning=False) == plain


def test_chat_reasoning_details_are_merged_and_returned():
    detail = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "x"}
    outcome = chat(
        chunk(reasoning="a", reasoning_details=[detail | {"text": "a", "signature": ""}]),
        chunk(reasoning="b", reasoning_details=[detail | {"text": "b"}]),
        chunk(reasoning_details=[detail | {"signature": "s"}, sealed, sealed], content="ok"),
    )
    assert outcome.said("thinking") == "ab"
    merged = detail | {"text": "ab", "signature": "s"}
    assert replayed("chat", outcome)["reasoning_details"] == [merged, sealed, sealed]


@pytest.mark.parametrize("where", ["call", "later fragment", "delta"])
def test_chat_extra_content_returns_on_the_first_call(where):
    extra = {"extra_content": {"google": {"thought_signature": "s"}}}
    first = {
        "call": [fragment("f", A, id="a", **extra)],
        "later fragment": [fragment("f", A, id="a"), fragment(**extra)],
        "delta": [chunk(**extra), fragment("f", A, id="a")],
    }[where]
    calls = replayed("chat", chat(*first, fragment("g", B, id="b")))["tool_calls"]
    assert [call.get("extra_content") for call in calls] == [extra["extra_content"], None]


def test_chat_content_may_be_a_list_or_a_refusal():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    outcome = chat(chunk(content=[thinking, {"type": "text", "text": "a"}]), chunk(refusal="b"))
    assert (outcome.said("thinking"), outcome.said("text")) == ("hm", "ab")


COUNTS = {"prompt_tokens": 10, "completion_tokens": 5}
CACHE = {"cached_tokens": 4, "cache_write_tokens": 1}


@pytest.mark.parametrize(
    ("event", "usage"),
    [
        ({"usage": COUNTS | {"prompt_tokens_details": CACHE}}, Usage(5, 5, 4, 1)),
        ({"usage": COUNTS | {"prompt_cache_hit_tokens": 4}}, Usage(6, 5, 4)),
        ({"usage": COUNTS | {"total_tokens": 40}}, Usage(10, 30)),
        ({"x_groq": {"usage": COUNTS}}, Usage(10, 5)),
        ({"choices": [{"usage": COUNTS}]}, Usage(10, 5)),
        ({"choices": None, "usage": {"prompt_tokens": None}}, Usage(1, 0)),
    ],
)
def test_chat_usage_is_the_last_reported(event, usage):
    assert chat({"usage": {"prompt_tokens": 1}}, event).reply.usage == usage


@pytest.mark.parametrize(
    ("reason", "kind"),
    [(None, "transient"), ("error", "transient"), ("content_filter", "fatal"), ("odd", "fatal")],
)
def test_chat_fails_without_a_good_finish_reason(reason, kind):
    assert play("chat", chunk(reason, content="a"), "[DONE]").error.kind == kind


def test_chat_an_error_after_the_finish_still_fails_and_keeps_the_usage():
    error = play("chat", chunk("stop"), {"error": {"code": 502}, "usage": COUNTS}).error
    assert (error.kind, error.usage) == ("transient", Usage(10, 5))


def event(kind, **fields):
    return {"type": f"response.{kind}"} | fields


def call_item(call_id, arguments="", **fields):
    return {
        "type": "function_call",
        "call_id": call_id,
        "name": "f",
        "arguments": arguments,
    } | fields


def message_item(text):
    return {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": text}]}


def test_responses_calls_are_assembled_without_indexes():
    outcome = play(
        "responses",
        event("output_item.added", item=call_item("a")),
        event("function_call_arguments.delta", item_id="a", delta=A),
        event("output_item.added", item=call_item("b")),
        event("function_call_arguments.delta", delta=B),
        event("output_item.done", item=call_item("a")),
        event("output_item.done", item=call_item("b", B)),
        event("completed"),
    )
    assert outcome.calls == [("f", {"a": 1}), ("f", {"b": 2})]


@pytest.mark.parametrize("output", [[], [call_item("a", '{"pa')], [call_item("a")]])
def test_responses_a_call_never_finished_is_transient(output):
    outcome = play(
        "responses",
        event("output_item.added", item=call_item("a")),
        event("function_call_arguments.delta", delta='{"pa'),
        event("completed", response={"output": output}),
    )
    assert outcome.error.kind == "transient"


def test_responses_takes_unstreamed_output_from_the_end():
    output = [message_item("ok"), call_item("a", A)]
    outcome = play("responses", event("completed", response={"output": output}))
    assert (outcome.said("text"), outcome.calls) == ("ok", [("f", {"a": 1})])


def test_responses_notices_a_lost_delta():
    done = event("output_item.done", item=message_item("Hello"))
    outcome = play("responses", event("output_text.delta", delta="lo"), done, event("completed"))
    assert outcome.error.kind == "transient"


def test_responses_items_return_in_order_with_late_encrypted_content():
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": []}
    sealed = reasoning | {"encrypted_content": "x"}
    outcome = play(
        "responses",
        event("output_item.added", item=reasoning),
        event("reasoning_summary_text.delta", summary_index=0, delta="a"),
        event("reasoning_summary_text.delta", summary_index=1, delta="b"),
        event("output_item.done", item=reasoning),
        event("output_item.done", item=message_item("ok") | {"phase": "commentary"}),
        event("output_item.done", item=call_item("a", A, id="fc_1")),
        event("completed", response={"output": [sealed]}),
    )
    assert outcome.said("thinking") == "a\n\nb"
    first, message, call, answer = replayed("responses", outcome)
    assert first == sealed
    assert (message["id"], message["phase"]) == ("msg_1", "commentary")
    assert (call["id"], call["call_id"], answer["call_id"]) == ("fc_1", "a", "a")


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ({"type": "error", "code": "rate_limit_exceeded", "message": "wait"}, "transient"),
        ({"type": "error", "error": {"code": "insufficient_quota"}}, "quota"),
        (event("failed", response={"error": {"code": "context_length_exceeded"}}), "overflow"),
        (event("failed"), "transient"),
        (
            event("incomplete", response={"incomplete_details": {"reason": "content_filter"}}),
            "fatal",
        ),
    ],
)
def test_responses_failures_are_sorted(ending, kind):
    assert play("responses", ending).error.kind == kind


def test_anthropic_signed_and_redacted_thinking_return_unchanged():
    start, *rest = wire.events("anthropic", Say(thinking="hm", calls=[Call("f", id="a")]))
    whole = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "", "signature": "s"},
    ]
    starts = [{"type": "content_block_start", "index": 9, "content_block": b} for b in whole]
    assert replayed("anthropic", play("anthropic", start, *starts, *rest))["content"] == [
        *whole,
        {"type": "thinking", "thinking": "hm", "signature": "signed"},
        {"type": "tool_use", "id": "a", "name": "f", "input": {}},
    ]


def anthropic_end(reason, **usage):
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}


def test_anthropic_later_counts_overwrite_earlier_ones():
    usage = {"input_tokens": 3, "output_tokens": 1, "cache_read_input_tokens": 7}
    start = {"type": "message_start", "message": {"usage": usage}}
    end = anthropic_end("end_turn", input_tokens=None, output_tokens=9)
    assert play("anthropic", start, end).reply.usage == Usage(3, 9, 7)


def test_anthropic_takes_an_input_that_came_whole():
    block = {"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}
    start = {"type": "content_block_start", "index": 0, "content_block": block}
    assert play("anthropic", start, anthropic_end("tool_use")).calls == [("f", {"a": 1})]


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (anthropic_end("refusal"), "fatal"),
        (anthropic_end("pause_turn"), "transient"),
        ({"type": "message_stop"}, "transient"),
        ({"type": "error", "error": {"type": "rate_limit_error"}}, "transient"),
        ({"type": "error", "error": {"type": "invalid_request_error"}}, "fatal"),
    ],
)
def test_anthropic_failures_are_sorted(ending, kind):
    assert play("anthropic", ending).error.kind == kind
