"""Adapters for the three wire protocols and three clouds, and what a provider of your own needs."""

from typing import TYPE_CHECKING

from rho_fsm.model import Delta, Provider, ProviderError, Reply, Request, ToolSpec
from rho_fsm.providers._anthropic import Anthropic
from rho_fsm.providers._catalog import lookup
from rho_fsm.providers._chat import OpenAIChat
from rho_fsm.providers._registry import resolve
from rho_fsm.providers._responses import OpenAIResponses

if TYPE_CHECKING:
    from rho_fsm.providers._clouds import Azure, Bedrock, Vertex
else:

    def __getattr__(name):
        # Loaded on first use, so that an agent that needs no cloud starts sooner.
        if name not in ("Azure", "Bedrock", "Vertex"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from rho_fsm.providers import _clouds

        return getattr(_clouds, name)


__all__ = [
    "Anthropic",
    "Azure",
    "Bedrock",
    "Delta",
    "OpenAIChat",
    "OpenAIResponses",
    "Provider",
    "ProviderError",
    "Reply",
    "Request",
    "ToolSpec",
    "Vertex",
    "lookup",
    "resolve",
]
