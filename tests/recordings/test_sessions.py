"""What readers infer about stored sessions: the ends of runs, and which calls are copies."""

from datetime import UTC, datetime

from rho_fsm import rules
from rho_fsm.base import times
from rho_fsm.events import AgentEnd
from rho_fsm.messages import ToolCall
from rho_fsm.recordings.reader import read_trace
from rho_fsm.rules import audit
from rho_fsm.sessions import MemoryStore, fork
from rho_fsm.verify import check_trace
from tests.recordings.rig import NOON, NOTIFY, Recorded

TWICE = [rules.at_most(2, "refund", scope="shared", name="twice")]


def refunds(call_id):
    return [ToolCall(call_id, "refund", {"order": 7})]


def endings(source):
    return [each.event.reason for each in read_trace(source) if isinstance(each.event, AgentEnd)]


def test_a_run_that_a_rule_sends_back_to_work_is_not_done():
    obeys = [refunds("a"), "Done.", [ToolCall("b", "notify", {"order": 7})]]
    for script, expected in [(obeys, ["done"]), ([refunds("a")], ["error"])]:
        recorded = Recorded(*script, rules=[NOTIFY]).run()
        assert endings(recorded.session) == endings(recorded.trace) == expected
        assert check_trace(recorded.session).ok


def test_a_call_that_a_fork_shares_with_its_origin_counts_once():
    origin = Recorded(refunds("a")).run()
    copy = Recorded(refunds("b"), session=fork(origin.session)).run()
    assert audit(TWICE, [origin.session, copy.session]) == []
    # The origin's next call has the same ids and arguments as the fork's, but it is another call.
    Recorded(refunds("b"), session=origin.session).run()
    breaches = audit(TWICE, [origin.session, copy.session])
    assert [(each.conversation, each.call_id) for each in breaches] == [(1, "b")]


def test_the_origin_knows_the_outcome_of_a_call_that_was_open_at_the_fork():
    origin = Recorded(refunds("a"), refunds("b"), refunds("c")).run().session
    reply = next(e for e in origin.load() if e.type == "message" and e.message.role == "assistant")
    breaches = audit(TWICE, [fork(origin, at=reply.id), origin])
    assert [(each.call_id, each.certain) for each in breaches] == [("c", True)]


def test_a_call_that_waited_at_the_fork_and_was_then_denied_does_not_count():
    asking = rules.never("refund", otherwise="ask")
    origin = Recorded(refunds("a"), rules=[asking]).run()
    copy = fork(origin.session)
    origin.agent.resume_sync({"a": False})
    later = Recorded(refunds("b"), refunds("c")).run().session
    assert [each.certain for each in audit(TWICE, [copy, later])] == [False]
    assert audit(TWICE, [copy, origin.session, later]) == []


def test_a_call_that_one_copy_denied_counts_if_another_started_it():
    def refund(order: int):
        raise OSError("lost")

    settings = {"rules": [rules.never("refund", otherwise="ask")], "tools": [refund]}
    origin = Recorded(refunds("a"), **settings).run()
    copy = Recorded(session=MemoryStore(origin.session.load()), **settings)
    origin.agent.resume_sync({"a": True})
    copy.agent.resume_sync({"a": False})
    later = Recorded(refunds("b"), refunds("c")).run().session
    assert [each.call_id for each in audit(TWICE, [copy.session, origin.session, later])] == ["c"]


def test_a_call_that_two_copies_of_a_session_each_ran_counts_twice(monkeypatch):
    asking = [rules.never("refund", otherwise="ask")]
    origin = Recorded(refunds("a"), refunds("b"), rules=asking).run()
    origin.agent.resume_sync({"a": True})
    copied = MemoryStore(origin.session.load())
    origin.agent.resume_sync({"b": True})
    later = times.now() + 1000
    monkeypatch.setattr(times, "now", lambda: later)
    Recorded(session=copied, rules=asking).agent.resume_sync({"b": True})
    assert [each.call_id for each in audit(TWICE, [origin.session, copied])] == ["b"]


def test_a_trace_gives_the_outcome_that_its_session_lacks():
    recorded = Recorded(refunds("a"), refunds("b"), refunds("c")).run()
    log = recorded.session.load()
    last_start = max(at for at, each in enumerate(log) if each.type == "custom")
    cut = MemoryStore(log[: last_start + 1], recorded.session.session_id)
    assert audit(TWICE, [cut]) == []
    assert len(audit(TWICE, [cut, recorded.trace], now=NOON)) == 1


def test_a_trace_does_not_move_its_sessions_call_to_another_time():
    rule = rules.requires("refund", after="lookup", scope="shared")
    early = Recorded(refunds("a")).run()
    late = Recorded([ToolCall("b", "lookup", {"order": 7})]).run()
    sources = [early.trace, early.session, late.session]
    assert len(audit([rule], sources, now=datetime(2200, 1, 1, tzinfo=UTC))) == 1


def test_a_call_counts_once_in_a_session_and_its_trace():
    def breaches(*sources):
        return [each.call_id for each in audit(TWICE, sources, now=NOON)]

    one, other = Recorded(refunds("a"), refunds("b")).run(), Recorded(refunds("a")).run()
    assert breaches(one.session, one.trace) == breaches(one.trace, one.session) == []
    assert len(breaches(one.session, one.trace, other.trace)) == 1


def test_sessions_that_only_look_alike_count_apart():
    sessions = [Recorded(refunds("a")).run().session for _ in range(3)]
    assert [each.conversation for each in audit(TWICE, sessions)] == [3]
