"""What differs between models: effort, output cap, window and price."""

import pytest

from rho_fsm import Agent, Policy, Price
from rho_fsm.core import ModelInfo, codec
from rho_fsm.errors import ConfigError
from rho_fsm.messages import Usage
from rho_fsm.providers._catalog import lookup
from rho_fsm.providers._vendors import CLOUDS, EFFORTS, RULES, VENDORS, Dialect
from tests.providers.rig import answering, ask, every_api, mocked, play, request, sent
from tests.support.server import Fail, Raw, Server
from tests.support.wire import chunk, sse


def test_every_rule_names_real_vendors_traits_and_levels():
    for rule in RULES:
        efforts = list(Dialect(**rule.traits).efforts)
        assert efforts == [level for level in EFFORTS if level in efforts] != []
        assert {*rule.vendors} <= {*VENDORS, *CLOUDS}


@pytest.mark.parametrize(
    ("model", "asked", "thinking", "effort"),
    [
        ("claude-sonnet-5-5", "none", "between_tools", None),
        ("claude-opus-5-5", "none", "adaptive", "low"),
        ("claude-sonnet-5-6", "off", "adaptive", "low"),
        ("claude-fable-5", "none", "adaptive", "low"),
        ("claude-haiku-5-5", "none", "disabled", None),
        ("claude-opus-5-20260101", "none", "disabled", None),
        ("claude-haiku-4-5", "none", "disabled", None),
        ("claude-opus-4-6", "xhigh", "adaptive", "max"),
        ("us.anthropic.claude-sonnet-4-6", "xhigh", "adaptive", "max"),
        ("claude-opus-4-7", "xhigh", "adaptive", "xhigh"),
        ("claude-sonnet-5-5", "minimal", "adaptive", "low"),
        ("claude-sonnet-5-5", " High", "adaptive", "high"),
    ],
)
def test_claude_gets_the_nearest_effort_that_it_accepts(model, asked, thinking, effort):
    body = sent("anthropic", request(model=model, effort=asked))
    assert body["thinking"]["type"] == thinking
    assert body.get("output_config", {}).get("effort") == effort


@pytest.mark.parametrize(
    ("vendor", "model", "asked", "fields"),
    [
        ("openai", "gpt-5", "none", {"reasoning_effort": "minimal"}),
        ("openai", "gpt-5.1", "max", {"reasoning_effort": "high"}),
        ("openai", "gpt-5.5", "minimal", {"reasoning_effort": "low"}),
        ("openai", "gpt-6-astra", "none", {"reasoning_effort": "low"}),
        ("groq", "qwen3", "default", {"reasoning_effort": "default"}),
        ("openrouter", "anthropic/claude-opus-5.5", "none", {"reasoning": {"effort": "low"}}),
        ("deepseek", "m", "xhigh", {"thinking": {"type": "enabled"}, "reasoning_effort": "max"}),
        ("deepseek", "m", "none", {"thinking": {"type": "disabled"}}),
        ("moonshot", "kimi-k2.6", "low", {"thinking": {"type": "enabled"}}),
        ("moonshot", "kimi-k2.6", "none", {"thinking": {"type": "disabled"}}),
        ("moonshot", "kimi-k3", "none", {"reasoning_effort": "low"}),
        ("together", "m", "none", {"reasoning": {"enabled": False}}),
    ],
)
def test_other_models_get_the_nearest_effort_too(vendor, model, asked, fields):
    body = sent("chat", request(model=model, effort=asked), base_url=VENDORS[vendor].base_url)
    assert {key: body[key] for key in body if key.startswith(("reason", "think"))} == fields


@every_api
@pytest.mark.parametrize(("typed", "meant"), [("hgih", "high"), ("med", "medium"), ("lwo", "low")])
def test_a_mistyped_effort_is_not_sent(api, typed, meant):
    seen = []
    error = ask(mocked(api, answering(api, seen)), request(effort=typed)).error
    assert (error.kind, seen) == ("fatal", []) and f"did you mean {meant!r}" in str(error)


def test_a_refusal_of_an_unknown_effort_lists_the_levels():
    with Server(Fail(400, "Bad request")) as server:
        assert ", ".join(EFFORTS) in str(ask(server.provider(), request(effort="turbo")).error)


@pytest.mark.parametrize(
    ("model", "cap"),
    [
        ("claude-sonnet-5-5", 128_000),
        ("claude-opus-4-6", 128_000),
        ("claude-haiku-4-5-20251001", 64_000),
        ("claude-opus-4-5@20251101", 64_000),
        ("claude-sonnet-4-20250514", 64_000),
        ("claude-opus-4-1", 32_000),
        ("claude-3-5-haiku-latest", 8192),
        ("claude-3-haiku-20240307", 4096),
        ("another-model", 8192),
    ],
)
def test_claudes_default_cap_is_its_own_limit(model, cap):
    assert sent("anthropic", request(model=model))["max_tokens"] == cap


def test_a_window_leaves_out_what_only_output_may_use():
    pytest.importorskip("genai_prices")
    assert lookup("openai", "gpt-5.2")[1] == lookup("azure", "gpt-5.2")[1] == 272_000
    assert lookup("openai", "gpt-4o")[1] == 128_000


@pytest.mark.parametrize(
    "model",
    [
        "anthropic:claude-sonnet-5-5",
        "azure:claude-sonnet-5-5",
        "bedrock:us.anthropic.claude-sonnet-5-5",
        "vertex:google/gemini-2.5-pro",
        "xai:grok-4",
    ],
)
def test_the_price_is_known_at_each_kind_of_vendor(model):
    pytest.importorskip("genai_prices")
    assert lookup(*model.split(":"))[0].input > 0


@pytest.mark.parametrize("prompt", [1000, 272_000, 272_001, 900_000])
def test_a_call_costs_what_the_catalog_says_in_every_tier(prompt):
    catalog = pytest.importorskip("genai_prices")
    counts = catalog.Usage(input_tokens=prompt, cache_read_tokens=500, output_tokens=70)
    expected = catalog.calc_price(counts, "gpt-5.5", provider_id="openai").total_price
    price = lookup("openai", "gpt-5.5")[0]
    assert price.tiers
    assert price.charge(Usage(prompt - 500, 70, 500)).cost == pytest.approx(float(expected))


def test_a_tiered_price_is_checked_and_survives_the_codec():
    price = Price(1, 1, tiers=[(20, Price(3, 3)), (10, Price(2, 2))], prefer_reported=True)
    assert [round(price.charge(Usage(n)).cost * 1e6) for n in (10, 11, 21)] == [10, 22, 63]
    model = ModelInfo("m", "m", "p", "a", price)
    assert codec.load(codec.dump(model), ModelInfo) == model
    assert codec.load({"input": 1, "output": 2}, Price).charge(Usage(10**6, cost=9.0)).cost == 1
    with pytest.raises(ConfigError, match="must be pairs"):
        Price(1, 1, tiers={10: Price(2, 2)})


def costing(**fields):
    return chunk("stop", content="a") | {"usage": {"prompt_tokens": 10**6} | fields}


@pytest.mark.parametrize(
    ("fields", "cost"),
    [
        ({"cost": 0.25}, 0.25),
        ({"cost": 0}, 0),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}, 5.25),
        ({"cost": 0.25, "is_byok": False, "cost_details": {"upstream_inference_cost": 5}}, 0.25),
        ({"cost": 0.25, "is_byok": True}, None),
        *[({"cost": odd}, None) for odd in (-1, "1", True, {"total": 1})],
    ],
)
def test_a_reported_cost_is_read(fields, cost):
    assert play("chat", costing(**fields)).reply.usage.cost == cost
    completed = {"type": "response.completed", "response": {"usage": {"input_tokens": 1} | fields}}
    assert play("responses", completed).reply.usage.cost == cost


@pytest.mark.parametrize(
    ("reported", "prices", "cost"),
    [({"cost": 7}, {}, 7), ({"cost": 7}, {"m": Price(3, 3)}, 3), ({}, {}, 1)],
)
def test_the_users_price_beats_a_reported_cost_which_beats_the_list(
    reported, prices, cost, monkeypatch
):
    monkeypatch.setattr("rho_fsm.providers._catalog.lookup", lambda *_: (Price(1, 1), None))
    with Server(Raw([sse(costing(**reported))])) as server:
        agent = Agent("m", provider=server.provider(), prices=prices, policy=Policy(max_cost=99))
        assert agent.run_sync("Hello").usage.cost == cost
