"""Names that providers accept, for a server's tools and for their parameters."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from attrs import evolve

from rho_fsm.schemas.form import NAME_CHARS, NAME_LENGTH
from rho_fsm.tools import Tool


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


class Aliases:
    """Other names for the parameters that providers refuse, such as `_filter` for `$filter`.

    The model, rules, hooks and people all see the alias. Only the server sees its own name.
    """

    def __init__(self, declared: Tool) -> None:
        self._declared = declared
        names = distinct_names(declared.spec.parameters["properties"], _legal_parameter_name)
        self._aliases = {name: alias for name, alias in names.items() if name != alias}
        self._originals = {alias: name for name, alias in self._aliases.items()}

    def tool(self) -> Tool:
        """The declared tool, under the aliases."""
        if not self._aliases:
            return self._declared
        spec = evolve(self._declared.spec, parameters=self._schema())
        return evolve(self._declared, spec=spec, validate=self._problem, received=self._received)

    def for_the_server(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._declared.received(_renamed(arguments, self._originals))

    def _received(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return _renamed(self.for_the_server(arguments), self._aliases)

    def _problem(self, arguments: dict[str, Any]) -> str | None:
        """The server's name is taken too, since the tool's description may give that one."""
        for name, alias in self._aliases.items():
            if name in arguments and alias in arguments:
                return f"`{name}` and `{alias}` are one argument: give only `{alias}`"
        return self._declared.validate(_renamed(arguments, self._originals))

    def _schema(self) -> dict[str, Any]:
        def repointed(part: dict[str, Any]) -> dict[str, Any]:
            match str(part.get("$ref")).split("/"):
                case ["#", "properties", name, *rest] if unquote(name) in self._aliases:
                    part["$ref"] = "/".join(["#/properties", self._aliases[unquote(name)], *rest])
            return part

        original = json.dumps(self._declared.spec.parameters)
        schema: dict[str, Any] = json.loads(original, object_hook=repointed)
        for name in self._aliases:
            if isinstance(form := schema["properties"][name], dict):
                form["description"] = f"This is `{name}`. {form.get('description') or ''}".strip()
        return schema | {
            "properties": _renamed(schema["properties"], self._aliases),
            "required": [self._aliases.get(name, name) for name in schema["required"]],
        }


def _renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in values.items()}
