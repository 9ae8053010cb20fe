"""Text in Mermaid."""

import re

_SPECIAL = re.compile(r"[^\w .,!?'()\[\]=+/…-]")


def escaped(text: str) -> str:
    """`text` with every character that Mermaid might read as syntax written as an entity."""
    return _SPECIAL.sub(lambda found: f"#{ord(found[0])};", text)
