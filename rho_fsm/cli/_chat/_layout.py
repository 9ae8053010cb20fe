"""Lays Markdown out for a terminal.

rich and pygments could do this, but httpx imports them wherever they are installed, which would
slow the start of every program.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import wcwidth
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node

from rho_fsm.cli._terminal import safe

PARSER = MarkdownIt().enable(["strikethrough", "table"])

# The codes that turn each style on and off, so that one style may lie within another.
_STYLES = {
    "heading": ("1;4", "22;24"),
    "strong": ("1", "22"),
    "em": ("3", "23"),
    "s": ("9", "29"),
    "code_inline": ("36", "39"),
    "address": ("34", "39"),
    "line": ("90", "39"),
}
_NARROWEST = 4
_COLUMN_GAP = "  "


def rendered(text: str, width: int) -> str:
    """The only escape sequences in the result are those that set styles."""
    try:
        return "\n".join(_blocks(Node(PARSER.parse(safe(text))).children, width))
    except RecursionError:  # Emphasis can be nested without limit.
        return safe(text)


def _blocks(nodes: Sequence[Node], width: int, spaced: bool = True) -> Iterator[str]:
    for node in nodes:
        if spaced and node is not nodes[0]:
            yield ""
        yield from _block(node, max(width, _NARROWEST))


def _block(node: Node, width: int) -> Iterator[str]:
    match node.type:
        case "paragraph" | "heading":
            yield from _wrapped(_inline(node), width)
        case "bullet_list" | "ordered_list":
            yield from _list(node, width)
        case "blockquote":
            yield from (_styled("line", "│ ") + line for line in _blocks(node.children, width - 2))
        case "table":
            yield from _table(node, width)
        case "hr":
            yield _styled("line", "─" * width)
        case _:  # Code and HTML are not wrapped, so that they can be copied.
            lines = node.content.removesuffix("\n").split("\n")
            yield from (_styled("code_inline", line) for line in lines)


def _list(node: Node, width: int) -> Iterator[str]:
    for number, item in enumerate(node.children, int(node.attrs.get("start", 1))):
        marker = f"{number}. " if node.type == "ordered_list" else "• "
        first, *rest = list(_blocks(item.children, width - len(marker), spaced=False)) or [""]
        yield marker + first
        yield from (" " * len(marker) + line for line in rest)


def _table(node: Node, width: int) -> Iterator[str]:
    rows = [row.children for part in node.children for row in part.children]
    head, *body = [list(map(_inline, row)) for row in rows]
    widths = [max(1, *map(wcwidth.width, column)) for column in zip(head, *body, strict=True)]
    # The widest columns give way, and their cells are wrapped.
    room, widest = width - len(_COLUMN_GAP) * (len(widths) - 1), width
    while widest > _NARROWEST and sum(min(each, widest) for each in widths) > room:
        widest -= 1
    widths = [min(each, widest) for each in widths]
    on_right = [cell.attrs.get("style") == "text-align:right" for cell in rows[0]]
    lines = [_styled("line", "─" * each) for each in widths]
    for row in [[_styled("strong", cell) for cell in head], lines, *body]:
        for parts in zip_longest(*map(_wrapped, row, widths), fillvalue=""):
            yield _COLUMN_GAP.join(map(_padded, parts, widths, on_right)).rstrip()


def _padded(text: str, width: int, on_right: bool) -> str:
    return wcwidth.rjust(text, width) if on_right else wcwidth.ljust(text, width)


def _inline(node: Node) -> str:
    # An entity can produce a control character, so each text is made safe again.
    text = "".join(map(_inline, node.children)) if node.children else safe(node.content)
    match node.type:
        case "softbreak":
            return " "
        case "hardbreak":
            return "\n"
        case "link" | "image":
            address = safe(str(node.attrs["href" if node.type == "link" else "src"]))
            shown = _styled("address", address)
            return shown if text in ("", address) else f"{text} ({shown})"
    return _styled(node.type, text) if node.type in _STYLES else text


def _wrapped(text: str, width: int) -> list[str]:
    return wcwidth.wrap(text, width, replace_whitespace=False, break_on_hyphens=False)


def _styled(style: str, text: str) -> str:
    on, off = _STYLES[style]
    return f"\x1b[{on}m{text}\x1b[{off}m"
