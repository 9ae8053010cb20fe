"""Separates the thinking that a server without a reasoning parser leaves in a reply's text."""

from typing import Literal, TypeAlias

Piece: TypeAlias = tuple[Literal["text", "thinking"], str]

OPEN, CLOSE = "<think>", "</think>"
_LEADING_BLANKS = 16


class ThinkTags:
    """Splits a leading <think> block from the text. A later tag is the model writing about tags.

    The state is "undecided" while the text so far could begin the opening tag, "thinking" up to the
    closing tag, "after" during the whitespace that follows it, and "text" from then on. Only text
    that may be part of a tag is held back.
    """

    def __init__(self) -> None:
        self.state: Literal["undecided", "thinking", "after", "text"] = "undecided"
        self._held = ""

    def feed(self, text: str) -> list[Piece]:
        text, self._held = self._held + text, ""
        pieces: list[Piece] = []
        if self.state == "undecided":
            start = text.lstrip()
            if start.startswith(OPEN):
                self.state, text = "thinking", start.removeprefix(OPEN)
            elif OPEN.startswith(start) and len(text) - len(start) <= _LEADING_BLANKS:
                self._held = text
            else:
                self.state = "text"
        if self.state == "thinking":
            thinking, closed, text = text.partition(CLOSE)
            if closed:
                self.state = "after"
            elif (at := thinking.rfind("<")) >= 0 and CLOSE.startswith(thinking[at:]):
                thinking, self._held = thinking[:at], thinking[at:]
            pieces.append(("thinking", thinking))
        if self.state == "after" and (text := text.lstrip()):
            self.state = "text"
        if self.state == "text":
            pieces.append(("text", text))
        return pieces

    def finish(self) -> Piece:
        """What was held back, now that no more text will come."""
        return "thinking" if self.state == "thinking" else "text", self._held
