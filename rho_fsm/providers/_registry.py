"""Resolves a "prefix:name" string to a provider."""

from rho_fsm.errors import ConfigError
from rho_fsm.model import Provider
from rho_fsm.providers._protocols import ADAPTERS
from rho_fsm.providers._vendors import CLOUDS, VENDORS

PREFIXES = (*VENDORS, *CLOUDS, "local")


def resolve(model: str) -> tuple[Provider, str]:
    """The provider that a model's prefix names, and the model's name without it."""
    prefix, _, name = model.partition(":")
    if prefix not in PREFIXES or not name.strip():
        raise ConfigError(_refusal(model))
    if prefix == "local":
        from rho_fsm.providers._local import Local

        return Local(name), name
    if prefix in CLOUDS:
        from rho_fsm.providers._clouds import PROVIDERS

        return PROVIDERS[prefix](), name
    adapter = ADAPTERS[VENDORS[prefix].api]
    return adapter._at(adapter._locate(VENDORS[prefix])), name


def _refusal(model: str) -> str:
    from difflib import get_close_matches

    prefix, colon, name = model.partition(":" if ":" in model else "/")
    aliases = {"google": "gemini", "claude": "anthropic", "gpt": "openai"}
    aliases |= {"aws": "bedrock", "grok": "xai", "kimi": "moonshot", "glm": "zai"}
    guess = None
    if colon and name.strip():
        close = get_close_matches(prefix.lower(), [*PREFIXES, *aliases], n=1)
        guess = close and f"{aliases.get(close[0], close[0])}:{name}"
    elif not colon:
        family = model.partition("-")[0].lower()
        family = aliases.get(family, family)
        guess = f"{family}:{model}" if family in PREFIXES and "-" in model else None
    hint = f" Did you mean {guess!r}?" if guess else ""
    return (
        f"the model {model!r} is not PREFIX:NAME with a known prefix.{hint} "
        f"The prefixes are {', '.join(PREFIXES)}; for another server, give a provider or base URL."
    )
