"""Adapters for the four wire protocols and three clouds, and what a provider of your own needs."""

from typing import TYPE_CHECKING

from rho_fsm.base.lazy import lazy_names
from rho_fsm.model import Delta, HostedSpec, Provider, ProviderError, Reply, Request, ToolSpec

if TYPE_CHECKING:
    from rho_fsm.providers._anthropic import Anthropic
    from rho_fsm.providers._chat import OpenAIChat
    from rho_fsm.providers._clouds import Azure, Bedrock, Vertex
    from rho_fsm.providers._gemini import Gemini
    from rho_fsm.providers._responses import OpenAIResponses
else:  # The adapters import httpx, which a program with a provider of its own does without.
    __getattr__ = lazy_names(
        __name__,
        _anthropic=("Anthropic",),
        _chat=("OpenAIChat",),
        _clouds=("Azure", "Bedrock", "Vertex"),
        _gemini=("Gemini",),
        _responses=("OpenAIResponses",),
    )

__all__ = [
    "Anthropic",
    "Azure",
    "Bedrock",
    "Delta",
    "Gemini",
    "HostedSpec",
    "OpenAIChat",
    "OpenAIResponses",
    "Provider",
    "ProviderError",
    "Reply",
    "Request",
    "ToolSpec",
    "Vertex",
]
