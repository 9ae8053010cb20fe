"""A page's schema is shown whole, and only its cheap keywords are ever applied."""

import pytest

from rho_fsm.testing import call
from tests.web.site import Site


def declared(**parameters):
    return [{"name": "find", "description": "Finds.", "parameters": parameters}]


def test_patterns_and_references_are_shown_to_the_model_and_never_run(client):
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    properties = {
        "word": {"type": "string", "pattern": r"^(a+)+\1$"},
        "deep": {"$ref": "#/$defs/d0"},
        "count": {"type": "integer", "maximum": 9},
    }
    tools = declared(properties=properties, **{"$defs": doubling | {"d60": {}}})
    arguments = {"word": "a" * 80 + "!", "deep": 1}
    site = Site(call("find", **arguments, count=10), call("find", **arguments, count="9"))
    assert len(client.waiting(site.events(client.say("Go", tools=tools)))) == 1
    assert site.model.requests[0].tools[-1].parameters["properties"] == properties
    assert site.context[-1].startswith("Invalid arguments")
    assert site.make_agent(None, "t").pending[0].arguments["count"] == 9


@pytest.mark.parametrize(
    ("parameters", "why"),
    [
        ({"properties": {str(n): {} for n in range(50_000)}}, "50,000 JSON values"),
        ({"anyOf": [{}] * 65}, "64 alternatives"),
        ({"anyOf": 7}, "not a valid JSON schema"),
    ],
)
def test_a_schema_past_the_limits_is_refused(client, parameters, why):
    refused = Site().post(client.say("Go", tools=declared(**parameters)))
    assert (refused.status_code, why in refused.text) == (422, True)
