"""Files reach the model, and nothing that a server refuses leaves a session stuck."""

import base64
import json

import httpx
import pytest

from rho_fsm import Agent, RunError, ToolOutput
from rho_fsm.messages import File, Image, ToolCall
from tests.providers.rig import (
    answering,
    ask,
    assistant,
    every_api,
    mocked,
    request,
    result,
    sent,
    user,
)
from tests.support.server import Call, Fail, Say, Server

GOOD, OTHER, BAD, WORSE = [Image.load(b"\x89PNG" + bytes([n]) * 9) for n in range(4)]
PDF = File(base64.b64encode(b"%PDF-1.7").decode(), "application/pdf", "report.pdf")
LEFT_OUT = "the server refused it"
REFUSALS = [
    (400, "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum"),
    (400, "At least one of the image dimensions exceed max allowed size: 8000 pixels"),
    (404, "No endpoints found that support image input"),
    (500, "image input is not supported"),
    (500, "failed to process inputs: image: unknown format"),
    (403, "Your input was flagged"),
    (400, "messages[0].content must be a string"),
    (413, "Request Entity Too Large"),
]


class Picky:
    """A provider whose server refuses any request for which `refuses(body)` holds."""

    def __init__(self, api, refuses, status=400, message="Could not process image"):
        self.bodies, self.cache = [], {}

        def handle(http_request):
            self.bodies.append(http_request.content.decode())
            if refuses(self.bodies[-1]):
                return httpx.Response(status, json={"error": {"message": message}})
            return answering(api, [])(http_request)

        self.provider = mocked(api, handle)

    def ask(self, *messages, model="m"):
        return ask(self.provider, request(*messages, model=model, cache=self.cache))


def holding(*parts):
    return lambda body: any(part.data in body for part in parts)


def from_a_tool(*images, call_id="c"):
    return assistant(ToolCall(call_id, "f")), result(call_id, *images)


@every_api
def test_a_pdf_goes_in_each_protocols_form_and_a_text_as_text(api):
    notes = File(base64.b64encode("café".encode()).decode(), "text/plain", 'a "b".txt')
    body = sent(api, request(user("Read.", PDF, notes)))
    _, pdf, text = body.get("input", body.get("messages"))[0]["content"]
    named = {"filename": "report.pdf", "file_data": f"data:application/pdf;base64,{PDF.data}"}
    source = {"type": "base64", "media_type": "application/pdf", "data": PDF.data}
    forms = {
        "chat": {"type": "file", "file": named},
        "responses": {"type": "input_file"} | named,
        "anthropic": {"type": "document", "source": source, "title": "report.pdf"},
    }
    assert (pdf, text["text"]) == (forms[api], '<file name="a \\"b\\".txt">\ncafé\n</file>')


@every_api
def test_a_stored_part_that_is_mislabelled_or_damaged_is_mended(api):
    body = str(sent(api, request(user(Image(GOOD.data, "image/jpeg"), File("/w==", "text/plain")))))
    assert "image/png" in body and "image/jpeg" not in body and "damaged" in body


@every_api
@pytest.mark.parametrize(("status", "message"), REFUSALS)
def test_a_tools_refused_image_gives_way_to_a_placeholder(api, status, message):
    server = Picky(api, holding(BAD), status, message)
    history = (user("Look."), *from_a_tool(BAD))
    assert server.ask(*history).reply and LEFT_OUT in server.bodies[-1]
    assert server.ask(*history, assistant("ok"), user("Next.")).reply
    assert len(server.bodies) == 3  # The refusal is remembered.


@every_api
def test_only_the_refused_image_is_left_out(api):
    server = Picky(api, holding(BAD))
    assert server.ask(user(GOOD), *from_a_tool(OTHER, BAD)).reply
    assert GOOD.data in server.bodies[-1] and OTHER.data in server.bodies[-1]


def test_several_bad_images_do_not_cost_the_newest_good_one():
    server = Picky("chat", holding(BAD, WORSE))
    assert server.ask(user(BAD), user(WORSE), *from_a_tool(GOOD)).reply
    assert GOOD.data in server.bodies[-1]


def test_when_there_are_too_many_images_the_oldest_go():
    server = Picky("chat", lambda body: body.count("base64") > 1, message="Too many images")
    assert server.ask(user(GOOD)).reply
    assert server.ask(user(GOOD), *from_a_tool(OTHER)).reply
    assert OTHER.data in server.bodies[-1]


@every_api
@pytest.mark.parametrize("message", ["The PDF is not valid", "Bad request", "prompt is too long"])
@pytest.mark.parametrize("later_process", [False, True])
def test_a_refused_file_in_the_prompt_is_an_error_and_the_next_prompt_works(
    api, message, later_process
):
    server = Picky(api, holding(PDF), message=message)
    error = server.ask(user("Read.", PDF)).error
    assert message in str(error) and "has the file 'report.pdf' attached" in str(error)
    if later_process:
        server.cache = {}
    assert server.ask(user("Read.", PDF), user("Then this.", GOOD)).reply
    assert LEFT_OUT in server.bodies[-1] and GOOD.data in server.bodies[-1]
    assert server.ask(user("Read.", PDF), user("Once more.", PDF)).error


def test_a_failure_with_another_cause_is_reported_and_withholds_nothing():
    broken = [True]
    server = Picky("chat", lambda body: broken, message="Unknown parameter")
    history = (user(GOOD), assistant("ok"), user("Next."))
    assert str(server.ask(*history).error).endswith("Unknown parameter")
    broken.clear()
    assert server.ask(*history).reply and GOOD.data in server.bodies[-1]


@pytest.mark.parametrize(("status", "message"), [(400, "prompt is too long"), (429, "image")])
def test_an_overflow_or_a_rate_limit_costs_no_image(status, message):
    server = Picky("chat", holding(GOOD), status, message)
    assert server.ask(user("Look."), *from_a_tool(GOOD)).error and len(server.bodies) == 1


def test_another_model_is_shown_what_one_refused():
    server = Picky("chat", lambda body: BAD.data in body and "blind" in body)
    history = (user("Look."), *from_a_tool(BAD))
    assert server.ask(*history, model="blind").reply
    assert server.ask(*history, model="sighted").reply and BAD.data in server.bodies[-1]


@every_api
def test_a_session_outlives_refused_images_also_when_it_is_reopened(api, tmp_path):
    def look() -> ToolOutput:
        return ToolOutput("A picture.", images=[WORSE])

    def text_only(received):
        if holding(BAD, WORSE)(json.dumps(received.body)):
            return Fail(400, "This model does not support images")
        return script.pop(0)

    script = [Say(calls=[Call("look")]), "first", "second"]
    with Server(default=text_only) as server:
        options = {"provider": server.provider(api), "tools": [look], "session": tmp_path / "s"}
        agent = Agent("m", **options)
        with pytest.raises(RunError, match="has an image attached"):
            agent.run_sync("Look.", images=[BAD])
        assert agent.run_sync("Use the tool.").text == "first"
        assert Agent("m", **options).run_sync("Go on.").text == "second"
    assert not server.rejected and BAD.data in (tmp_path / "s").read_text()
