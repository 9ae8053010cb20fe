import itertools

import pytest

from rho_fsm.errors import FormatError
from rho_fsm.verify import check_trace
from tests.verify.traces import PI, as_file, our_trace, pi_trace

RUN = pi_trace("pi-two-tools")
SECOND_TURN = max(index for index, event in enumerate(RUN) if event["type"] == "turn_start")


def broken(trace):
    return [found.invariant for found in check_trace(as_file(trace)).violations]


def update(kind, **fields):
    inner = {"type": kind, "contentIndex": 0, **fields}
    return {"type": "message_update", "assistantMessageEvent": inner}


def run_of(reply, *updates):
    reply = {"role": "assistant", "content": [], "stopReason": "stop"} | reply
    return [
        {"type": "agent_start"},
        {"type": "turn_start"},
        {"type": "message_start", "message": reply},
        *updates,
        {"type": "message_end", "message": reply},
        {"type": "turn_end", "message": reply, "toolResults": []},
        {"type": "agent_end", "messages": [reply]},
    ]


FAILED = run_of({"stopReason": "error", "errorMessage": "overloaded"})


def retry(attempt):
    return {"type": "auto_retry_start", "attempt": attempt, "maxAttempts": 2, "delayMs": 2000}


@pytest.mark.parametrize("name", PI)
def test_dropping_or_doubling_an_event_of_a_real_trace_fails(name):
    trace = pi_trace(name)
    assert check_trace(PI[name]).ok
    for index, event in enumerate(trace):
        # pi repairs a call's arguments, so their deltas need not add up.
        if event.get("assistantMessageEvent", {}).get("type") != "toolcall_delta":
            assert broken(trace[:index] + trace[index + 1 :]), index
            assert broken(trace[: index + 1] + trace[index:]), index


def test_json_mode_and_our_own_events_share_a_file():
    lean = [
        {key: value for key, value in event.items() if key != "message"}
        if event["type"] == "message_update"
        else event
        for event in RUN
    ]
    note = {"role": "custom", "customType": "note", "content": "hello"}
    lean[2:2] = [{"type": kind, "message": note} for kind in ("message_start", "message_end")]
    lean.insert(9, {"type": "queue_update", "steering": ["more"], "followUp": []})
    whole = [{"type": "session", "version": 3}, *lean, {"type": "agent_settled"}]
    assert not broken(whole + our_trace("tour") + whole)


def test_tools_may_run_one_by_one_with_each_result_after_its_end():
    first = next(index for index, event in enumerate(RUN) if "toolCallId" in event)
    start_a, start_b, end_b, end_a, *results = RUN[first : first + 8]
    batch = [start_a, end_a, *results[:2], start_b, end_b, *results[2:]]

    def with_batch(events):
        return broken(RUN[:first] + events + RUN[first + 8 :])

    assert not with_batch(batch)
    assert with_batch(batch[4:] + batch[:4]) == ["results-in-call-order"]
    assert with_batch([start_a, *results[:2], end_a, *batch[4:]])
    for index in range(len(batch)):
        assert with_batch(batch[:index] + batch[index + 1 :])
        assert with_batch(batch[: index + 1] + batch[index:])


@pytest.mark.parametrize("prefix", ["", "auto_"])
@pytest.mark.parametrize("reason", ["threshold", "overflow", "manual"])
@pytest.mark.parametrize("place", [0, SECOND_TURN, len(RUN) - 1, len(RUN)])
def test_a_compaction_is_a_pair_between_turns_or_runs(prefix, reason, place):
    start = {"type": f"{prefix}compaction_start", "reason": reason}
    end = {"type": f"{prefix}compaction_end", "result": {"summary": "So far."}, "aborted": False}
    assert not broken([*RUN[:place], start, end, *RUN[place:]])
    for wrong in ([start], [end], [start, start, end], [start, end, end]):
        assert broken(RUN[:place] + wrong + RUN[place:]) == ["compaction-brackets"]


def test_a_refusal_to_compact_again_has_no_start():
    assert not broken([*FAILED, {"type": "compaction_end", "errorMessage": "recovery failed"}])


def test_retries_are_counted_across_runs():
    def attempts(*numbers, last):
        ending = {"type": "auto_retry_end", "success": True, "attempt": last}
        failures = itertools.chain(*([*FAILED, retry(number)] for number in numbers))
        return [*failures, *RUN[:-2], ending, *RUN[-2:]]

    assert not broken(attempts(1, 2, last=2) + attempts(1, last=1))
    for wrong in ([2], [1, 1], [1, 2, 3]):
        assert "retries-bounded" in broken(attempts(*wrong, last=wrong[-1]))
    assert broken(attempts(1, last=2)) == ["retries-bounded"]


def test_one_fault_among_retried_runs_gives_one_violation():
    ending = {"type": "auto_retry_end", "success": True, "attempt": 2}
    trace = [*FAILED, retry(1), *FAILED, retry(2), *RUN[:-2], ending, *RUN[-2:]]
    trace += [*FAILED, retry(1), *RUN, ending | {"attempt": 1}]
    assert not broken(trace)
    for index, event in enumerate(trace[:-1]):
        if event.get("assistantMessageEvent", {}).get("type") != "toolcall_delta":
            assert len(broken(trace[:index] + trace[index + 1 :])) == 1, (index, event)
            assert len(broken(trace[: index + 1] + trace[index:])) == 1, (index, event)


def test_thinking_must_add_up_save_where_pi_rewrites_it():
    def thought(api, delta, **block):
        updates = [update(f"thinking_{edge}", delta=delta) for edge in ("start", "delta", "end")]
        return broken(run_of({"api": api, "content": [{"type": "thinking", **block}]}, *updates))

    assert not thought("openai-responses", "Hm.\n\n", thinking="Hm.")
    assert not thought("anthropic-messages", "", thinking="[redacted]", redacted=True)
    assert thought("anthropic-messages", "Hm.\n\n", thinking="Hm.") == ["deltas-add-up"]
    assert thought("openai-responses", "Hm.", thinking="Hm. Yes.") == ["deltas-add-up"]


def test_a_field_of_the_wrong_type_is_never_a_crash():
    trace = [*run_of({}, update("text_start"), update("text_end")), retry(1)]
    trace += [{"type": "auto_retry_end", "attempt": 1}, *[e for e in RUN if "toolCallId" in e]]
    refusals = []
    for index, event in enumerate(trace[1:], 1):
        for key, wrong in itertools.product(event, (None, 1, "x", [1], {"role": 1})):
            try:
                broken([*trace[:index], event | {key: wrong}])
            except FormatError as error:
                refusals.append(str(error).startswith(f"line {index + 1}: "))
    assert refusals and all(refusals)
