"""Keeps JSON as it was written, since parsing and rewriting it would round or reformat numbers."""

import json
import re
from typing import Any

import msgspec

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")


def member(raw: bytes, key: str) -> bytes:
    """Return the text of one member of a JSON object, or b"" if `raw` is not strict JSON."""
    try:
        return bytes(_MEMBERS.decode(raw).get(key, b""))
    except (ValueError, RecursionError):
        return b""


def exact(raw: bytes, value: Any) -> str:
    """Return `raw` with printable non-ASCII characters unescaped, or `value` if `raw` is empty."""
    if not raw:
        return json.dumps(value, ensure_ascii=False)
    text = raw.decode("utf-8-sig", "replace").strip()
    return _ESCAPES.sub(_unescaped, text) if "\\u" in text else text


def _unescaped(found: re.Match[str]) -> str:
    letters: str = json.loads(f'"{found[0]}"')
    return letters if letters != "\\" and letters.isprintable() else found[0]
