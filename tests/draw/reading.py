"""Reads the tables, boxes and arrows back out of a diagram's DOT text."""

import html
import re
import shutil
from xml.etree import ElementTree

import pytest

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def tables(dot):
    """Each table's rows by its title. A cell's lines are joined with spaces."""

    def text(cell):
        plain = re.sub(r"<[^>]*>", "", re.sub(r"<br[^>]*>", " ", cell))
        return " ".join(html.unescape(plain).split())

    found = {}
    for body in re.findall(r'<table [^>]* color="[^>]*>(.*?)</table>', dot, re.DOTALL):
        rows = re.findall(r"<tr>(.*?)</tr>", body)
        cells = [list(map(text, re.findall(r"<td colspan[^>]*>(.*?)</td>", row))) for row in rows]
        if cells[0]:
            found[cells[0][0]] = cells[1:]
    return found


def graph(dot):
    """The lines of each box by its first, and each arrow as its source, lines and target."""
    boxes = {k: v.split("\\n") for k, v in re.findall(r'  (p\d+n\d+) \[label="(.*?)"', dot)}
    arrows = []
    for left, right, text, style in re.findall(r'(\w+) -> (\w+) \[label="(.*?)"(.*)', dot):
        source, target = (right, left) if "dir=back" in style else (left, right)
        arrows.append((boxes[source][0], text.split("\\n"), boxes[target][0]))
    return {lines[0]: lines[1:] for lines in boxes.values()}, arrows


def words_of(svg):
    texts = ElementTree.fromstring(svg).findall(".//{*}text")
    return [" ".join((text.text or "").split()) for text in texts]


def markup_in_labels(mermaid):
    """The special characters in a flowchart's labels, apart from our own balanced tags."""
    assert mermaid.count("<b>") == mermaid.count("</b>")
    plain = re.sub(r"</?(table|tr|td|b|tt|br|font)\b[^>]*>", "", mermaid)
    return set('<>%$&`{\\"') & set("".join(re.findall(r'[(\[|]"(.*)"[)\]|]', plain)))
