"""Renders a reply as Markdown for a terminal while the reply is still streaming."""

import re

from rho_fsm.cli._chat._layout import PARSER, rendered
from rho_fsm.cli._terminal import safe

_AFTER_BLANK_LINE = re.compile(r"\n[ \r]*\n *\S")
_TAIL_CHARS = 8
# A longer block is previewed as plain text, since rendering it for every frame is slow.
_PREVIEW_CHARS = 2000


class Blocks:
    """Buffers the part of a reply that has not been printed yet.

    A printed line cannot be changed, so a Markdown block is released only once the next one has
    begun. `take` releases the rest and empties the buffer.
    """

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._length = self._parsed_length = 0
        self._tail = ""  # The last few characters, which are enough to detect a new block.

    def add(self, delta: str) -> str:
        """Add a delta, and return the blocks that are now complete."""
        self._tail = self._tail[-_TAIL_CHARS:] + delta
        self._pieces.append(delta)
        self._length += len(delta)
        # A long block is parsed again only when it has grown by a quarter, to keep this linear.
        due = self._length < _PREVIEW_CHARS or self._length > 1.25 * self._parsed_length
        if not due or not _AFTER_BLANK_LINE.search(self._tail):
            return ""
        text = self.take()
        tokens = PARSER.parse(safe(text))
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        lines = text.split("\n")
        # Without a blank line before it, the last block may yet turn out to be part of another.
        cut = max((at for at in starts[1:] if not lines[at - 1].strip()), default=0)
        if cut and lines[cut].strip().isdigit() and cut == len(lines) - 1:
            cut = 0  # The digits may become the next item of a numbered list.
        self._pieces = ["\n".join(lines[cut:])]
        self._length = self._parsed_length = len(self._pieces[0])
        self._tail = "" if cut else self._tail
        return "\n".join(lines[:cut])

    def take(self) -> str:
        """Return all the buffered text, and empty the buffer."""
        text = "".join(self._pieces)
        self._pieces, self._length, self._parsed_length = [], 0, 0
        return text

    def preview(self, width: int) -> str:
        text = "".join(self._pieces)
        self._pieces = [text] if text else []
        return rendered(text, width) if len(text) < _PREVIEW_CHARS else safe(text[-_PREVIEW_CHARS:])
