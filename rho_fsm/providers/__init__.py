"""Adapters for the three wire protocols and three clouds, and what a provider of your own needs."""

from rho_fsm.model import Delta, Provider, ProviderError, Reply, Request, ToolSpec
from rho_fsm.providers._anthropic import Anthropic
from rho_fsm.providers._catalog import lookup
from rho_fsm.providers._chat import OpenAIChat
from rho_fsm.providers._clouds import Azure, Bedrock, Vertex
from rho_fsm.providers._registry import resolve
from rho_fsm.providers._responses import OpenAIResponses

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
