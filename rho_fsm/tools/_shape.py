"""A type hint as a JSON Schema, and as a reader of values that fit it."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, TypeAlias, get_args, get_origin

import msgspec

from rho_fsm._text import describe, plain
from rho_fsm._tool_schema import declare_items
from rho_fsm.errors import ConfigError

Schema: TypeAlias = dict[str, Any]


class Shape:
    """`schema` describes the type, and refers to what it adds to `definitions`."""

    def __init__(self, hint: Any, definitions: Schema, subject: str) -> None:
        self._decode: Callable[[bytes], Any]
        try:
            if _is_pydantic(hint):
                adapter = _adapter(hint)
                self.schema = _share(partial(_pydantic_schema, adapter), definitions)
                self._decode = adapter.validate_json
            else:
                self.schema = _share(partial(_msgspec_schema, hint, definitions), definitions)
                self._decode = msgspec.json.Decoder(
                    hint, strict=False, dec_hook=_custom_value
                ).decode
        except NameError as error:
            raise ConfigError(f"{subject}: {error}. Define that type at module level") from error
        except Exception as error:  # Each library has errors of its own.
            raise ConfigError(
                f"{subject} has a type that a model cannot write ({error}). Use JSON's types, "
                "an enum, a Literal, a dataclass, a TypedDict, or an attrs or pydantic class. "
                "A tool gets objects of your own from ToolContext.deps"
            ) from error
        if get_origin(hint) is Annotated:
            for note in get_args(hint)[1:]:
                if isinstance(note, str):
                    self.schema.setdefault("description", note)

    def read(self, value: Any) -> Any:
        """Build a typed value that shares nothing with `value`."""
        return self._decode(msgspec.json.encode(plain(value)))

    def problem(self, value: Any, path: str) -> str | None:
        try:
            self.read(value)
        except msgspec.ValidationError as error:
            what, _, inner = str(error).partition(" - at `$")
            return _located(path + inner.removesuffix("`"), what)
        except Exception as error:  # From pydantic, or from the user's own checks.
            return _explain(error, path)
        return None


def object_schema(schema: Schema, definitions: Schema) -> Schema:
    whole = {**schema, "$defs": definitions} if definitions else schema
    declare_items(whole)
    return whole


def _located(path: str, what: str) -> str:
    return f"`{path.removeprefix('.')}`: {what}" if path else what


def _explain(error: Exception, path: str) -> str:
    if not _is_pydantic(error) or not hasattr(error, "errors"):
        return _located(path, describe(error))
    return "; ".join(
        _located(path + "".join(map(_path_step, item["loc"])), item["msg"])
        for item in error.errors()
    )


def _path_step(key: str | int) -> str:
    return f"[{key}]" if isinstance(key, int) else f".{key}"


def _share(generate: Callable[[str], Schema], definitions: Schema, prefix: str = "") -> Schema:
    """Move a schema's definitions to the tool's, renamed if two classes have one name."""
    schema = generate(f"#/$defs/{prefix}")
    own = {prefix + name: body for name, body in schema.pop("$defs", {}).items()}
    if any(definitions.get(name, body) != body for name, body in own.items()):
        return _share(generate, definitions, f"{prefix}Other")
    definitions.update(own)
    return schema


def _is_pydantic(hint: Any) -> bool:
    """Whether a model, a `Field` or another thing of pydantic's is anywhere in the hint."""
    if "pydantic" not in sys.modules:
        return False
    origin = get_origin(hint) or hint
    kind = origin if isinstance(origin, type) else type(origin)
    return (
        hasattr(kind, "__get_pydantic_core_schema__")
        or kind.__module__.partition(".")[0] in ("pydantic", "pydantic_core", "annotated_types")
        or any(map(_is_pydantic, get_args(hint)))
    )


def _adapter(hint: Any) -> Any:
    return sys.modules["pydantic"].TypeAdapter(hint)


def _pydantic_schema(adapter: Any, ref_prefix: str) -> Schema:
    return dict(adapter.json_schema(ref_template=ref_prefix + "{model}"))


def _msgspec_schema(hint: Any, definitions: Schema, ref_prefix: str) -> Schema:
    hook = partial(_custom_schema, definitions)
    return msgspec.json.schema(hint, schema_hook=hook, ref_template=ref_prefix + "{name}")


def _custom_schema(definitions: Schema, kind: type) -> Schema:
    if _is_pydantic(kind):
        return _share(partial(_pydantic_schema, _adapter(kind)), definitions)
    if issubclass(kind, PurePath):
        return {"type": "string"}
    raise TypeError(f"{kind.__qualname__} has no JSON form")


def _custom_value(kind: type, value: Any) -> Any:
    if issubclass(kind, PurePath):
        return kind(msgspec.convert(value, str))
    try:
        return _adapter(kind).validate_json(msgspec.json.encode(value))
    except ValueError as error:
        raise ValueError(_explain(error, "")) from None
