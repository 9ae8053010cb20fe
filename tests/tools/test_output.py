import threading
from dataclasses import dataclass

import pydantic
import pytest

from rho_fsm.errors import ConfigError
from rho_fsm.tools._output import output_tool
from tests.tools.calling import call


@dataclass
class City:
    name: str
    people: int = 0


@dataclass
class Tree:
    children: "list[Tree]"


def test_an_objects_fields_are_the_parameters():
    made, value_of = output_tool(City)
    assert made.name == "final_result"
    assert list(made.spec.parameters["properties"]) == ["name", "people"]
    assert "$defs" not in made.spec.parameters
    assert call(made, name="Oslo").terminate
    assert value_of({"name": "Oslo"}) == City("Oslo")
    assert made.validate({"name": 1}) == "`name`: Expected `str`, got `int`"
    assert "unknown argument `peple`" in made.validate({"name": "Oslo", "peple": 1})


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        (int, 1, 1),
        (list[City], [{"name": "Oslo"}], [City("Oslo")]),
        (City | None, None, None),
        (dict[str, int], {"a": 1}, {"a": 1}),
    ],
)
def test_other_types_go_under_value(kind, written, value):
    made, value_of = output_tool(kind)
    assert list(made.spec.parameters["properties"]) == ["value"]
    assert made.validate({"value": written}) is None
    assert value_of({"value": written}) == value
    assert made.validate({}) == "missing required argument `value`"
    assert made.validate({"value": "x"}).startswith("`value`: Expected")


def test_a_recursive_type_keeps_its_definition():
    made, value_of = output_tool(Tree)
    assert made.spec.parameters["type"] == "object"
    assert "Tree" in made.spec.parameters["$defs"]
    assert value_of({"children": [{"children": []}]}) == Tree([Tree([])])


def test_pydantic_models_and_their_unions_are_outputs():
    cat, dog = pydantic.create_model("Cat", lives=int), pydantic.create_model("Dog", bark=str)
    made, value_of = output_tool(cat)
    assert value_of({"lives": 9}) == cat(lives=9)
    assert made.validate({"lives": "many"}).startswith("`lives`: ")
    assert output_tool(cat | dog)[1]({"value": {"bark": "woof"}}) == dog(bark="woof")


def test_a_type_without_a_json_form_is_refused():
    with pytest.raises(ConfigError, match="output= has a type that a model cannot write"):
        output_tool(threading.Thread)
