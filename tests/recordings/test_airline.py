from pathlib import Path

import pytest

from tests.benchmarks import airline

DATA = Path(__file__).resolve().parents[3] / "shared" / "conversations"


@pytest.mark.slow
@pytest.mark.skipif(
    not (DATA / "airline.jsonl").exists(), reason="the recordings are not beside this clone"
)
def test_the_writes_that_break_the_policy_are_found_and_none_of_them_runs():
    found = airline.measure(DATA)
    assert (len(found.breaking), len(found.allowed)) == (31, 57)
    assert found.forbidden == found.breaking
    assert found.ran == found.allowed - found.unchecked
    assert len(found.ran) == 55


def test_every_rule_states_a_listed_obligation():
    listed = [rule for how in airline.OBLIGATIONS.values() if isinstance(how, list) for rule in how]
    assert {rule.name for rule in listed} == {rule.name for rule in airline.RULES}
