import pytest

from rho_fsm import Policy, Price
from rho_fsm.errors import ConfigError
from rho_fsm.messages import Usage


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_iterations", 0),
        ("max_iterations", True),
        ("max_retries", 1.5),
        ("max_cost", -1),
        ("retry_base", float("nan")),
        ("stream_idle_timeout", 0),
        ("max_tool_concurrency", "4"),
        ("fallback_model", ""),
        ("on_compaction_failure", "ignore"),
    ],
)
def test_an_impossible_policy_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=f"Policy.{name} must be"):
        Policy(**{name: value})


def test_cache_prices_default_to_the_input_price():
    usage = Usage(1_000_000, 1_000_000, 1_000_000, 1_000_000)
    assert Price(3, 15).charge(usage).cost == 24
    assert Price(3, 15, cache_read=0, cache_write=4).charge(usage).cost == 22


def test_a_total_with_an_unknown_price_in_it_is_unknown():
    priced = Price(1, 1).charge(Usage(5, 5))
    assert (Usage() + priced + Usage()).cost == priced.cost
    assert (priced + Usage(1, 1)).cost is None
