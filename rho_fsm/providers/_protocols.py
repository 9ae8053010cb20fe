"""The adapter of each wire protocol."""

from rho_fsm.providers._adapter import Adapter
from rho_fsm.providers._anthropic import Anthropic
from rho_fsm.providers._chat import OpenAIChat
from rho_fsm.providers._gemini import Gemini
from rho_fsm.providers._responses import OpenAIResponses
from rho_fsm.providers._vendors import Api

ADAPTERS: dict[Api, type[Adapter]] = {
    "chat": OpenAIChat,
    "responses": OpenAIResponses,
    "anthropic": Anthropic,
    "gemini": Gemini,
}
