"""Published prices and context windows, from the data that genai-prices ships with."""

import functools
from typing import Any

from rho_fsm.policy import Price
from rho_fsm.providers._vendors import CLOUDS, VENDORS, dialect_of


@functools.lru_cache(maxsize=256)
def lookup(provider_name: str, model: str) -> tuple[Price | None, int | None]:
    """Return a model's price and its context window in tokens. Each is None if unknown."""
    vendor = CLOUDS.get(provider_name) or VENDORS.get(provider_name)
    if vendor is None or not vendor.is_hosted:
        return None, None
    try:
        from genai_prices import Usage, calc_price

        name = model.removeprefix(f"{vendor.catalog}/")  # Vertex writes "google/gemini-...".
        found = calc_price(Usage(), name, provider_id=vendor.catalog or vendor.name)
    except (ImportError, LookupError):
        return None, None
    window, reserved = found.model.context_window, dialect_of(vendor.name, model).reserved_output
    if window and window > reserved:
        window -= reserved
    return _price(found.model_price), window


def _price(listed: Any) -> Price | None:
    rates = (listed.input_mtok, listed.output_mtok, listed.cache_read_mtok, listed.cache_write_mtok)
    if rates[0] is None or rates[1] is None:
        return None
    starts = {tier.start for rate in rates for tier in getattr(rate, "tiers", ())}
    tiers = [(start, Price(*[_rate(rate, start) for rate in rates])) for start in starts]
    return Price(*[_rate(rate, -1) for rate in rates], tiers=tiers)


def _rate(listed: Any, beyond: int) -> Any:
    """The rate for a prompt of just over `beyond` tokens, or None if no rate is listed."""
    reached = [tier.price for tier in getattr(listed, "tiers", ()) if tier.start <= beyond]
    rate = reached[-1] if reached else getattr(listed, "base", listed)
    return None if rate is None else float(rate)
