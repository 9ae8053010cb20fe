"""Generates texts that match a schema's `pattern`.

Hypothesis has `from_regex`, but the tools are known only after an ordeal has been drawn, and
`rho-fsm sample` and the prover run without Hypothesis.
"""

import re
import string
from collections.abc import Iterator

_CHARACTERS = "abc123ABC" + string.printable
# One piece of a pattern, with the count that follows it.
_PIECE = re.compile(
    r"""(?sx)
    (?P<piece> \(\?[a-zA-Z]+\) | \((?:\?(?:P?<\w+>|<?[=!]|[a-z-]*:|>))? | \[\^?\]?(?:\\.|[^]])*\]
        | \\x.. | \\u.... | \\. | . )
    (?: (?P<sign>[*+?]) | \{ (?P<fewest>\d*) (?P<comma>,?) (?P<most>\d*) \} )? [?+]?"""
)


def texts_matching(pattern: str, least: int) -> list[str]:
    """Return up to three matches of at least `least` characters, or none for a complex pattern."""
    for repeats in range(1, least + 2):
        try:
            made = [text_for(pattern, choice, repeats) for choice in range(3)]
            texts = [text for text in made if len(text) >= least and re.search(pattern, text)]
        except re.error:
            return []
        if texts:
            return list(dict.fromkeys(texts))
    return []


def text_for(pattern: str, choice: int, repeats: int) -> str:
    """A guess at a match, which differs for each choice as far as the pattern has room."""
    return _group(_PIECE.finditer(pattern), choice, repeats)


def _group(pieces: Iterator[re.Match[str]], choice: int, repeats: int) -> str:
    """A text for the pieces up to the end of the pattern, or of the group that has been opened."""
    branches, count = [""], 1
    for found in pieces:
        piece = found["piece"]
        if piece == ")":
            count = _count(found, repeats)
            break
        if piece == "|":
            branches.append("")
        elif piece.startswith("(") and not piece.endswith(")"):
            inner = _group(pieces, choice, repeats)
            is_lookaround = piece.endswith(("=", "!"))
            branches[-1] += "" if is_lookaround else inner
        elif fitting := [each for each in _CHARACTERS + piece if re.fullmatch(piece, each)]:
            distinct = list(dict.fromkeys(fitting))
            for place in range(_count(found, repeats)):
                carried = choice // len(distinct) ** place if place else 0
                branches[-1] += distinct[(choice + carried) % len(distinct)]
    return branches[choice % len(branches)] * count


def _count(found: re.Match[str], repeats: int) -> int:
    """The number nearest to `repeats` that the piece's count allows."""
    if found["sign"] in ("*", "+"):
        return repeats
    if not found["comma"]:
        return int(found["fewest"] or 1)
    wanted = max(int(found["fewest"] or 0), repeats)
    return min(wanted, int(found["most"] or wanted))
