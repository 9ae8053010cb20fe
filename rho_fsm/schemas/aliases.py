"""Names that providers accept, for tools and parameters that were named elsewhere."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from rho_fsm.schemas.form import NAME_CHARS, NAME_LENGTH
from rho_fsm.schemas.references import Schema


def distinct_names(
    names: Iterable[str], legal: Callable[[str], str], taken: Iterable[str] = (), prefix: str = ""
) -> dict[str, str]:
    """A legal name for each. One that is too long or would clash gets a hash suffix."""
    given, used = {}, set(taken)
    # Names that are already legal go first, so that they stay unchanged.
    for name in sorted(names, key=lambda name: legal(prefix + name) != prefix + name):
        chosen = base = legal(prefix + name)
        seed = name
        while len(chosen) > NAME_LENGTH or chosen in used:
            seed = hashlib.sha256(seed.encode()).hexdigest()[:8]
            chosen = f"{base[: NAME_LENGTH - len(seed) - 1]}_{seed}"
        used.add(chosen)
        given[name] = chosen
    return given


def legal_tool_name(name: str) -> str:
    changed = re.sub(f"[^{NAME_CHARS}]", "_", name)
    # Gemini requires a name to start with a letter or an underscore.
    return changed if re.match("[A-Za-z_]", changed) else f"_{changed}"


def _legal_parameter_name(name: str) -> str:
    """Claude refuses a whole request for one parameter with any other character."""
    return re.sub(f"[^.{NAME_CHARS}]", "_", name) or "_"


def aliases_in(schema: Schema) -> dict[str, str]:
    """Another name for each parameter that providers refuse, such as `_filter` for `$filter`."""
    names = distinct_names(schema["properties"], _legal_parameter_name)
    return {name: alias for name, alias in names.items() if name != alias}


def under_aliases(original: Schema, aliases: Mapping[str, str]) -> Schema:
    def repointed(part: Schema) -> Schema:
        match str(part.get("$ref")).split("/"):
            case ["#", "properties", name, *rest] if unquote(name) in aliases:
                part["$ref"] = "/".join(["#/properties", aliases[unquote(name)], *rest])
        return part

    schema: Schema = json.loads(json.dumps(original), object_hook=repointed)
    for name in aliases:
        if isinstance(form := schema["properties"][name], dict):
            form["description"] = f"This is `{name}`. {form.get('description') or ''}".strip()
    return schema | {
        "properties": renamed(schema["properties"], aliases),
        "required": [aliases.get(name, name) for name in schema["required"]],
    }


def renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in values.items()}
