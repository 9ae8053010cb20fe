from attrs import evolve

from rho_fsm import core, from_json
from rho_fsm.core import inputs
from rho_fsm.core.log._request import Conversation
from rho_fsm.messages import Text, Thinking, ToolCall
from rho_fsm.model import Reply
from tests.core.rig import Rig, model

MAIN = model("main")
SIGNED = (Thinking("hm", "sig"), Text("so", "id"), ToolCall("a", "read", signature="call"))


def with_signed_reply(rig):
    rig.prompt().give(inputs.ModelReplied(rig.waiting[0].id, Reply(SIGNED)))
    return rig.finish("a")


def pi_log(*records):
    return [
        from_json(
            {"id": str(n), "parentId": str(n - 1) if n else None, "type": "message", **record}
        )
        for n, record in enumerate(records)
    ]


def said(role, content, **more):
    return {"message": {"role": role, "content": content, **more}}


def texts(log):
    return [message.text for message in core.build_messages(log, MAIN)]


def test_signatures_go_back_only_to_their_origin():
    log = with_signed_reply(Rig()).log
    assert core.build_messages(log, MAIN)[1].content == SIGNED
    for other in (model("other"), evolve(MAIN, provider="x"), evolve(MAIN, api="x")):
        assert core.build_messages(log, other)[1].content == (Text("so"), ToolCall("a", "read"))


def test_thinking_is_left_out_once_what_came_before_it_has_changed():
    unsigned = (Text("so"), SIGNED[2])
    assert core.build_messages(with_signed_reply(Rig()).log, MAIN, "new")[1].content == unsigned
    rig = with_signed_reply(Rig().with_history()).fail("overflow").reply("summary")
    assert core.build_messages(rig.log, MAIN)[-2].content == unsigned


def test_failed_aborted_and_empty_replies_are_left_out():
    rig = Rig().prompt("1").stream("x").fail("fatal").prompt("2").stream("x").give(inputs.Stop())
    assert texts(rig.prompt("3").reply(" ").log) == ["1", "2", "3"]


def test_an_orphan_call_gets_a_result_and_an_orphan_result_is_dropped():
    log = pi_log(
        said("toolResult", "stray", toolCallId="z"),
        said("assistant", [{"type": "toolCall", "id": "a", "name": "f", "arguments": {}}]),
        said("user", "never mind"),
    )
    call, result, user = core.build_messages(log, MAIN)
    assert (call.role, result.call_id, result.is_error) == ("assistant", "a", True)
    assert user.text == "never mind"


def test_only_the_last_entrys_branch_is_sent():
    log = pi_log(
        said("user", "root"), said("user", "left"), said("user", "right") | {"parentId": "0"}
    )
    assert texts(log) == ["root", "right"]


def test_what_only_pi_writes_is_sent_as_pi_would():
    log = pi_log(
        said("user", "omit me"),
        said("user", "change me"),
        {"message": {"role": "bashExecution", "command": "ls", "output": "a.txt", "exitCode": 0}},
        {"message": {"role": "bashExecution", "command": "pwd", "excludeFromContext": True}},
        {"type": "branch_summary", "summary": "tried x"},
        {"type": "context_edit", "targetId": "0", "replacement": None},
        {"type": "context_edit", "targetId": "1", "replacement": {"content": "changed"}},
        {"type": "from_the_future"},
    )
    changed, ran, summary = texts(log)
    assert (changed, "a.txt" in ran, "<summary>\ntried x" in summary) == ("changed", True, True)


def test_a_turn_reuses_the_messages_of_the_turn_before():
    rig = with_signed_reply(Rig())
    conversation = Conversation(rig.log)
    before = conversation.messages(model("other"))
    conversation.entries += rig.reply("more").log[len(conversation.entries) :]
    after = conversation.messages(model("other"))
    assert [id(message) for message in after[:-1]] == [id(message) for message in before]


def test_the_summarizer_sees_the_earlier_summary_and_clipped_results_but_no_thinking():
    rig = Rig(keep_recent_tokens=1).with_history().give(inputs.Compact()).reply("EARLIER")
    rig.prompt().give(inputs.ModelReplied(rig.waiting[0].id, Reply(SIGNED)))
    rig.finish("a", "r" * 40_000).reply("end").give(inputs.Compact())
    text = core.build_summary_request(rig.log, rig.waiting[0]).messages[0].text
    assert ("EARLIER" in text, "hm" in text, len(text) < 4000) == (True, False, True)


def test_messages_that_are_prepared_in_parts_are_the_same_whatever_comes_between():
    rig = with_signed_reply(Rig(keep_recent_tokens=1)).reply("end")
    early = list(rig.log)
    rig.give(inputs.Compact()).reply("SUMMARY").prompt().reply("more")
    for log in (early, rig.log):
        for terms in (MAIN, model("other")):
            conversation = Conversation(early[:-1])
            assert not conversation.prepare(MAIN, "", (), most=2)
            conversation.entries += log[len(conversation.entries) :]
            assert conversation.messages(terms) == core.build_messages(log, terms)
