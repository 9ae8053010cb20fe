"""The ledger's verdicts are the engine's, whichever agents made the earlier calls."""

import json
import random
from datetime import timedelta

import pytest
from attrs import evolve

from rho_fsm import rules
from rho_fsm.base.replace import replace
from rho_fsm.ledger import Ledger, _counting, _registers
from rho_fsm.ledger._book import Request, Verdict
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._reading import SharedRules
from rho_fsm.rules.engine import Attempt, Ending, Memory, Rulebook
from rho_fsm.rules.judge import Judge

SECOND = timedelta(seconds=1)
SHARED = {"scope": "shared"}
RULES = [
    rules.at_most(2, "pay", same="order", **SHARED),
    rules.at_most(4, ["pay", "edit"], within=3 * SECOND, **SHARED),
    rules.at_most(0.9, "pay", of="amount", same="order", within=5 * SECOND, **SHARED),
    rules.at_most(1, "*", same="*", **SHARED),
    rules.requires("pay", after="check", same="order", **SHARED),
    rules.requires("pay", after="check", since="edit", within=4 * SECOND, **SHARED),
    rules.requires("pay", after="book", since="wipe", same="order", **SHARED),
    rules.never("pay", after="edit", same="order", within=2 * SECOND, **SHARED),
    rules.never("edit", after_reading="check", same="order", **SHARED),
]
ONCE = SharedRules([rules.at_most(1, "pay", **SHARED)])


def judged(ledger, shared, call, now, hold=True, session="s"):
    request = Request(Booking(session, call, {}, now), hold=hold)
    while (verdict := ledger.book.reserve(shared, request, now)) is None:
        pass
    return verdict


def settle(ledger, call, ending):
    ledger.book.settle(Booking("s", call, {}, ending.at, ending=ending))


def random_call(chance, number):
    name = chance.choice(["pay", "pay", "check", "edit", "book", "wipe"])
    arguments = {} if name in ("book", "wipe") else {"order": chance.choice([1, "1", 2])}
    amount = {"amount": chance.choice([0, 0.1, 0.2, 0.4])} if name == "pay" else {}
    return Attempt(f"c{number}", name, arguments | amount)


def unquoted(objection):
    """A session spells a key as its first call did, and the ledger as the judged call does."""
    return evolve(objection, text=objection.text.replace('"', ""))


def compare(ledger, seed, first_verdict, overlap):
    """An agent without rules makes the calls, and one with all of them asks for verdicts."""
    chance, now = random.Random(seed), 10_000
    book, memory = Rulebook([evolve(rule, scope="session") for rule in RULES]), Memory()
    shared, refusals = SharedRules(RULES), set()
    for number in range(60):
        now += chance.choice([0, 1, 300, 900])
        if number >= first_verdict:
            probe = replace(random_call(chance, number), id="probe")
            expected = Judge(book, memory, now).verdict(probe, every_rule=True).objections
            found = judged(ledger, shared, probe, now, hold=False).objections
            assert list(map(unquoted, found)) == list(map(unquoted, expected)), (seed, number)
            refusals |= {each.rule for each in expected}
        call = random_call(chance, number)
        assert judged(ledger, SharedRules([]), call, now) == Verdict()
        memory = book.started(memory, call)
        while memory.running and (not overlap or chance.random() < 0.6):
            call = chance.choice(list(memory.running.values()))
            outcome = chance.choice(["took_effect", "took_effect", "no_effect", "unknown"])
            result = json.dumps(chance.choice([{"order": 1}, {"order": 2}, {}]))
            ending = Ending(outcome, now - chance.choice([0, 0, 0, 200]), result=result)
            settle(ledger, call, ending)
            memory = book.ended(memory, call.id, ending)
        if memory.unresolved and overlap and chance.random() < 0.4:
            call_id = chance.choice(list(memory.unresolved))
            ending = Ending(chance.choice(["took_effect", "no_effect"]), now)
            ledger.book.resolve("s", call_id, ending)
            memory = book.ended(memory, call_id, ending)
    return refusals


@pytest.mark.parametrize("few", [0, 3, 8])
def test_overlapping_calls_get_the_verdicts_that_one_session_would_give(few, monkeypatch):
    monkeypatch.setattr(_registers, "_FEW", few)
    refusals = set()
    for seed in range(12):
        refusals |= compare(Ledger(":memory:"), seed, first_verdict=0, overlap=True)
    assert refusals == {rule.name for rule in RULES}


@pytest.mark.parametrize("overlap", [True, False])
def test_new_rules_count_the_calls_from_before_them(ledger, overlap, monkeypatch):
    monkeypatch.setattr(_counting, "_CALLS_AT_ONCE", 7)
    monkeypatch.setattr(_registers, "_FEW", 1)
    assert compare(ledger, 1, first_verdict=0 if overlap else 30, overlap=overlap)


def test_windows_of_any_length_agree_with_a_session_as_calls_end_out_of_order(ledger, monkeypatch):
    monkeypatch.setattr(_registers, "_FEW", 3)
    chance, now, memory, refused = random.Random(0), 10_000, Memory(), 0
    stated = [rules.at_most(n, "pay", "amount", within=n * SECOND, **SHARED) for n in (2, 5)]
    book = Rulebook([evolve(rule, scope="session") for rule in stated])
    for number in range(150):
        now += chance.choice([0, 1, 100, 500])
        call = Attempt(f"c{number}", "pay", {"amount": chance.choice([0, 0.1, 0.5, 1])})
        watch = chance.randrange(2)
        expected = Judge(book, memory, now).verdict(call, every_rule=True).objections
        found = judged(ledger, SharedRules([stated[watch]]), call, now).objections
        assert list(found) == [each for each in expected if each.rule == stated[watch].name]
        refused += bool(found)
        if not found:
            ending = Ending("took_effect", now - chance.choice([0, 0, 700, 1900]))
            settle(ledger, call, ending)
            memory = book.ended(book.started(memory, call), call.id, ending)
    assert 10 < refused < 100


def test_calls_that_start_or_end_while_a_tally_catches_up_count_once(ledger, monkeypatch):
    monkeypatch.setattr(_counting, "_CALLS_AT_ONCE", 2)
    rule, calls = rules.at_most(0, "pay", **SHARED), [Attempt(f"c{n}", "pay", {}) for n in range(6)]
    for call in calls[:5]:
        judged(ledger, SharedRules([]), call, 1)
    early = Request(Booking("s", Attempt("early", "pay", {}), {}, 1))
    assert ledger.book.reserve(SharedRules([rule]), early, 1) is None
    judged(ledger, SharedRules([]), calls[5], 1)
    for call, outcome in zip(calls, ["took_effect", "no_effect"] * 3, strict=True):
        settle(ledger, call, Ending(outcome, 2))
    [against] = judged(ledger, SharedRules([rule]), Attempt("new", "pay", {}), 3).objections
    assert against.values["used"] == "3"


def test_a_call_that_follows_a_released_one_is_not_taken_as_counted(ledger, monkeypatch):
    monkeypatch.setattr(_counting, "_CALLS_AT_ONCE", 1)
    judged(ledger, SharedRules([]), Attempt("released", "pay", {}), 1)
    assert (
        ledger.book.reserve(ONCE, Request(Booking("s", Attempt("c", "pay", {}), {}, 2)), 2) is None
    )
    ledger.book.learn("s", "released", None)
    judged(ledger, SharedRules([]), Attempt("made", "pay", {}), 3)
    assert judged(ledger, ONCE, Attempt("c", "pay", {}), 4).objections


@pytest.mark.parametrize("was_resolved", [False, True])
def test_a_call_that_never_started_can_be_reserved_again(ledger, was_resolved):
    call = Attempt("c1", "pay", {})
    judged(ledger, ONCE, call, 1)
    if was_resolved:
        ledger.resolve("s", "c1", happened=False)
    ledger.book.learn("s", "c1", None)
    assert (ledger.unresolved(), judged(ledger, ONCE, call, 1)) == ([], Verdict())


def test_a_call_that_is_made_again_with_another_key_leaves_nothing_under_the_first(ledger):
    shared = SharedRules([rules.requires("pay", after="check", same="order", **SHARED)])
    first, edited = (Attempt("c1", "check", {"order": order}) for order in "AB")
    judged(ledger, shared, first, 1)
    settle(ledger, first, Ending("no_effect", 2, ran=False))
    judged(ledger, shared, edited, 3)
    settle(ledger, edited, Ending("took_effect", 4))
    verdicts = [judged(ledger, shared, Attempt(key, "pay", {"order": key}), 5) for key in "AB"]
    assert [bool(each.objections) for each in verdicts] == [True, False]


def test_a_running_call_gives_its_key_to_a_rule_that_came_after_its_start(ledger):
    shared = SharedRules([rules.requires("pay", after="book", same="order", **SHARED)])
    book, pay = Attempt("c1", "book", {}), Attempt("c2", "pay", {"order": 1})
    judged(ledger, SharedRules([]), book, 1)
    assert judged(ledger, shared, pay, 2).objections
    settle(ledger, book, Ending("took_effect", 3, result='{"order": 1}'))
    assert judged(ledger, shared, pay, 4) == Verdict()


def test_a_repeated_request_gets_the_first_answer_and_holds_one_place(ledger):
    call, other = Attempt("c1", "pay", {}), Attempt("c2", "pay", {})
    assert judged(ledger, ONCE, call, 1) == judged(ledger, ONCE, call, 1) == Verdict()
    assert judged(ledger, ONCE, other, 2).objections
    for _ in range(2):
        settle(ledger, call, Ending("no_effect", 3))
    assert judged(ledger, ONCE, other, 4) == Verdict()


def test_a_request_that_its_own_end_overtook_holds_nothing(ledger):
    call = Attempt("c1", "pay", {})
    settle(ledger, call, Ending("no_effect", 2, ran=False))
    assert judged(ledger, ONCE, call, 1).unavailable
    assert ledger.unresolved() == []
    assert judged(ledger, ONCE, call, 3) == Verdict()


def test_a_call_that_the_host_wrongly_gave_up_on_counts_once_it_ends(ledger):
    call = Attempt("c1", "pay", {})
    judged(ledger, ONCE, call, 1)
    ledger.resolve("s", "c1", happened=False)
    settle(ledger, call, Ending("took_effect", 2))
    assert judged(ledger, ONCE, Attempt("c2", "pay", {}), 3).objections


def test_any_text_may_be_a_key_or_an_id(ledger):
    shared = SharedRules([rules.at_most(1, "pay", same="order", **SHARED)])
    odd = "it's; 100% ?\0 \\ \U0001f600"
    call = Attempt(odd, "pay", {"order": odd * 2000})
    assert judged(ledger, shared, call, 1, session=odd) == Verdict()
    assert judged(ledger, shared, replace(call, id="c2"), 2).rival_started == 1
    [listed] = ledger.unresolved()
    assert (listed.session_id, listed.id, listed.arguments) == (odd, odd, call.arguments)
