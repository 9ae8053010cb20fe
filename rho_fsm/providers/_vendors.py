"""Each known vendor's address and key, and how its Chat Completions departs from the rest."""

from collections.abc import Callable
from typing import Any

from attrs import frozen


def _flat_effort(effort: str) -> dict[str, Any]:
    return {"reasoning_effort": effort}


def _nested_effort(effort: str) -> dict[str, Any]:
    return {"reasoning": {"effort": effort}}


def _deepseek_effort(effort: str) -> dict[str, Any]:
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    level = {"minimal": "low", "medium": "high", "xhigh": "max"}.get(effort, effort)
    return {"thinking": {"type": "enabled"}, "reasoning_effort": level}


@frozen
class Vendor:
    """The defaults describe a server that we know nothing about."""

    name: str = ""
    base_url: str = ""
    key_variable: str | None = None
    cap_field: str = "max_tokens"
    effort: Callable[[str], dict[str, Any]] = _flat_effort
    asks_for_usage: bool = True
    takes_cache_key: bool = False
    cache_marked_models: tuple[str, ...] = ()  # Prefixes of those that cache only when asked.
    echoes_reasoning: bool = True
    requires_reasoning: bool = False  # On every assistant message, if only as "".
    call_id: str = r"[a-zA-Z0-9_-]{1,40}"
    user_may_follow_tool: bool = True
    requires_call_signature: bool = False


UNKNOWN = Vendor()
OPENAI = Vendor(
    "openai",
    "https://api.openai.com/v1",
    "OPENAI_API_KEY",
    cap_field="max_completion_tokens",
    takes_cache_key=True,
    echoes_reasoning=False,
)
ANTHROPIC = Vendor("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY")
_OTHERS = (
    Vendor(
        "openrouter",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        effort=_nested_effort,
        cache_marked_models=("anthropic/",),
    ),
    Vendor(
        "deepseek",
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        effort=_deepseek_effort,
        requires_reasoning=True,
    ),
    Vendor(
        "groq",
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        cap_field="max_completion_tokens",
        echoes_reasoning=False,
    ),
    Vendor(
        "mistral",
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        asks_for_usage=False,
        echoes_reasoning=False,
        call_id=r"[a-zA-Z0-9]{9}",
        user_may_follow_tool=False,
    ),
    Vendor(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        echoes_reasoning=False,
        requires_call_signature=True,
    ),
    Vendor("ollama", "http://localhost:11434/v1"),
)
VENDORS = {vendor.name: vendor for vendor in (OPENAI, ANTHROPIC, *_OTHERS)}
