"""Requests in Gemini's own protocol, on the Gemini API and on Vertex."""

import base64
import re
from collections.abc import Sequence
from itertools import chain
from urllib.parse import quote

import httpx
from attrs import define, field

from rho_fsm.messages import AssistantBlock, HostedCall, Text, Thinking, ToolCall
from rho_fsm.model import WEB_SEARCH, ProviderError, Request, ToolSpec
from rho_fsm.providers._adapter import Adapter, output_cap
from rho_fsm.providers._effort import LEVELS, effort_for
from rho_fsm.providers._endpoint import joined
from rho_fsm.providers._gemini_reader import GeminiReader
from rho_fsm.providers._history import (
    Part,
    Results,
    attachments_of,
    in_words,
    own_blocks,
    text_of,
)
from rho_fsm.providers._json import Object, load_signature
from rho_fsm.providers._vendors import GEMINI, Dialect

# What Google documents for a call that another model made. The field holds bytes, hence Base64.
_UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()
_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 24576}


class Gemini(Adapter):
    """`base_url` ends with the API's version, such as `/v1beta`."""

    api = "google-generative-ai"
    _home = GEMINI
    _path = ""
    _history_field = "contents"
    _key_header = "x-goog-api-key"

    def _url(self, model: str) -> httpx.URL:
        name = quote(model.removeprefix("google/").removeprefix("models/"), safe="@")
        path = f"/models/{name}:streamGenerateContent"
        return joined(super()._url(model), path).copy_merge_params({"alt": "sse"})

    def _reader(self) -> GeminiReader:
        return GeminiReader()

    def _writer(self, dialect: Dialect) -> "_Writer":
        return _Writer(dialect.files_in_results)

    def _fields(self, request: Request, dialect: Dialect) -> Object:
        config: Object = {}
        if request.max_output_tokens:
            config["maxOutputTokens"] = output_cap(request.max_output_tokens, request.room)
        if thinking := _thinking(effort_for(request.effort, dialect), dialect):
            config["thinkingConfig"] = thinking
        fields: Object = {"model": None, "stream": None, "generationConfig": config}
        if request.system and request.system.strip():
            fields["systemInstruction"] = {"role": "user", "parts": [{"text": request.system}]}
        tools: list[Object] = [
            {"googleSearch" if tool.name == WEB_SEARCH else "codeExecution": {}}
            for tool in request.hosted
        ]
        choice: Object = {}
        if request.tools:
            tools.append({"functionDeclarations": [_tool(tool) for tool in request.tools]})
        if request.hosted and dialect.shows_hosted_calls:
            choice["includeServerSideToolInvocations"] = True
        if request.must_call and dialect.forces_calls:
            choice["functionCallingConfig"] = {"mode": "ANY"}
        return fields | {"tools": tools or None, "toolConfig": choice or None}


def _thinking(effort: str | None, dialect: Dialect) -> Object:
    if effort is None:  # The summaries also show that a long thought has not stalled.
        return {"includeThoughts": True} if dialect.thinks_unasked else {}
    if dialect.thinking_levels:
        return {"includeThoughts": True, "thinkingLevel": effort.upper()}
    if effort not in _BUDGETS:
        raise ProviderError(f"unknown effort {effort!r}: {LEVELS}")
    return {"includeThoughts": effort != "none", "thinkingBudget": _BUDGETS[effort]}


def _tool(tool: ToolSpec) -> Object:
    named = {"name": tool.name, "description": tool.description}
    return named | {"parametersJsonSchema": tool.parameters}


@define
class _Writer:
    files_in_results: bool
    call_id: str = r"[\s\S]+"  # Our ids are not sent.
    resumes: bool = False
    # A result names its call by the tool, and by Gemini's own id if the call had one.
    _named: dict[str, Object] = field(factory=dict, eq=False)

    def output(self, blocks: Sequence[AssistantBlock]) -> list[Object]:
        self._named = {}
        sent = [part for block in blocks for part in self._sent(block)]
        if first := next((part for part in sent if "functionCall" in part), None):
            first.setdefault("thoughtSignature", _UNSIGNED)
        said = [_part(in_words(block)) for block in blocks if isinstance(block, HostedCall)]
        return [{"role": "model", "parts": sent or said}]

    def _sent(self, block: AssistantBlock) -> list[Object]:
        signed = {"thoughtSignature": block.signature} if block.signature else {}
        match block:
            case Text() if signed or block.text.strip():
                return [{"text": block.text} | signed]
            case Thinking() if signed:
                return [{"text": block.thinking, "thought": True, **signed}]
            case HostedCall():  # A search that was only reported has no parts.
                return own_blocks(block)
            case ToolCall():
                own = load_signature(block.signature, dict[str, str]) or {}
                named = {"name": re.sub(r"^(?![a-zA-Z_])", "_", block.name)}
                named = self._named[block.id] = named | (
                    {"id": own.pop("id")} if "id" in own else {}
                )
                return [{"functionCall": {**named, "args": block.arguments}, **own}]
        return []

    def input(self, results: Results, prompts: list[list[Part]], last: bool) -> list[Object]:
        responses: list[Object] = []
        moved: list[Part] = []
        for message, content in results:
            # It goes as text, because Gemini takes a "$ref" in a JSON result for a reference.
            text = text_of(content) or "(see the attachment)"
            result: Object = {"response": {"error" if message.is_error else "output": text}}
            if (files := attachments_of(content)) and self.files_in_results:
                result["parts"] = [_part(each) for each in files]
            elif files:
                moved += [Text(f"From the tool {message.name}:"), *files]
            named = self._named.get(message.call_id, {"name": message.name})
            responses.append({"functionResponse": named | result})
        # The turn after calls must have their results, and nothing else.
        turns = [responses, [_part(part) for part in chain(moved, *prompts)]]
        return [{"role": "user", "parts": each} for each in turns if each]


def _part(part: Part) -> Object:
    if isinstance(part, Text):
        return {"text": part.text}
    return {"inlineData": {"mimeType": part.mime_type, "data": part.data}}
