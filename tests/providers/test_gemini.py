"""Gemini's own protocol."""

import base64

import pytest

from rho_fsm import Agent, RunError
from rho_fsm.messages import File, ToolCall, Usage
from rho_fsm.providers import OpenAIChat
from tests.providers.cloud_rig import gemini
from tests.providers.rig import ask, assistant, play, request, result, user
from tests.providers.vendor_rig import Vendor, refusing, run
from tests.support.server import Call, Say

END = gemini(finishReason="STOP")
DUMMY = base64.b64encode(b"skip_thought_signature_validator").decode()


def add(a: int) -> int:
    return a + 1


def calling(signature=None, **fields):
    signed = {"thoughtSignature": signature} if signature else {}
    return {"functionCall": {"name": "add", "args": {"a": 1}, **fields}, **signed}


def test_signatures_and_ids_return_on_their_own_parts():
    parts = [
        {"text": "One."},
        calling("c2ln"),
        calling(id="g7"),
        {"text": "", "thoughtSignature": "dA=="},
    ]
    vendor = Vendor("gemini", [gemini({"text": "Hm.", "thought": True}, *parts), END])
    run(vendor.agent(tools=[add]))
    _, made, answers = vendor.bodies[1]["contents"]
    answer = {"name": "add", "response": {"output": "2"}}
    assert made["parts"] == parts
    assert [each["functionResponse"] for each in answers["parts"]] == [
        answer,
        answer | {"id": "g7"},
    ]


def test_a_session_from_the_compatible_endpoint_goes_on(tmp_path):
    vendor = Vendor("gemini", Say(calls=[Call("add", {"a": 1})]))
    address = "https://generativelanguage.googleapis.com/v1beta/openai"
    old = OpenAIChat(base_url=address, api_key="the-key", client=vendor.client)
    settings = {"tools": [add], "session": tmp_path / "s"}
    assert (
        run(Agent(vendor.model, provider=old, **settings)).entries[-1].message.provider == "gemini"
    )
    assert run(vendor.agent(**settings)).text == "ok"
    assert vendor.bodies[-1]["contents"][1]["parts"] == [calling(DUMMY)]


@pytest.mark.parametrize("model", ["gemini-2.5-pro", "gemini-3-pro"])
def test_a_document_in_a_result_goes_inside_it_or_after_it(model):
    vendor, pdf = Vendor("gemini"), File("QUJD", "application/pdf")
    history = user("a"), assistant(ToolCall("c", "f")), result("c", "no", pdf, is_error=True)
    ask(vendor.provider, request(*history, model=model))
    answers, *after = vendor.bodies[0]["contents"][2:]
    (answer,) = [each["functionResponse"] for each in answers["parts"]]
    assert answer["response"] == {"error": "no"}
    holder = after[0] if "2.5" in model else answer
    assert holder["parts"][-1] == {"inlineData": {"mimeType": "application/pdf", "data": "QUJD"}}


def test_a_reply_that_is_broken_off_is_asked_for_again_and_both_parts_are_charged():
    counts = {"usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": 1}}
    first = gemini({"text": "a"}, finishReason="CONTINUATION", continuationToken="dG9r") | counts
    vendor = Vendor("gemini", [first], [gemini({"text": "b"}), END | counts])
    outcome = ask(vendor.provider)
    assert (outcome.said("text"), outcome.reply.usage) == ("ab", Usage(10, 2))
    assert vendor.bodies[1] == vendor.bodies[0] | {"continuationToken": "dG9r"}
    endless = ask(Vendor("gemini", *[[first]] * 20).provider).error
    assert (endless.kind, endless.usage) == ("fatal", Usage(55, 11))


@pytest.mark.parametrize(
    ("events", "kind"),
    [
        ([gemini({"text": "a"})], "transient"),
        ([gemini({"text": "a"}), END, gemini({"text": "b"})], "transient"),
        ([gemini({"executableCode": {"code": "1"}}), END], "transient"),
        ([gemini(calling(willContinue=True)), END], "transient"),
        ([gemini(calling()) | {"responseId": "a"}, END | {"responseId": "b"}], "transient"),
        ([gemini({"text": 7}), END], "transient"),
        ([gemini(calling(partialArgs=[{"jsonPath": "$.a[9]", "boolValue": True}]))], "transient"),
        ([gemini(finishReason="MALFORMED_FUNCTION_CALL")], "transient"),
        ([gemini(finishReason="MALFORMED_RESPONSE")], "transient"),
        ([{"error": {"code": 503, "message": "Overloaded."}}], "transient"),
        ([gemini(finishReason="RECITATION")], "fatal"),
        ([{"promptFeedback": {"blockReason": "SAFETY"}}], "fatal"),
    ],
)
def test_failures_are_sorted(events, kind):
    assert play("gemini", *events).error.kind == kind


def test_arguments_that_stream_by_path_are_put_together():
    pieces = [
        {"jsonPath": "$.to[0].name", "stringValue": "An"},
        {"jsonPath": "$.to[0].name", "stringValue": "n"},
        {"jsonPath": "$['a b']", "numberValue": 0},
        {"jsonPath": "$.to[1]", "nullValue": None},
    ]
    outcome = play("gemini", gemini(calling(partialArgs=pieces)), END)
    assert outcome.calls == [("add", {"to": [{"name": "Ann"}, None], "a b": 0})]


def test_a_blocked_prompt_does_not_spoil_the_next():
    blocked = [{"promptFeedback": {"blockReason": "SAFETY"}}]
    vendor = Vendor("gemini", blocked, blocked)
    agent = vendor.agent()
    with pytest.raises(RunError, match="blocked"):
        run(agent, "Bad.")
    assert run(agent, "Good.").text == "ok" and "Bad." not in str(vendor.bodies[-1])


def test_the_key_is_in_no_error_and_a_models_name_stays_in_its_place():
    vendor = Vendor("gemini", refusing("the-key is wrong", 403))
    assert "the-key" not in str(ask(vendor.provider, request(model="../x?y")).error)
    assert (
        vendor.requests[0].url.raw_path
        == b"/v1beta/models/..%2Fx%3Fy:streamGenerateContent?alt=sse"
    )
