"""Published prices and context windows, from the data that genai-prices ships with."""

import functools
from typing import Any

from rho_fsm.policy import Price
from rho_fsm.providers._vendors import VENDORS

_CATALOG_NAMES = {"gemini": "google"}


@functools.lru_cache(maxsize=256)
def lookup(provider_name: str, model: str) -> tuple[Price | None, int | None]:
    """A model's price and context window, each None if unknown."""
    vendor = VENDORS.get(provider_name)
    if vendor is None or vendor.key_variable is None:  # One's own server has no published price.
        return None, None
    try:
        from genai_prices import Usage, calc_price

        catalog_name = _CATALOG_NAMES.get(provider_name, provider_name)
        found = calc_price(Usage(), model, provider_id=catalog_name)
    except (ImportError, LookupError):
        return None, None
    rates = found.model_price
    fresh, output = _rate(rates.input_mtok), _rate(rates.output_mtok)
    if fresh is None or output is None:
        return None, found.model.context_window
    price = Price(fresh, output, _rate(rates.cache_read_mtok), _rate(rates.cache_write_mtok))
    return price, found.model.context_window


def _rate(listed: Any) -> float | None:
    # A price that rises with the length of the prompt counts at its first tier.
    return None if listed is None else float(getattr(listed, "base", listed))
