"""Replies and refusals that vendors really give, each of which once went wrong."""

import httpx
import pytest

from rho_fsm import RunError
from rho_fsm.providers import Azure, OpenAIChat
from tests.providers.cloud_rig import Transport, gemini
from tests.providers.rig import ask, mocked, play, request
from tests.providers.vendor_rig import (
    REASONING,
    THOUGHT,
    Vendor,
    message,
    refusing,
    response,
    run,
    said,
)

PAY = {"type": "tool_use", "id": "c", "name": "pay", "input": {"cents": 5}}


def test_a_second_message_inside_the_first_is_a_transient_failure():
    starts = [{"type": "message_start", "message": {"id": name}} for name in "ab"]
    _, call, *end = message("tool_use", PAY)
    assert play("anthropic", starts[0], call, starts[1], call, *end).error.kind == "transient"


def test_an_empty_text_between_two_thoughts_goes_back_as_it_came(tmp_path):
    blocks = [THOUGHT, {"type": "text", "text": ""}, THOUGHT, {"type": "text", "text": "Yes."}]
    vendor = Vendor("anthropic", message("end_turn", *blocks))
    for _ in range(2):
        run(vendor.agent(session=tmp_path / "s"))
    assert vendor.bodies[1]["messages"][1]["content"] == blocks


REDACTED = {"type": "redacted_thinking", "data": "sealed"}
SIGNED_CALL = {"functionCall": {"name": "f"}, "thoughtSignature": "sealed"}


@pytest.mark.parametrize(
    ("api", "first", "words"),
    [
        ("anthropic", message("tool_use", THOUGHT, PAY), "thinking blocks cannot be modified"),
        ("anthropic", message("tool_use", REDACTED, PAY), "Invalid `data` in `redacted_thinking`"),
        ("gemini", [gemini(SIGNED_CALL, finishReason="STOP")], "Corrupted thought signature"),
        ("responses", response(REASONING, said("a")), "without its required following item"),
        ("responses", response(REASONING, said("a")), "Words that nobody has seen yet"),
    ],
)
def test_a_session_recovers_from_a_refused_signature(api, first, words):
    vendor = Vendor(api, first, refusing(words))
    agent = vendor.agent()
    run(agent)
    assert run(agent).text == run(agent).text == "ok"
    assert [each for each in vendor.bodies if "sealed" in str(each)] == [vendor.bodies[1]]


def test_a_prompt_that_azure_filters_does_not_spoil_the_next():
    def filtered(_):
        return httpx.Response(400, json={"error": {"code": "content_filter", "message": "No."}})

    vendor = Vendor("responses", filtered, filtered)
    vendor.provider = Azure(
        base_url="https://a.openai.azure.com", api_key="k", client=vendor.client
    )
    agent = vendor.agent()
    with pytest.raises(RunError):
        run(agent, "Bad.")
    assert run(agent, "Good.").text == "ok" and "Bad." not in str(vendor.bodies[-1])


TPM = "for gpt-5 on tokens per min (TPM): Limit 200000, "


@pytest.mark.parametrize(
    ("status", "words", "aws_type", "kind"),
    [
        (429, f"Request too large {TPM}Requested 202304.", "", "overflow"),
        (429, f"Rate limit reached {TPM}Used 190000, Requested 20230.", "", "transient"),
        (424, "The model failed.", "ModelStreamErrorException:http://x.test/", "transient"),
        (400, "Over what you may use.", "ServiceQuotaExceededException:http://x.test/", "quota"),
        (400, "Over what you may use.", "ValidationException", "fatal"),
    ],
)
def test_refusals_are_sorted(status, words, aws_type, kind):
    answer = httpx.Response(status, json={"message": words}, headers={"x-amzn-errortype": aws_type})
    assert ask(mocked("anthropic", lambda _: answer)).error.kind == kind


def test_a_call_inside_the_start_of_a_message_is_read():
    start = {"type": "message_start", "message": {"content": [PAY], "stop_reason": "tool_use"}}
    assert play("anthropic", start, {"type": "message_stop"}).calls == [("pay", {"cents": 5})]


def test_the_answer_alone_is_the_result(tmp_path):
    items = said("Let me check.", phase="commentary"), said("42", "msg_2", phase="final_answer")
    vendor = Vendor("responses", response(*items), response(*items), response(items[0]))
    assert run(vendor.agent(session=tmp_path / "s")).text == "42"
    stored = vendor.agent(session=tmp_path / "s").entries[-1].message
    assert (stored.text, stored.answer) == ("Let me check.\n\n42", "42")
    assert run(vendor.agent(output=int)).output == 42
    assert run(vendor.agent()).text == "Let me check."


@pytest.mark.parametrize(
    ("address", "model", "asked", "level"),
    [
        ("api.mistral.ai", "mistral-small-latest", "medium", "high"),
        ("api.groq.com", "qwen/qwen3.8-27b", "xhigh", "high"),
        ("api.groq.com", "qwen/qwen3-32b", "xhigh", "default"),
        ("api.groq.com", "qwen/qwen3-32b", "none", "none"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_model_takes(address, model, asked, level):
    vendor = Vendor("chat")
    provider = OpenAIChat(base_url=f"https://{address}/v1", api_key="k", client=vendor.client)
    ask(provider, request(model=model, effort=asked))
    assert vendor.bodies[0]["reasoning_effort"] == level


@pytest.mark.parametrize(
    ("model", "asked", "setting"),
    [
        ("gemini-3.8-flash", "max", {"thinkingLevel": "HIGH"}),
        ("gemini-3.8-flash", "none", {"thinkingLevel": "LOW"}),
        ("gemini-2.5-flash", "max", {"thinkingBudget": 24576}),
        ("gemini-2.5-pro", "none", {"thinkingBudget": 512}),
    ],
)
def test_so_it_does_for_gemini(model, asked, setting):
    vendor = Vendor("gemini")
    ask(vendor.provider, request(model=model, effort=asked))
    config = vendor.bodies[0]["generationConfig"]["thinkingConfig"]
    assert config == {"includeThoughts": True} | setting


@pytest.mark.parametrize("model", ["gpt-6.2", "gpt-6.3-mini"])
def test_a_system_prompt_that_would_not_be_cached_leads_the_input(model):
    vendor = Vendor("responses")
    ask(vendor.provider, request(model=model, system="Be brief."))
    (body,) = vendor.bodies
    assert "instructions" not in body and body["input"][0] == {
        "role": "developer",
        "content": [{"type": "input_text", "text": "Be brief."}],
    }


@pytest.mark.parametrize(("cause", "kind"), [(ConnectionError(), "transient"), (None, "fatal")])
def test_a_network_failure_while_azure_renews_a_token_is_transient(cause, kind):
    class Credential:
        def get_token(self, scope):
            raise RuntimeError("Authentication failed.") from cause

    address, client = "https://a.openai.azure.com", Transport().client
    assert ask(Azure(base_url=address, credentials=Credential(), client=client)).error.kind == kind


def test_a_deadline_on_reasoning_gives_a_cut_off_reply():
    details = {"incomplete_details": {"reason": "reasoning_deadline_exceeded"}}
    assert play("responses", {"type": "response.incomplete", "response": details}).reply.truncated
