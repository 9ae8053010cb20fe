"""Escapes text for Mermaid."""

import re

_SPECIAL = re.compile(
    r"""[^\w .,!?'()\[\]=+/…-]
    | (?<![^\W_])_ | _(?![^\W_]) | (?<=\])\( | ^[-+] | (?<=\d)[.)](?=[ ])  # Markdown.
    | (?<=direction)[ ]  # This keyword is recognised anywhere in a line.
    """,
    re.VERBOSE,
)


def escaped(text: str) -> str:
    """Return `text` with every character that Mermaid might read as syntax written as an entity."""
    # Mermaid detects formulas and icons even in entities, so split them with an invisible joiner.
    parted = re.sub(r"(?<=\$)(?=\$)|(?<=:)(?=fa-)", "\u2060", text)
    return _SPECIAL.sub(lambda found: f"#{ord(found[0])};", parted)
