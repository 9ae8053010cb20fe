"""How vendors and models differ, as data, so that the adapters need not name any of them.

`VENDORS` says where each vendor is and where its key comes from. `RULES` says how a request must
differ for a vendor or a model. The facts come from the vendors' SDKs and from the model profiles
of pydantic-ai, litellm and pi.
"""

import functools
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

Api: TypeAlias = Literal["chat", "responses", "anthropic", "gemini"]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NOTHING: Mapping[str, Any] = MappingProxyType({})


# These are named tuples because attrs takes milliseconds to build classes of so many fields.
class Vendor(NamedTuple):
    name: str = ""
    base_url: str = ""  # A cloud has none: its address depends on the account.
    key_variables: tuple[str, ...] = ()  # The first variable that is set is used.
    token_variable: str = ""  # A bearer token, for when no key is set.
    needs_key: bool = True
    url_variables: tuple[str, ...] = ()
    url_suffix: str = ""  # What the vendor's SDK adds to the address in the variable.
    header_variables: Mapping[str, str] = _NOTHING  # Maps a header's name to its variable.
    custom_headers_variable: str = ""  # It holds lines of "Name: value".
    other_hosts: str = ""  # A regex for the vendor's other host names.
    is_hosted: bool = True  # False for a self-hosted server, which has no published price.
    api: Api = "chat"  # The protocol that its prefix uses.
    catalog: str = ""  # Its name in genai-prices, if that differs.


UNKNOWN = Vendor(needs_key=False)
OPENAI = Vendor(
    "openai",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    api="responses",
    url_variables=("OPENAI_BASE_URL",),
    header_variables={
        "openai-organization": "OPENAI_ORG_ID",
        "openai-project": "OPENAI_PROJECT_ID",
    },
    custom_headers_variable="OPENAI_CUSTOM_HEADERS",
    other_hosts=r"[a-z]+\.api\.openai\.com",
)
ANTHROPIC = Vendor(
    "anthropic",
    "https://api.anthropic.com",
    ("ANTHROPIC_API_KEY",),
    api="anthropic",
    token_variable="ANTHROPIC_AUTH_TOKEN",
    url_variables=("ANTHROPIC_BASE_URL",),
    custom_headers_variable="ANTHROPIC_CUSTOM_HEADERS",
)
GEMINI = Vendor(
    "gemini",
    "https://generativelanguage.googleapis.com/v1beta",
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),  # The second may be for another of Google's APIs.
    api="gemini",
    url_variables=("GOOGLE_GEMINI_BASE_URL",),
    url_suffix="/v1beta",
    catalog="google",
)
_OTHERS = (
    Vendor("openrouter", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)),
    Vendor("deepseek", "https://api.deepseek.com", ("DEEPSEEK_API_KEY",)),
    Vendor(
        "groq",
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        url_variables=("GROQ_BASE_URL",),
        url_suffix="/openai/v1",
    ),
    Vendor("mistral", "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",)),
    GEMINI,
    Vendor("xai", "https://api.x.ai/v1", ("XAI_API_KEY",), catalog="x-ai"),
    Vendor(
        "together",
        "https://api.together.ai/v1",
        ("TOGETHER_API_KEY",),
        url_variables=("TOGETHER_BASE_URL",),
        url_suffix="/v1",
        other_hosts=r"api\.together\.xyz",
    ),
    Vendor("fireworks", "https://api.fireworks.ai/inference/v1", ("FIREWORKS_API_KEY",)),
    Vendor(
        "cerebras",
        "https://api.cerebras.ai/v1",
        ("CEREBRAS_API_KEY",),
        url_variables=("CEREBRAS_BASE_URL",),
        url_suffix="/v1",
    ),
    Vendor(
        "moonshot",
        "https://api.moonshot.ai/v1",
        ("MOONSHOT_API_KEY", "MOONSHOTAI_API_KEY"),
        other_hosts=r"api\.moonshot\.cn",
        catalog="moonshotai",
    ),
    Vendor("zai", "https://api.z.ai/api/paas/v4", ("ZAI_API_KEY",)),
    Vendor(
        "ollama",
        "http://localhost:11434/v1",
        ("OLLAMA_API_KEY",),
        needs_key=False,
        is_hosted=False,
        url_variables=("OLLAMA_HOST", "OLLAMA_BASE_URL"),
        url_suffix="/v1",
    ),
)
VENDORS = {vendor.name: vendor for vendor in (OPENAI, ANTHROPIC, *_OTHERS)}

# Anyone can own an Azure host, so matching this pattern never selects a key from the environment.
_AZURE_HOSTS = r"[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)"
CLOUDS = {
    "azure": Vendor("azure", needs_key=False, other_hosts=_AZURE_HOSTS),
    "bedrock": Vendor("bedrock", needs_key=False, catalog="aws"),
    "vertex": Vendor("vertex", needs_key=False, catalog="google"),
}


class Dialect(NamedTuple):
    """How to write requests for one model at one vendor. The defaults are for unknown ones."""

    api: Api = "chat"  # The protocol in which a cloud offers the model.
    efforts: tuple[str, ...] = EFFORTS  # The levels that the model accepts.
    takes_cache_key: bool = False
    session_header: str = ""  # A header that routes a session to the machine that holds its cache.
    reserved_output: int = 0  # The part of the published window that input may not use.
    forces_calls: bool = False  # A request can insist on a call.
    strict_tools: bool = False  # The server can hold a tool's arguments to a simple schema.

    # Hosted tools. Chat Completions has none.
    hosted: tuple[str, ...] = ()
    hosted_alone: tuple[str, ...] = ()  # Those that cannot be given beside an agent's own tools.
    filters_domains: bool = True
    search_fee: float = 0.0  # USD for each search,
    one_search_fee: bool = False  # or for all those of a reply.
    sandbox_fee: float = 0.0  # USD for a reply that runs code, taken to start a new sandbox.

    # Chat Completions.
    cap_field: str = "max_tokens"
    # A dot means a nested field. Empty if the model takes no effort level.
    effort_field: str = "reasoning_effort"
    thinking_on: Mapping[str, Any] = _NOTHING  # Sent with every level but "none".
    thinking_off: Mapping[str, Any] = _NOTHING  # If set, sent in place of "none".
    with_tools: Mapping[str, Any] = _NOTHING  # Extra fields for requests that have tools.
    asks_for_usage: bool = True
    marks_cache: bool = False  # The model caches only what a request marks.
    echoes_reasoning: bool = True
    # Every assistant message must have reasoning, even if it is "".
    requires_reasoning: bool = False
    call_id: str = r"[a-zA-Z0-9_-]{1,40}"
    user_may_follow_tool: bool = True
    requires_call_signature: bool = False
    pdf_part: Literal["file", "document_url", "image_url"] = "file"

    # Responses.
    reasons: bool = True
    caches_instructions: bool = True  # Otherwise the system prompt goes as the first message.

    # Gemini.
    thinks_unasked: bool = False
    thinking_levels: bool = True  # Otherwise thinking gets a budget of tokens.
    files_in_results: bool = False
    shows_hosted_calls: bool = False  # A request can ask for the parts of the server's own calls.

    # Messages.
    # The API requires an output cap, and refuses one above the model's limit.
    output_limit: int = 8192
    adaptive_thinking: bool = False  # Otherwise thinking gets a budget of tokens.
    no_thinking: str = "disabled"  # The type of `thinking` that turns it off.
    body_version: str = ""  # `anthropic_version`, at the clouds that take it in the body.

    mantle_path: str = "/v1"  # Where Bedrock's Mantle endpoint serves the model.


class Rule(NamedTuple):
    vendors: tuple[str, ...]  # Empty for every server.
    models: str  # A pattern, searched for in the model's name.
    traits: Mapping[str, Any]  # Fields of `Dialect`.


def _rule(vendors: str, models: str = "", **traits: Any) -> Rule:
    for name in traits.keys() & {"efforts", "hosted", "hosted_alone"}:
        traits[name] = tuple(traits[name].split())
    return Rule(tuple(vendors.split()), models, traits)


_ANY = ""
_ON, _OFF = {"thinking": {"type": "enabled"}}, {"thinking": {"type": "disabled"}}
_NO_MINOR = r"(?![-.]\d\b)"  # So that "5" does not match "5-5", but does match "5-20260101".
_CLAUDE_TO_4_5 = rf"claude-(3|[a-z]+-4([-.][0-5]\b|{_NO_MINOR}))"
_CLAUDE_4_6 = r"claude-[a-z]+-4[-.]6"
_GPT = r"(^|[./:])gpt-"
_GEMINI_2 = r"gemini-[12]\."
_BOTH = "web_search code_execution"

# Every rule that matches applies, in order, so a later one overrides an earlier one.
RULES = (
    # Vendors.
    _rule(
        "openai azure",
        cap_field="max_completion_tokens",
        takes_cache_key=True,
        echoes_reasoning=False,
    ),
    _rule("azure", api="responses"),
    _rule(
        "azure",
        "deepseek|llama|mistral|codestral|grok|kimi|phi-|cohere|gpt-oss",
        api="chat",
        cap_field="max_tokens",
        takes_cache_key=False,
    ),
    _rule("azure bedrock vertex", "claude", api="anthropic"),
    _rule("vertex", "gemini", api="gemini"),
    _rule("bedrock vertex", _GPT + "(?!oss)", api="responses"),
    _rule("bedrock", _GPT + "(?!oss)|gemma-4|grok", mantle_path="/openai/v1"),
    _rule("bedrock", "^arn:.*application-inference-profile", api="anthropic"),
    _rule("bedrock", body_version="bedrock-2023-05-31"),
    _rule("vertex", body_version="vertex-2023-10-16"),
    # Bedrock refuses the newer version for models before Claude 4.7.
    _rule("bedrock vertex", f"(?!{_CLAUDE_TO_4_5}|{_CLAUDE_4_6})claude", body_version="2026-10-21"),
    _rule("openrouter", effort_field="reasoning.effort", session_header="x-session-id"),
    _rule("openrouter", "^~?anthropic/", marks_cache=True),
    _rule(
        "deepseek",
        efforts="none low high max",
        thinking_on=_ON,
        thinking_off=_OFF,
        requires_reasoning=True,
    ),
    _rule("groq", cap_field="max_completion_tokens", echoes_reasoning=False),
    _rule(
        "groq",
        r"qwen3(?!\.[89])",
        efforts="none high",
        effort_field="",
        thinking_on={"reasoning_effort": "default"},
        thinking_off={"reasoning_effort": "none"},
    ),
    _rule("groq", r"qwen3\.[89]", efforts="none low medium high"),
    _rule(
        "mistral",
        asks_for_usage=False,
        takes_cache_key=True,
        session_header="x-affinity",
        echoes_reasoning=False,
        call_id=r"[a-zA-Z0-9]{9}",
        user_may_follow_tool=False,
        pdf_part="document_url",
    ),
    _rule("mistral", "m(ag)?istral-(small|medium)", efforts="none high"),
    _rule("mistral", "mistral-large-(4|latest)", efforts="low medium high"),
    _rule("gemini", echoes_reasoning=False, requires_call_signature=True, pdf_part="image_url"),
    _rule(
        "vertex",
        "gemini",
        echoes_reasoning=False,
        requires_call_signature=True,
        pdf_part="image_url",
    ),
    _rule("xai", cap_field="max_completion_tokens", efforts="low medium high xhigh"),
    _rule("xai", r"grok-4\.3", efforts="none low medium high xhigh"),
    _rule(
        "together",
        efforts="none low medium high",
        thinking_on={"reasoning": {"enabled": True}},
        thinking_off={"reasoning": {"enabled": False}},
    ),
    _rule("cerebras", cap_field="max_completion_tokens", efforts="none low medium high"),
    _rule("moonshot", requires_reasoning=True, efforts="low high max"),
    _rule(
        "moonshot",
        "kimi-k2",
        efforts="none high",
        effort_field="",
        thinking_on=_ON,
        thinking_off=_OFF,
    ),
    _rule(
        "zai",
        efforts="low high max",
        thinking_on={"thinking": {"type": "enabled", "clear_thinking": False}},
        thinking_off=_OFF,
    ),
    _rule("zai", r"glm-(4|5(?!\.[2-9]))", efforts="none high", effort_field=""),
    _rule("zai", r"glm-5\.2", efforts="none high max"),
    _rule("zai", r"glm-(4\.[6-9]|[5-9])", with_tools={"tool_stream": True}),
    _rule("groq cerebras together fireworks bedrock", "gpt-oss", efforts="low medium high"),
    # Claude, wherever it is served. A model newer than these rules matches only the first one.
    _rule(
        _ANY,
        "claude-",
        output_limit=128_000,
        adaptive_thinking=True,
        efforts="low medium high xhigh max",
    ),
    _rule(
        _ANY,
        rf"claude-(opus-4[-.][78]|(opus|sonnet)-5{_NO_MINOR}|(sonnet|haiku)-5[-.]5)",
        efforts="none low medium high xhigh max",
    ),
    _rule(_ANY, "claude-sonnet-5[-.]5", no_thinking="between_tools"),
    _rule(_ANY, _CLAUDE_4_6, efforts="none low medium high max"),
    _rule(
        _ANY,
        _CLAUDE_TO_4_5,
        output_limit=64_000,
        adaptive_thinking=False,
        efforts=" ".join(EFFORTS),
    ),
    _rule(_ANY, rf"claude-opus-4([-.][01]\b|{_NO_MINOR})", output_limit=32_000),
    _rule(_ANY, "claude-3[-.]5", output_limit=8192),
    _rule(_ANY, "claude-3-(haiku|sonnet|opus)", output_limit=4096),
    # OpenAI's models, wherever they are served.
    _rule(_ANY, "^(ft:)?(gpt-[34]|chatgpt-|gpt-5-chat)", reasons=False),
    _rule(_ANY, _GPT + "[5-9]", reserved_output=128_000),
    _rule(_ANY, _GPT + "5(-mini|-nano)?(-20.*)?$", efforts="minimal low medium high"),
    _rule(_ANY, _GPT + r"5\.1(-20.*)?$", efforts="none low medium high"),
    _rule(_ANY, _GPT + r"5\.[2-5]\b", efforts="none low medium high xhigh"),
    _rule(_ANY, _GPT + r"5\.[2-5]-pro", efforts="medium high xhigh"),
    _rule(_ANY, _GPT + "5-pro", efforts="high", reserved_output=272_000),
    _rule(_ANY, _GPT + r"(5\.6|6)\b", efforts="none low medium high xhigh max"),
    _rule(
        _ANY, _GPT + r"(6.*-astra|6\.\d-sol|(5\.6|6)-cyber)", efforts="low medium high xhigh max"
    ),
    _rule("openai azure", r"^o[134]\b", efforts="low medium high"),
    _rule(_ANY, _GPT + r"6\.[23]\b", caches_instructions=False),
    # Gemini, wherever it is served.
    _rule(
        _ANY,
        "gemini-",
        efforts="minimal low medium high",
        thinks_unasked=True,
        files_in_results=True,
    ),
    _rule(
        _ANY, r"gemini-(3\.[7-9]-flash|3\.1-pro|4|(pro|flash)-latest)", efforts="low medium high"
    ),
    _rule(_ANY, "gemini-3-pro", efforts="low high"),
    _rule(_ANY, "gemini-4-(hydrogen|neon)", efforts="low medium high xhigh"),
    _rule(_ANY, "gemini-helium", efforts="minimal low medium high xhigh"),
    _rule(_ANY, _GEMINI_2, thinking_levels=False, files_in_results=False),
    _rule(_ANY, r"gemini-2\.5-flash", efforts="none minimal low medium high"),
    _rule(_ANY, r"gemini-(1\.|2\.0|2\.5-flash-lite)", thinks_unasked=False),
    _rule("gemini", "gemma-4", efforts="minimal high"),
    # Typed results. A server that is not named here is asked for nothing more.
    _rule("openai azure", _GPT + r"(4\.1|[5-9])|^o[34]\b", forces_calls=True, strict_tools=True),
    _rule("openai azure", _GPT + "4o", forces_calls=True),
    _rule("gemini vertex", "gemini-", forces_calls=True),
    _rule("mistral", forces_calls=True),
    # Later models think unasked, and a forced call is refused or stops their thinking.
    _rule("anthropic azure bedrock vertex", "claude-(3|[a-z]+-4)", forces_calls=True),
    _rule("anthropic", r"claude-[a-z]+-(4[-.][5-8]\b|[5-9])", strict_tools=True),
    # Hosted tools. A gateway is taken to pass them on to the model's maker.
    _rule("openai azure", hosted=_BOTH, search_fee=0.01, sandbox_fee=0.03),
    _rule(_ANY, _GPT + "(?!oss)", hosted=_BOTH, search_fee=0.01, sandbox_fee=0.03),
    _rule(_ANY, "claude-", hosted=_BOTH, search_fee=0.01, sandbox_fee=0.0),
    _rule(_ANY, "gemini-", hosted=_BOTH, search_fee=0.014, filters_domains=False),
    _rule(_ANY, r"gemini-(?![12]\.)", shows_hosted_calls=True),
    _rule("bedrock openrouter", hosted="", search_fee=0.0, sandbox_fee=0.0),
    _rule("vertex", "claude-", hosted="web_search"),
    _rule("vertex", _GPT, hosted=""),
    # Vertex reports a search only with the text that cites it, so a call could hide one from rules.
    _rule("vertex", "gemini-", shows_hosted_calls=False, hosted_alone="web_search"),
    _rule(_ANY, _GEMINI_2, hosted_alone=_BOTH, search_fee=0.035, one_search_fee=True),
)


@functools.lru_cache(maxsize=256)
def dialect_of(vendor: str, model: str) -> Dialect:
    dialect = Dialect()
    for rule in RULES:
        if (not rule.vendors or vendor in rule.vendors) and re.search(rule.models, model.lower()):
            dialect = dialect._replace(**rule.traits)
    return dialect
