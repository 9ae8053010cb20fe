"""The shared methods of our value classes behave as attrs' own would."""

import pickle

import attrs
import pytest

from rho_fsm._frozen import frozen


def define(decorator):
    @decorator
    class Value:
        shown: object
        hidden: object = attrs.field(default=0, repr=False)
        ignored: object = attrs.field(default=0, eq=False)

    return Value


@frozen
class Empty:
    pass


@pytest.mark.parametrize("decorator", [frozen, attrs.frozen])
def test_values_compare_hash_and_print_by_their_fields(decorator):
    kind, other_kind = define(decorator), define(decorator)
    assert kind(1, 2, 3) == kind(1, 2, 4)
    assert len({kind(1, 2, 3), kind(1, 2, 4), kind(1, 3), kind(2, 2), other_kind(1, 2)}) == 4
    assert kind(1) != other_kind(1)
    assert repr(kind("a", 2, 3)) == "Value(shown='a', ignored=3)"
    with pytest.raises(TypeError, match="unhashable"):
        hash(kind([]))
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        kind(1).shown = 2


@pytest.mark.parametrize("decorator", [frozen, attrs.frozen])
def test_a_value_that_holds_itself_can_be_printed(decorator):
    value = define(decorator)([])
    value.shown.append(value)
    assert repr(value) == "Value(shown=[...], ignored=0)"


def test_a_value_without_fields_survives_pickling():
    assert pickle.loads(pickle.dumps(Empty())) == Empty()


@pytest.mark.parametrize("decorator", [frozen, attrs.frozen])
def test_a_subclass_without_its_own_comparison_adds_no_field_to_it(decorator):
    @attrs.frozen(eq=False)
    class Tagged(define(decorator)):
        tags: list = attrs.field(factory=list)

    assert len({Tagged(1, tags=["a"]), Tagged(1, tags=["b"])}) == 1
