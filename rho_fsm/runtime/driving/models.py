"""From a model's name to its provider, price and context window."""

from collections.abc import Mapping

from attrs import evolve

from rho_fsm.core import ModelInfo
from rho_fsm.errors import ConfigError
from rho_fsm.model import Provider
from rho_fsm.policy import Price


class Models:
    def __init__(self, provider: Provider | None, prices: Mapping[str, Price] | None) -> None:
        streams = callable(getattr(provider, "stream", None)) and not isinstance(provider, type)
        if provider is not None and not streams:
            raise ConfigError(
                "provider= takes an object with a stream method, such as OpenAIChat()"
            )
        self._given = provider
        self._prices = dict(prices or {})
        for name, price in self._prices.items():
            if not isinstance(price, Price):
                raise ConfigError(f"prices[{name!r}] must be a Price(input=..., output=...)")
        self._resolved: dict[str, tuple[Provider, str]] = {}

    def describe(self, name: str) -> ModelInfo:
        if not isinstance(name, str) or not name.strip():
            raise ConfigError(f"a model is named by a text like 'openai:gpt-5', not {name!r}")
        # Imported here so that `import rho_fsm` does not load httpx.
        from rho_fsm.providers._catalog import lookup

        provider, model_id = self._resolve(name)
        origin = getattr(provider, "name", type(provider).__name__)
        listed_price, window = lookup(origin, model_id)
        # A price list can be out of date, so prefer the cost that the server reports.
        if listed_price:
            listed_price = evolve(listed_price, prefer_reported=True)
        api_for = getattr(provider, "api_for", None)
        return ModelInfo(
            name,
            model_id,
            origin,
            api_for(model_id) if api_for else getattr(provider, "api", "custom"),
            self._prices.get(name) or self._prices.get(model_id) or listed_price,
            getattr(provider, "context_window", None) or window,
        )

    def is_outdated(self, model: ModelInfo) -> bool:
        """Whether the context window has changed. A local model reports it only once loaded."""
        window = getattr(self.provider(model.name), "context_window", None)
        return bool(window) and window != model.context_window

    def provider(self, name: str) -> Provider:
        return self._resolve(name)[0]

    async def aclose(self) -> None:
        """Close the providers that were created here. The user closes a provider passed in."""
        for provider, _ in list(self._resolved.values()):
            if close := getattr(provider, "aclose", None):
                await close()

    def _resolve(self, name: str) -> tuple[Provider, str]:
        if self._given is not None:
            return self._given, name
        if name not in self._resolved:
            from rho_fsm.providers._registry import resolve

            self._resolved[name] = resolve(name)
        return self._resolved[name]
