"""Changing and comparing text whose lines end in LF, CRLF, CR or a mixture."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from difflib import SequenceMatcher
from io import StringIO
from itertools import groupby
from typing import Any

_CONTEXT_LINES = 3
_MATCHED_LINES = 2_000  # Past this, difflib's quadratic search is too slow.


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def usual_end(text: str) -> str | None:
    pairs = text.count("\r\n")
    counts = {"\n": text.count("\n") - pairs, "\r\n": pairs, "\r": text.count("\r") - pairs}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def rewritten(before: str, after: str, end: str | None) -> str:
    """`after`, in which lines kept from `before` end as they did, and the others in `end`."""
    if end is None:
        return after
    old, new = _split(before), _split(after)
    changes = _Changes([*map(with_lf, old)], [*map(with_lf, new)])
    return "".join(
        "".join(old[i:j]) if tag == "equal" else re.sub(r"\r?\n", end, "".join(new[k:m]))
        for tag, i, j, k, m in changes.get_opcodes()
    )


def replaced(text: str, old: str, new: str) -> str:
    """Replace each `old`, whatever its line ends, and leave all that is around it as it is."""
    folded, old, file_end = with_lf(text), with_lf(old), usual_end(text)
    # Where, in `folded`, one character stands for two.
    pairs = [match.start() - count for count, match in enumerate(re.finditer("\r\n", text))]
    parts, done, forms = [], 0, dict[str, str]()
    for match in re.finditer(re.escape(old), folded):
        start, stop = (place + bisect_left(pairs, place) for place in match.span())
        found = text[start:stop]
        if found not in forms:
            forms[found] = rewritten(found, new, usual_end(found) or file_end)
        parts += [text[done:start], forms[found]]
        done = stop
    return "".join(parts) + text[done:]


def unified_diff(before: str, after: str, path: str) -> str:
    old, new = _split(with_lf(before)), _split(with_lf(after))
    lines = []
    for hunk in _Changes(old, new).get_grouped_opcodes(_CONTEXT_LINES):
        (_, i, _, k, _), (_, _, j, _, m) = hunk[0], hunk[-1]
        lines.append(f"@@ -{i + (j > i)},{j - i} +{k + (m > k)},{m - k} @@\n")
        for tag, i, j, k, m in hunk:
            lines += [(" " if tag == "equal" else "-") + line for line in old[i:j]]
            lines += ["+" + line for line in new[k:m] if tag != "equal"]
    body = "".join(
        line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines
    )
    return body and f"--- a/{path}\n+++ b/{path}\n{body}"


def _split(text: str) -> list[str]:
    return StringIO(text, newline="").readlines()


class _Changes(SequenceMatcher[str]):
    """difflib's comparison, bounded: a very large change is compared line against line."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_opcodes(self) -> list[Any]:
        old, new = self._old, self._new
        head = _shared_start(old, new)
        tail = _shared_start(old[head:][::-1], new[head:][::-1])
        old_stop, new_stop = len(old) - tail, len(new) - tail
        codes = [
            ("equal", 0, head, 0, head),
            *(
                (tag, head + i, head + j, head + k, head + m)
                for tag, i, j, k, m in _compare(old[head:old_stop], new[head:new_stop])
            ),
            ("equal", old_stop, len(old), new_stop, len(new)),
        ]
        return [(tag, i, j, k, m) for tag, i, j, k, m in codes if i < j or k < m]


def _shared_start(old: list[str], new: list[str]) -> int:
    differing = (place for place, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


def _compare(old: list[str], new: list[str]) -> Iterator[tuple[str, int, int, int, int]]:
    if max(len(old), len(new)) <= _MATCHED_LINES:
        yield from SequenceMatcher(None, old, new).get_opcodes()
        return
    start = 0
    for same, run in groupby(map(str.__eq__, old, new)):
        stop = start + len(list(run))
        yield "equal" if same else "replace", start, stop, start, stop
        start = stop
    yield "replace", start, len(old), start, len(new)
