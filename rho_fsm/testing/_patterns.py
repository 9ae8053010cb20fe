"""Generates a few texts that match a schema's `pattern`.

Hypothesis has `from_regex`, but the tools are known only after an ordeal has been drawn, and
`rho-fsm sample` runs without Hypothesis.
"""

import re
import string
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_CHARACTERS = "abc123ABC" + string.printable
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}


def texts_matching(pattern: str, least: int) -> list[str]:
    """Return up to three matches of at least `least` characters, or none for a complex pattern."""
    try:
        parsed = _parser.parse(pattern)
    except re.error:
        return []
    for repeats in range(1, least + 2):
        made = dict.fromkeys(_text(parsed, choice, repeats) for choice in range(3))
        if texts := [text for text in made if len(text) >= least and re.search(pattern, text)]:
            return texts
    return []


def _text(nodes: Any, choice: int, repeats: int) -> str:
    text = ""
    for kind, value in nodes:
        match str(kind):
            case "LITERAL":
                text += chr(value)
            case "IN" | "ANY" | "NOT_LITERAL":
                fitting = [each for each in _CHARACTERS if _admits(kind, value, each)]
                text += fitting[choice % len(fitting)] if fitting else ""
            case "BRANCH":
                text += _text(value[1][choice % len(value[1])], choice, repeats)
            case "SUBPATTERN":
                text += _text(value[-1], choice, repeats)
            case "MAX_REPEAT" | "MIN_REPEAT":
                fewest, most, part = value
                text += _text(part, choice, repeats) * min(max(fewest, repeats), int(most))
    return text


def _admits(kind: Any, value: Any, character: str) -> bool:
    match str(kind):
        case "IN":
            negated = str(value[0][0]) == "NEGATE"
            return negated != any(_admits(k, v, character) for k, v in value[negated:])
        case "LITERAL":
            return character == chr(value)
        case "NOT_LITERAL":
            return character != chr(value)
        case "RANGE":
            return chr(value[0]) <= character <= chr(value[1])
        case "CATEGORY":
            name = str(value)
            return ("NOT" in name) != bool(re.match(_CATEGORIES[name.split("_")[-1]], character))
    return True
