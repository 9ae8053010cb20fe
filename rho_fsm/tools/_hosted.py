"""Tools that the model's vendor runs, while the model writes its reply."""

from collections.abc import Sequence
from typing import Any

from rho_fsm.errors import ConfigError, ToolError
from rho_fsm.messages import ToolOutput
from rho_fsm.model import CODE_EXECUTION, WEB_SEARCH, HostedSpec
from rho_fsm.tools._tool import Tool, ToolContext


def web_search(*, allowed_domains: Sequence[str] | None = None) -> Tool:
    """The vendor's web search. Rules know it as "web_search".

    Args:
        allowed_domains: Search only these sites, such as `["docs.python.org"]`.
    """
    domains = () if allowed_domains is None else allowed_domains
    is_list = isinstance(domains, list | tuple) and all(isinstance(d, str) and d for d in domains)
    if not is_list or (allowed_domains is not None and not domains):
        raise ConfigError('allowed_domains takes a list of sites, such as ["docs.python.org"]')
    return _hosted(WEB_SEARCH, "Search the web.", tuple(domains))


def code_execution() -> Tool:
    """The vendor's sandbox, in which the model runs code. Rules know it as "code_execution"."""
    return _hosted(CODE_EXECUTION, "Run code in a sandbox.")


def _hosted(name: str, description: str, domains: tuple[str, ...] = ()) -> Tool:
    async def invoke(arguments: dict[str, Any], context: ToolContext) -> ToolOutput:
        raise ToolError(f"{name} runs at the vendor, so it cannot be called as a function")

    # Each vendor has arguments of its own, so there are none that a rule could rely on.
    spec = HostedSpec(name, description, {"type": "object", "properties": {}}, domains)
    return Tool(spec=spec, validate=lambda arguments: None, invoke=invoke, read_only=True)
