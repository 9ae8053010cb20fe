"""Adapters for the three wire protocols, and what a provider of your own needs."""

from rho_fsm.model import Delta, Provider, ProviderError, Reply, Request, ToolSpec
from rho_fsm.providers import _quiet_httpx  # noqa: F401
from rho_fsm.providers._anthropic import Anthropic
from rho_fsm.providers._chat import OpenAIChat
from rho_fsm.providers._responses import OpenAIResponses

__all__ = [
    "Anthropic",
    "Delta",
    "OpenAIChat",
    "OpenAIResponses",
    "Provider",
    "ProviderError",
    "Reply",
    "Request",
    "ToolSpec",
]
