"""External and MCP tools check a call against the whole schema, and have one view of it."""

import json

import pytest

from rho_fsm.errors import ConfigError
from rho_fsm.tools import external_tool

INTEGER = {"type": "integer"}


def declared(schema):
    return external_tool("pay", "Pay.", schema)


def taking(form, **rest):
    return {"properties": {"a": form}, **rest}


def received(schema, arguments):
    made, before = declared(schema), json.dumps(arguments)
    assert made.validate(arguments) is None
    value = made.received(arguments)
    assert made.validate(value) is None and made.received(value) == value
    assert json.dumps(arguments) == before
    return value


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (INTEGER | {"maximum": 5000}, "40", "999999"),
        ({"exclusiveMinimum": 0}, 0.1, 0),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"maxLength": 2}, "éé", "abc"),
        ({"pattern": r"^\d+$"}, "12", "12\n"),
        ({"pattern": r"\A(?P<name>[\w-.]+)\@x\Z"}, "a-b.c@x", "a b@x"),
        ({"type": "array", "uniqueItems": True, "items": INTEGER}, [1, 2], [1, "1"]),
        ({"type": "array", "items": [{"maximum": 1}]}, [1, 2], [2]),
        ({"allOf": [INTEGER, {"maximum": 5}]}, "5", "6"),
        ({"enum": [1]}, 1, True),
        (INTEGER | {"nullable": True, "maximum": 1, "description": None}, None, 2),
        ({"$ref": "#/$defs/Small", "nullable": True}, None, 9),
        ({"propertyNames": {"maxLength": 1}}, {"x": 1}, {"xy": 1}),
    ],
)
def test_every_constraint_on_an_argument_holds(form, good, bad):
    made = declared(taking(form, **{"$defs": {"Small": INTEGER | {"maximum": 5}}}))
    assert made.validate({"a": good}) is None
    assert made.validate({"a": bad}).startswith("`a")


A, B = {"required": ["a"]}, {"required": ["b"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"oneOf": [A, B]}, {"a": 1}, {"a": 1, "b": 1}),
        ({"anyOf": [A, B]}, {"b": 1}, {}),
        ({"allOf": [taking({"maximum": 5}), taking({"minimum": 2})]}, {"a": 3}, {"a": 6}),
        ({"not": B}, {"a": 1}, {"b": 1}),
        ({"if": A, "then": B}, {"a": 1, "b": 1}, {"a": 1}),
        ({"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"$ref": "#/$defs/T", "$defs": {"T": {"additionalProperties": False}}}, {}, {"a": 1}),
        ({"patternProperties": {"^a": {}}, "additionalProperties": False}, {"a1": 1}, {"b": 1}),
        ({"$schema": "our own", "maxProperties": 1}, {"a": 1}, {"a": 1, "b": 1}),
    ],
)
def test_constraints_at_the_root_hold_though_the_model_is_not_shown_them(schema, good, bad):
    assert received(schema, good) == good
    assert declared(schema).validate(bad)


def test_the_model_is_told_what_each_alternative_lacks():
    problem = declared({"oneOf": [A, B]}).validate({})
    assert '"a" is a required' in problem and '"b" is a required' in problem


def test_values_are_converted_wherever_their_type_is_given():
    schema = {"properties": {"cents": INTEGER, "all": {"type": "boolean"}}}
    schema |= {"patternProperties": {"^n": INTEGER}}
    value = received(schema, {"cents": "40", "all": "false", "n1": "2.0"})
    assert json.dumps(value) == '{"cents": 40, "all": false, "n1": 2}'


def test_nothing_else_about_a_value_changes():
    arguments = {"sort": {"z": 1, "a": -1}, "big": 1e22, "rate": 2.0, "id": 2**70}
    assert json.dumps(received({}, arguments)) == json.dumps(arguments)


def test_defaults_come_from_the_parts_of_the_schema_that_apply():
    item = {"properties": {"count": {"default": 1}, "note": {"default": None}}}
    card = {"properties": {"by": {"const": "card"}, "fee": {"default": 2}}}
    cash = {"properties": {"by": {"const": "cash"}, "change": {"default": 0}}}
    schema = {
        "properties": {"items": {"items": {"$ref": "#/$defs/An Item"}}, "to": {"default": None}},
        "oneOf": [card, cash],
        "$defs": {"An Item": item},
    }
    schema["properties"]["items"]["items"]["$ref"] = "#/$defs/An%20Item"
    value = received(schema, {"by": "cash", "items": [{}, {"count": 3}]})
    assert value == {"by": "cash", "items": [{"count": 1}, {"count": 3}], "to": None, "change": 0}


def test_a_default_that_the_schema_would_refuse_is_left_out():
    schema = {"properties": {"a": {"type": "string", "default": None}, "b": {"default": 1}}}
    assert received(schema, {}) == {"b": 1}


def test_a_reference_is_never_fetched(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    with pytest.raises(ConfigError, match="not a valid JSON schema"):
        declared(taking({"$ref": other.as_uri()}))


@pytest.mark.parametrize("form", [{"pattern": "("}, {"maximum": "5"}, {"$ref": "#/$defs/Missing"}])
def test_a_schema_that_cannot_be_checked_is_refused(form):
    with pytest.raises(ConfigError, match="not a valid JSON schema"):
        declared(taking(form))


def test_a_schema_whose_references_multiply_is_refused():
    parts = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    with pytest.raises(ConfigError, match="parts to one value"):
        declared(taking({"$ref": "#/$defs/d0"}, **{"$defs": parts | {"d40": {}}}))


def test_a_fault_deep_in_a_recursive_union_is_refused_without_trying_every_path():
    node = {"$ref": "#/$defs/Node"}
    fields = {"inner": node, "n": {"maximum": 3}}
    kinds = [{"type": "object", "properties": fields | {"op": {"const": op}}} for op in "abc"]
    value = {"op": "c", "n": 9}
    for _ in range(30):
        value = {"op": "c", "inner": value}
    assert declared(taking(node, **{"$defs": {"Node": {"anyOf": kinds}}})).validate({"a": value})
