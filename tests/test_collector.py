import contextlib
import gc

import pytest

from rho_fsm._collector import fewer_collections


@pytest.fixture(autouse=True)
def usual_threshold():
    usual = gc.get_threshold()
    yield usual
    gc.set_threshold(*usual)


def test_the_threshold_is_put_back_after_an_error(usual_threshold):
    with contextlib.suppress(KeyError), fewer_collections():
        assert gc.get_threshold()[0] > usual_threshold[0]
        raise KeyError
    assert gc.get_threshold() == usual_threshold


def test_blocks_that_overlap_leave_the_threshold_as_it_was(usual_threshold):
    first, second = fewer_collections(), fewer_collections()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == usual_threshold


@pytest.mark.parametrize("chosen", [0, 10**6])
def test_a_program_that_collects_less_often_keeps_its_setting(chosen):
    gc.set_threshold(chosen)
    with fewer_collections():
        assert gc.get_threshold()[0] == chosen


def test_a_setting_that_the_program_makes_meanwhile_is_kept():
    with fewer_collections():
        gc.set_threshold(5000, 20, 20)
    assert gc.get_threshold()[:2] == (5000, 20)
