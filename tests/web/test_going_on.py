"""No earlier request spoils a later one, with the official clients in Node."""

import base64
import random

import pytest

from rho_fsm import ToolOutput
from rho_fsm.messages import File, Image
from rho_fsm.verify import check_trace
from tests.web.tabs import LOWEST_AI, with_the_lowest_ai

pytestmark = pytest.mark.slow

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
PDF = b"%PDF-1.4\n%%EOF\n"
only_ag_ui = pytest.mark.parametrize("shop", [None], indirect=True)


def forget_refusals():
    """As if the next request went to another process."""
    pytest.importorskip("rho_fsm.web._refusals")._by_receipt.clear()


def file(data, name="a.txt"):
    return {"name": name, "data": base64.b64encode(data).decode()}


def attached(message):
    return [base64.b64decode(b.data) for b in message.content if isinstance(b, File | Image)]


def works(tab, text="hello"):
    shown = tab.say(text)
    assert (shown.errors, shown.lines[-1]) == ([], ["assistant", f"Well, {text}"])
    return shown


@pytest.mark.parametrize("status", [403, 422])
def test_a_message_runs_after_a_refused_approval(shop, status):
    shop.options["may_answer"] = lambda request, call: status != 403
    tab = shop.open()
    tab.say("pay 1")
    assert tab.do("approve", edit={"order": "x" if status == 422 else 1}).statuses == [status]
    works(tab)
    works(tab, "again")
    assert shop.ran == []


def test_a_message_runs_after_a_refused_result(shop):
    tab = shop.open()
    tab.say("locate 1")
    assert tab.do("give", text="rude").statuses == [422]
    works(tab)
    assert "rude" not in repr(shop.store.load())


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize(
    ("prompt", "answer", "result"), [("pay 1", "approve", "Paid 1"), ("locate 1", "give", "Lima")]
)
def test_a_refused_message_does_not_block_an_answer(shop, prompt, answer, result, elsewhere):
    tab = shop.open()
    tab.say(prompt)
    stored = shop.store.load()
    for message in ({"text": "rude"}, {"text": "read", "files": [file(b"\xff\xfe\xe9")]}):
        assert (tab.do("say", **message).statuses, shop.store.load()) == ([422], stored)
    if elsewhere:
        forget_refusals()
    shown = tab.do(answer, **({"text": result} if answer == "give" else {}))
    assert (shown.errors, shop.lines[-1]) == ([], ["assistant", f"Well, {result}"])
    assert ["assistant", f"Well, {result}"] in shown.lines
    works(tab)


@only_ag_ui
def test_a_refused_message_denies_nothing_and_does_not_block_a_denial(shop):
    tab = shop.open()
    tab.say("pay 1")
    assert tab.say("rude").statuses == [422]
    assert len(shop.make_agent().pending) == 1
    shown = tab.do("cancel")
    assert (shown.errors, shown.waits, shown.lines, shop.ran) == ([], [], shop.lines, [])


def test_an_approval_beside_a_new_message_that_is_refused_changes_nothing(shop):
    tab = shop.open()
    tab.say("pay 1")
    stored = shop.store.load()
    assert (tab.do("approve", text="rude").statuses, shop.store.load()) == ([422], stored)


def test_an_invalid_edit_beside_a_message_changes_nothing_and_blocks_no_later_one(shop):
    tab = shop.open()
    tab.say("pay 1")
    stored = shop.store.load()
    shown = tab.do("approve", edit={"order": "x"}, text="thanks")
    assert (shown.statuses, shop.store.load()) == ([422], stored)
    works(tab)
    assert shop.ran == []


def test_an_answer_that_one_process_refused_blocks_no_message_in_another(shop):
    tab = shop.open()
    tab.say("pay 1")
    assert tab.do("approve", edit={"order": "x"}).statuses == [422]
    forget_refusals()
    works(tab)


@with_the_lowest_ai
def test_an_attempt_that_is_discarded_leaves_the_page(shop):
    shown = shop.open().say("stumble 1")
    assert (shown.errors, shown.lines) == ([], shop.lines)
    assert shown.resets == (shop.version in (7, LOWEST_AI))


def test_an_edit_that_swaps_the_attachment_runs_once_with_the_new_file(shop):
    tab = shop.open()
    tab.say("read", files=[file(b"old")])
    tab.do("edit", text="read", files=[file(b"new")])
    assert tab.do("postAgain").statuses == [200]
    assert [attached(r.messages[-1]) for r in shop.model.requests] == [[b"old"], [b"new"]]


def test_an_edit_after_a_reload_keeps_the_attachment_that_it_still_names(shop):
    tab = shop.open()
    tab.say("read", files=[file(b"kept")])
    tab.do("edit", text=tab.do("reload").lines[0][1] + " slowly")
    [prompt] = shop.model.requests[-1].messages
    assert (prompt.text, attached(prompt)) == ("read slowly", [b"kept"])


def test_a_message_can_be_edited_while_its_call_waits(shop):
    tab = shop.open()
    tab.say("pay 1")
    assert tab.do("edit", text="no").lines == [["user", "no"], ["assistant", "Well, no"]]


def test_regenerating_works_after_check_input_changed_the_text(shop):
    shop.settings["check_input"] = lambda text: text.replace("4111", "7")
    tab = shop.open()
    tab.say("ship 4111")
    shown = tab.do("regenerate")
    assert (shown.statuses, shown.lines[-1][1]) == ([200], "Well, Shipped 7")
    assert (shop.ran, len(shop.model.requests)) == ([7], 3)


@pytest.mark.parametrize("told", [False, True])
def test_regenerating_keeps_a_resolution_and_a_notice(shop, told):
    tab = shop.open()
    tab.say("crash 1")
    if told:
        works(tab)
    office = shop.make_agent()
    office.resolve(office.unresolved[0].id, happened=True)
    office.notify("The customer is a VIP.")
    for _ in range(2):
        assert tab.do("regenerate").errors == []
        context = "\n".join(message.text for message in shop.model.requests[-1].messages)
        assert (context.count("unknown, took effect"), context.count("VIP")) == (1, 1)
    assert (shop.make_agent().unresolved, shop.ran) == ([], [1])
    assert check_trace(shop.store).ok


def test_regenerating_and_editing_keep_a_late_result(shop):
    tab = shop.open()
    tab.say("locate 1")
    works(tab, "news?")
    office = shop.make_agent()
    office.give_result(office.unresolved[0].id, ToolOutput("Lima"))
    for command in ("regenerate", "edit"):
        assert tab.do(command, text="well?").errors == []
        assert sum("Lima" in message.text for message in shop.model.requests[-1].messages) == 1
    assert shop.make_agent().unresolved == []


@only_ag_ui
def test_the_pages_context_reaches_the_model_screened_and_only_when_it_changes(shop):
    shop.settings["check_input"] = lambda text: text.replace("4111", "****")
    tab, context = shop.open(), [{"description": "The card", "value": "4111"}]
    for given in (context, context, []):
        tab.say("hello", context=given)
    request = shop.model.requests[-1]
    told = [message.text for message in request.messages if "page" in message.text]
    assert [text.rpartition("\n")[2] for text in told] == [
        "The card: ****",
        "The user's page no longer gives any context.",
    ]
    assert "card" not in (request.system or "") and "4111" not in repr(shop.store.load())
    assert check_trace(shop.store).ok


def test_the_host_can_read_the_body(shop):
    bodies, make_agent = [], shop.make_agent

    async def reading(request, thread_id):
        bodies.append(await request.json())
        return make_agent(request, thread_id)

    shop.make_agent = reading
    more = {"forwardedProps": {"plan": "gold"}}
    tab = shop.open()
    tab.say("hello", **({"body": more} if shop.version else more))
    assert bodies[0]["forwardedProps"] == {"plan": "gold"} and (
        shop.version or "state" in bodies[0]
    )
    assert tab.do("reload").errors == []


def test_a_pages_tool_answers_with_an_image_a_pdf_and_a_screened_text(shop):
    shop.settings["check_input"] = lambda text: text.replace("4111", "****")
    tab = shop.open()
    tab.say("locate 1")
    files = [file(PNG, "map.png"), file(PDF, "4111.pdf"), file(b"Card 4111")]
    assert tab.do("give", text="Here", files=files).errors == []
    result = shop.model.requests[-1].messages[-1]
    assert (result.text, attached(result)) == ("Here\nCard ****", [PNG, PDF])
    assert result.content[-1].name == "****.pdf"


def test_a_chat_goes_on_after_large_photos_and_after_one_that_is_too_large(shop):
    tab = shop.open()
    for number in range(4):
        photo = PDF + random.Random(number).randbytes(4_300_000)
        assert tab.say("look", files=[file(photo)]).statuses == [200]
        assert attached(shop.model.requests[-1].messages[-1]) == [photo]
    assert tab.say("look", files=[file(PDF + bytes(13_000_000))]).statuses == [413]
    works(tab)


@only_ag_ui
def test_the_older_binary_part_is_read(shop):
    tab, text = shop.open(), {"type": "text", "text": "look"}
    binary = {"type": "binary", "mimeType": "image/png"}
    assert tab.say("", content=[text, binary | file(PNG)]).errors == []
    assert attached(shop.model.requests[-1].messages[-1]) == [PNG]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_refusal_names_the_file_that_cannot_be_read(shop, encoding):
    tab = shop.open()
    files = [file(b"fine"), file("café;1".encode(encoding), "prices.csv"), file(PNG, "b.png")]
    [error] = tab.say("read", files=files).errors
    assert "Attachment 2 (prices.csv)" in error and "UTF-8" in error
    works(tab)
