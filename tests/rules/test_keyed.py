"""Calls that overlap, of which some say only in their results what they were about."""

import itertools
import json

import pytest

from rho_fsm import rules
from rho_fsm.rules.engine import Attempt, Ending, Memory, Rulebook
from rho_fsm.rules.rule import key_of

FACT = rules.latest(["look_up", "search"], same="order", since="cancel")
BOOK = Rulebook([rules.only_if("refund", lambda order=FACT: True)])


def newest_after(calls, steps):
    """By order, the call whose result is the fact. Each call's first step is its start."""
    memory = Memory()
    for at in steps:
        tool, order = calls[at]
        if str(at) in memory.running:
            ending = Ending("took_effect", 1, result=json.dumps({"order": order}))
            memory = BOOK.ended(memory, str(at), ending)
        else:
            arguments = {} if tool == "search" else {"order": order}
            memory = BOOK.started(memory, Attempt(str(at), tool, arguments))
    known = {order: BOOK.register(memory, 1, key_of([order])).known(FACT, 2) for order in "ab"}
    return {order: int(marks[-1].id) for order, marks in known.items() if marks}


def overlaps(count):
    """Every order of the calls' starts and ends in which they start as they are numbered."""
    every = set(itertools.permutations([*range(count)] * 2))
    return [each for each in every if list(dict.fromkeys(each)) == list(range(count))]


def test_two_searches_that_find_different_orders_both_count():
    for steps in overlaps(2):
        assert newest_after([("search", "a"), ("search", "b")], steps) == {"a": 0, "b": 1}


@pytest.mark.parametrize("count", [2, 3])
def test_a_fact_is_the_result_of_the_call_that_started_last_or_is_missing(count):
    kinds, ways = itertools.product(["look_up", "search", "cancel"], "ab"), overlaps(count)
    for calls in itertools.product(kinds, repeat=count):
        last = {order: at for at, (_, order) in enumerate(calls)}
        expected = {order: at for order, at in last.items() if calls[at][0] != "cancel"}
        for steps in ways:
            found = newest_after(calls, steps)
            assert found.items() <= expected.items(), (calls, steps)
            assert found == expected or list(steps) != sorted(steps), (calls, steps)
