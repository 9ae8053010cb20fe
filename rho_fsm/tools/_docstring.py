"""Parses a docstring into the descriptions of a tool and of its parameters."""

import re

_PARAMETER_SECTION = r"(?m)^\s*(?:[:@](?:param|arg|key)|(?:Args|Arguments|Parameters|Params):?\s*$)"


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    if not re.search(_PARAMETER_SECTION, text):
        return text, {}
    import docstring_parser  # Slow to import, and most docstrings do not need it.

    try:
        # The newline preserves the first line's indent.
        parsed = docstring_parser.parse("\n" + text)
    except docstring_parser.ParseError:
        return text, {}
    if not parsed.params:
        return text, {}
    parts = [(parsed.description or "").strip()]
    for section in parsed.meta:
        if section.description and not isinstance(section, docstring_parser.DocstringParam):
            parts.append(f"{section.args[0].capitalize()}: {section.description}")
    notes = {item.arg_name: item.description for item in parsed.params if item.description}
    return "\n\n".join(filter(None, parts)), notes
