"""Auditing conditions, sums, windows and shared rules."""

import json
from datetime import timedelta

import attrs
import pytest

from rho_fsm import rules, sessions
from rho_fsm.errors import ConfigError, FormatError
from rho_fsm.rules import audit
from rho_fsm.testing import call
from tests.recordings.rig import (
    LOOK,
    NOON,
    ONCE,
    USER,
    Recorded,
    conversations,
    did,
    lines,
    refund,
    timed,
)

HOUR = timedelta(hours=1)
order, me = rules.latest("lookup", same="order"), rules.label("me")
past = rules.history("refund")
MINE = rules.only_if("refund", lambda o=order, me=me: o["owner"] == me, name="mine")
SHARED = rules.at_most(1, "refund", same="order", scope="shared", name="shared")


@attrs.frozen
class Order:
    owner: str


def gave(call_id, name, text, order=1):
    asked, answered = did(call_id, name, order)
    return [asked, answered | {"content": text}]


def found(*arguments, **options):
    return [(b.conversation, b.call_id, b.kind, b.certain) for b in audit(*arguments, **options)]


BY_ANN = [*gave("a", "lookup", json.dumps({"owner": "ann"})), *did("b", "refund")]


def test_a_lines_other_keys_are_its_labels_and_the_argument_fills_in():
    source = [{"messages": BY_ANN, "me": "ann"}, {"messages": BY_ANN, "me": "bob"}, BY_ANN]
    assert found([MINE], source, labels={"me": "bob"}) == [
        (n, "b", "forbidden", True) for n in (2, 3)
    ]
    (breach,) = audit([MINE], lines(*source[:2]))
    assert (breach.line, breach.values) == (2, {"o": "{'owner': 'ann'}", "me": "'bob'"})


def test_a_session_has_its_own_labels():
    rule = rules.only_if("refund", lambda me=me: me == "ann")
    session = Recorded(call("refund", order=1), labels={"me": "ann"}).run().session
    assert audit([rule], session, labels={"me": "bob"}) == []


def test_a_call_whose_fact_was_missing_is_unchecked():
    (breach,) = audit([MINE], did("b", "refund"), labels={"me": "ann"})
    assert breach.kind == "unchecked" and "First call lookup with order=1" in breach.reason


def test_a_result_gets_its_type_from_the_tools_or_an_annotation_and_a_fault_is_never_clean():
    def lookup(order: int) -> Order:
        """Look an order up."""

    def annotated(o: Order = order):
        return o.owner == "ann"

    bare = rules.only_if("refund", lambda o=order: o.owner == "ann")
    assert found([bare], BY_ANN) == [(1, "b", "unchecked", True)]
    assert found([bare], BY_ANN, [lookup, refund]) == []
    assert found([rules.only_if("refund", annotated)], BY_ANN) == []


@pytest.mark.parametrize(
    ("rule", "wanted", "given"),
    [
        (rules.only_if("refund", lambda me=me: True), "label 'me'", {"labels": {"me": 1}}),
        (rules.at_most(5, "refund", same=me, scope="shared"), "label 'me'", {"labels": {"me": 1}}),
        (rules.only_if("refund", lambda now=rules.NOW: now == NOON), "a time", {"now": NOON}),
        (rules.at_most(5, "refund", within=HOUR), "a time", {"now": NOON}),
        (rules.only_if("refund", lambda p=past: all(c.time for c in p)), "a time", {"now": NOON}),
        (
            rules.only_if("refund", lambda db=rules.DEPS: db["open"]),
            "deps",
            {"deps": {"open": True}},
        ),
    ],
)
def test_a_rule_that_the_source_cannot_decide_is_an_error(rule, wanted, given):
    with pytest.raises(ConfigError, match=f"cannot be decided for conversation 1.*{wanted}"):
        audit([rule], BY_ANN)
    assert audit([rule], BY_ANN, **given) == []


def test_a_sum_counts_the_calls_that_took_effect():
    messages = [*did("a", "refund", 6), *did("b", "refund", 9, True), *did("c", "refund", 4)]
    rule = rules.at_most(10, "refund", of="order")
    (breach,) = audit([rule], [*messages, *did("d", "refund", 1)])
    assert (breach.call_id, breach.values) == ("d", {"amount": "1", "limit": "10", "used": "10"})


@pytest.mark.parametrize(("minutes", "count"), [(59, 1), (61, 0)])
@pytest.mark.parametrize("scope", ["session", "shared"])
def test_a_window_goes_by_the_recorded_times(minutes, count, scope):
    events = [*timed(0, call("refund", order=1)), *timed(minutes, call("refund", order=1))]
    if scope == "session":
        events = [event | {"session_id": "one"} for event in events]
    rule = rules.at_most(1, "refund", within=HOUR, scope=scope)
    assert len(audit([rule], lines(*events), now=NOON)) == count


def test_shared_rules_hold_across_sources_in_order_of_time():
    look = rules.requires("refund", after="lookup", same="order", scope="shared")

    def sources():
        runs = [(9, "refund"), (5, "refund"), (1, "lookup")]
        return [lines(*timed(minutes, call(name, order=1))) for minutes, name in runs]

    assert [(b.conversation, b.rule) for b in audit([SHARED, look], sources())] == [(1, "shared")]
    assert audit([ONCE], sources()) == []
    with pytest.raises(ConfigError, match="conversation 4 has no times"):
        audit([SHARED], [*sources(), BY_ANN])


def test_a_shared_rule_keeps_labels_apart_and_takes_untimed_conversations_in_their_order():
    rule = rules.at_most(1, "refund", same=me, scope="shared")
    source = [{"messages": did("a", "refund"), "me": name} for name in ("ann", "bob", "ann")]
    assert found([rule], source) == [(3, "a", "forbidden", True)]


def test_a_list_of_files_names_the_file(tmp_path):
    (good := tmp_path / "good").write_bytes(conversations(did("a", "refund")).read())
    (bad := tmp_path / "bad").write_text("Dear diary\n")
    assert [(b.conversation, b.file) for b in audit([SHARED], [good, good])] == [(2, str(good))]
    with pytest.raises(FormatError, match="bad: line 1"):
        audit([SHARED], [good, bad])


@pytest.mark.parametrize("form", [list, conversations, sessions.from_messages])
def test_a_failure_that_only_its_text_shows_is_not_certain_unless_failed_decides(form):
    messages = [USER, *gave("a", "refund", "Error: declined"), *did("b", "refund")]
    assert found([LOOK, ONCE], form(messages)) == [
        (1, "a", "forbidden", False),
        (1, "b", "forbidden", True),
        (1, "b", "forbidden", False),
    ]
    assert found([ONCE], form(messages), failed=lambda text: text.startswith("Error")) == []
    assert found([ONCE], form(messages), failed=lambda text: False) == [(1, "b", "forbidden", True)]


def test_failed_has_no_say_where_the_recording_states_the_outcome():
    session = Recorded(call("refund", order=1)).run().session
    assert len(audit([LOOK], session, failed=lambda text: True)) == 1
