"""Writes a table as a label. Mermaid and Graphviz each take a little HTML there."""

import html
import textwrap
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from rho_fsm.draw._graphviz import INK, LINE, MUTED, PAPER, SHADE
from rho_fsm.draw._mermaid import escaped
from rho_fsm.recordings.summary import excerpt

Look: TypeAlias = Literal["plain", "strong", "code", "quiet"]

_LONGEST = 2_000  # Characters of one text.
_INDENT = "\N{NO-BREAK SPACE}"
_IN_DOT = {
    "plain": "{}",
    "strong": "<b>{}</b>",
    "code": '<font face="Courier,monospace">{}</font>',
    "quiet": f'<font color="{MUTED}">{{}}</font>',
}
_IN_MERMAID = {
    "plain": "{}",
    "strong": "<b>{}</b>",
    "code": "<tt>{}</tt>",
    "quiet": f"<font color='{MUTED}'>{{}}</font>",
}


class Line(NamedTuple):
    text: str
    look: Look = "plain"
    indent: int = 0
    aside: str = ""  # Follows the text, quietly.


class Cell(NamedTuple):
    lines: Sequence[Line] = ()
    fill: str = PAPER
    ink: str = INK
    span: int = 1
    centred: bool = False


class Table(NamedTuple):
    title: str
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()  # Under the table.


def wrapped(
    text: str | list[str], width: int = 100, look: Look = "plain", indent: int = 0
) -> list[Line]:
    """`text` as printable lines. Code goes on further in, so that one statement reads as one."""
    whole = " ".join(
        excerpt(each, _LONGEST) for each in ([text] if isinstance(text, str) else text)
    )
    lines = textwrap.wrap(whole, max(width - indent, 20), break_on_hyphens=False)
    hanging = 2 if look == "code" else 0
    return [Line(line, look, indent + (hanging if n else 0)) for n, line in enumerate(lines)]


def heading(text: str, centred: bool = False) -> Cell:
    return Cell(wrapped(text, look="strong"), SHADE, centred=centred)


def dot_caption(tables: Sequence[Table], on_top: bool, size: int = 12) -> str:
    """The tables as the graph's own label. As nodes, they would push the graph's ranks apart."""
    rows = [f'<tr><td align="left">{_dot_table(table, size)}</td></tr>' for table in tables]
    label = f'<<table border="0" cellspacing="0" cellpadding="10">{"".join(rows)}</table>>'
    return f"graph [labelloc={'t' if on_top else 'b'} labeljust=l label={label}]"


def _dot_table(table: Table, size: int) -> str:
    def safe(text: str) -> str:
        # Graphviz reads backslash escapes here too.
        text = html.escape(text.replace("\\", "\\\\"), quote=False)
        return text.replace("]", "&#93;")

    def cell(cell: Cell, border: int = 1, size: int = size) -> str:
        side = "center" if cell.centred else "left"
        content = "".join(
            f'{_marked(line, _IN_DOT, safe)}<br align="{side}"/>' for line in cell.lines
        )
        content = content and f'<font point-size="{size}" color="{cell.ink}">{content}</font>'
        layout = f'colspan="{cell.span}" align="{side}" border="{border}"'
        return f'<td {layout} bgcolor="{cell.fill}">{content}</td>'

    title, notes = _margins(table)
    rows = [cell(title, border=0, size=size + 4)] if title.lines else []
    rows += ["".join(map(cell, row)) for row in table.rows]
    rows += [cell(notes, border=0)] if notes.lines else []
    frame = f'<table border="0" cellspacing="0" cellpadding="4" color="{LINE}">'
    return frame + "".join(f"\n        <tr>{row}</tr>" for row in rows) + "</table>"


def mermaid_label(table: Table) -> str:
    """The markup is lean, because Mermaid refuses a diagram of over 50,000 characters."""

    def cell(cell: Cell) -> str:
        content = "<br>".join(_marked(line, _IN_MERMAID, escaped) for line in cell.lines)
        if content and cell.ink != INK:
            content = f"<font color='{cell.ink}'>{content}</font>"
        options = [
            " nowrap" if content else "",
            " align=left" if content and not cell.centred else "",
            f" colspan={cell.span}" if cell.span > 1 else "",
            f" bgcolor='{cell.fill}'" if cell.fill != PAPER else "",
        ]
        return f"<td{''.join(options)}>{content}</td>"

    title, notes = _margins(table)
    rows = [*([[title]] if title.lines else []), *table.rows, *([[notes]] if notes.lines else [])]
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f'"<table border=1 cellspacing=0 cellpadding=4>{body}</table>"'


def _marked(line: Line, looks: dict[str, str], safe: Callable[[str], str]) -> str:
    aside = line.aside and looks["quiet"].format(_INDENT * 2 + safe(line.aside))
    return looks[line.look].format(_INDENT * line.indent + safe(line.text)) + aside


def _margins(table: Table) -> tuple[Cell, Cell]:
    columns = max((sum(cell.span for cell in row) for row in table.rows), default=1)
    notes = [line for note in table.notes for line in wrapped(note, 130, "quiet")]
    return Cell(wrapped(table.title, look="strong"), span=columns), Cell(notes, span=columns)
