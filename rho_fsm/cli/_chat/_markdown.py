"""A reply as Markdown for a terminal, while it is still arriving."""

import io

from rich.console import Console
from rich.markdown import Markdown
from rich.segment import Segment, Segments

from rho_fsm.cli._terminal import safe

_PREVIEW_CHARS = 4000  # More than a screen shows. A longer block is previewed as plain text.


class Blocks:
    """Holds the text that has not been printed. A printed line cannot be taken back, so a block
    is given out only once the next one has begun.
    """

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._length = self._parsed_length = 0

    def add(self, delta: str) -> str:
        """Returns the blocks that are now complete."""
        follows_line_end = bool(self._pieces) and self._pieces[-1].endswith("\n")
        self._pieces.append(delta)
        self._length += len(delta)
        # A long block is parsed again only when it has grown by a quarter, to keep this linear.
        due = self._length < _PREVIEW_CHARS or self._length > 1.25 * self._parsed_length
        if not due or not (follows_line_end or "\n" in delta):
            return ""
        text = self.take()
        starts = [token.map[0] for token in _parsed(text).parsed if token.level == 0 and token.map]
        lines = text.split("\n")
        # Without a blank line before it, the last block may yet turn out to be part of another.
        cut = max((at for at in starts[1:] if not lines[at - 1].strip()), default=0)
        if cut and lines[cut].strip().isdigit() and cut == len(lines) - 1:
            cut = 0  # It may become the next item of a numbered list.
        self._pieces = ["\n".join(lines[cut:])]
        self._length = self._parsed_length = len(self._pieces[0])
        return "\n".join(lines[:cut])

    def take(self) -> str:
        """All that is left."""
        text = "".join(self._pieces)
        self._pieces, self._length, self._parsed_length = [], 0, 0
        return text

    def preview(self, width: int) -> str:
        text = "".join(self._pieces)
        self._pieces = [text] if text else []
        return rendered(text, width) if len(text) < _PREVIEW_CHARS else safe(text[-_PREVIEW_CHARS:])


def rendered(text: str, width: int) -> str:
    """`text` with no escape sequences but our own, for styles."""
    file = io.StringIO()
    console = Console(
        file=file, width=width, force_terminal=True, color_system="standard", legacy_windows=False
    )
    # Markdown can write a control character as an entity, so what comes out is made safe too.
    segments = [Segment(safe(each.text), each.style) for each in console.render(_parsed(text))]
    console.print(Segments(segments), end="")
    return file.getvalue().strip("\n")


def _parsed(text: str) -> Markdown:
    markdown = Markdown(safe(text), code_theme="ansi_dark", hyperlinks=False)
    for token in markdown.parsed:  # rich leaves HTML out, which would lose `list<int>`.
        token.type = "code_block" if token.type == "html_block" else token.type
        for child in token.children or ():
            child.type = "text" if child.type == "html_inline" else child.type
    return markdown
