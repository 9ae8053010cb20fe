"""Changing and comparing text whose lines end in LF, CRLF, CR or a mixture."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from io import StringIO
from itertools import chain, groupby, islice, zip_longest

_CONTEXT_LINES = 3
_MATCHED_LINES = 2_000  # Past this, difflib's quadratic search is too slow.
# A line as an object costs some 60 bytes, so a large text is never split all at once.
_BATCH_LINES = 2_000
_BLOCK_CHARS = 2**16
_LINE_END = re.compile(r"\r\n?|\n")


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def usual_end(text: str) -> str | None:
    pairs = text.count("\r\n")
    counts = {"\n": text.count("\n") - pairs, "\r\n": pairs, "\r": text.count("\r") - pairs}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def rewritten(before: str, after: str, end: str | None) -> str:
    """Return `after`. Lines kept from `before` keep their endings, and the others get `end`."""
    if end is None:
        return after
    if end == "\n" and "\r" not in before and "\r" not in after:
        return after
    old, new, result = _lines(before), _lines(after), StringIO(newline="")
    for same, removed, added in _runs(with_lf(before), with_lf(after)):
        kept = _take(old, _line_count(removed))
        written = _take(new, _line_count(added))
        result.write(kept if same else written.replace("\r\n", "\n").replace("\n", end))
    return result.getvalue()


def replaced(text: str, old: str, new: str) -> str:
    """Replace each `old`, whatever its line endings, and leave the surrounding text unchanged."""
    old, file_end = with_lf(old), usual_end(text)
    if "\r" not in text or "\n" not in old:  # Then every occurrence matches `old` exactly.
        return text.replace(old, rewritten(old, new, file_end))
    folded, result, forms = with_lf(text), StringIO(newline=""), dict[str, str]()
    done = done_folded = 0
    while (place := folded.find(old, done_folded)) >= 0:
        start = _advance(text, done, place - done_folded)
        stop = _advance(text, start, len(old))
        found = text[start:stop]
        if found not in forms:
            forms[found] = rewritten(found, new, usual_end(found))
        result.write(text[done:start] + forms[found])
        done, done_folded = stop, place + len(old)
    result.write(text[done:])
    return result.getvalue()


def _advance(text: str, start: int, length: int) -> int:
    """The place that is `length` characters after `start`, if CRLF counts as one."""
    while length:
        start, length = start + length, text.count("\r\n", start, start + length + 1)
    return start


def unified_diff(before: str, after: str, path: str) -> str:
    diff = StringIO()
    hunk: _Hunk | None = None
    gap = ""  # The unchanged lines since the last change.
    old_line = new_line = 0
    for same, removed, added in _runs(with_lf(before), with_lf(after)):
        if same:
            gap += removed
            if hunk and _line_count(gap) > 2 * _CONTEXT_LINES:
                diff.write(hunk.finish(gap))
                hunk = None
            gap = gap if hunk else _last_lines(gap)
        else:
            hunk = hunk or _Hunk(old_line - _line_count(gap), new_line - _line_count(gap))
            hunk.add(gap, removed, added)
            gap = ""
        old_line, new_line = old_line + _line_count(removed), new_line + _line_count(added)
    body = diff.getvalue() + (hunk.finish(gap) if hunk else "")
    return body and f"--- a/{path}\n+++ b/{path}\n{body}"


class _Hunk:
    """One hunk of a diff. It is buffered until `finish`, because its header counts the lines."""

    def __init__(self, old_start: int, new_start: int) -> None:
        self._old_start, self._new_start = old_start, new_start
        self._old_count = self._new_count = 0
        self._body = StringIO()

    def add(self, context: str, removed: str = "", added: str = "") -> None:
        self._old_count += _line_count(context) + _line_count(removed)
        self._new_count += _line_count(context) + _line_count(added)
        for sign, lines in ((" ", context), ("-", removed), ("+", added)):
            if lines:
                self._body.write(sign + lines.removesuffix("\n").replace("\n", "\n" + sign))
                self._body.write("\n" if lines[-1] == "\n" else "\n\\ No newline at end of file\n")

    def finish(self, following: str) -> str:
        self.add(_take(_lines(following), _CONTEXT_LINES))
        old = f"{self._old_start + bool(self._old_count)},{self._old_count}"
        new = f"{self._new_start + bool(self._new_count)},{self._new_count}"
        return f"@@ -{old} +{new} @@\n{self._body.getvalue()}"


def _runs(old: str, new: str) -> Iterator[tuple[bool, str, str]]:
    """Compare two texts with LF endings. Yield (same, old lines, new lines) for each run."""
    head = old.rfind("\n", 0, _shared_length(old, new)) + 1
    tail = min(_shared_length(old[::-1], new[::-1]), len(old) - head, len(new) - head)
    if any(len(text) - tail > head and text[-tail - 1] != "\n" for text in (old, new)):
        tail = len(old) - (old.find("\n", len(old) - tail) + 1 or len(old))
    yield (True, start := old[:head], start)
    yield from _compare(old[head : len(old) - tail], new[head : len(new) - tail])
    yield (True, end := old[len(old) - tail :], end)


def _shared_length(a: str, b: str) -> int:
    """The length of the common prefix of two texts."""
    shared, step, most = 0, _BLOCK_CHARS, min(len(a), len(b))
    while step:
        if shared + step <= most and a[shared : shared + step] == b[shared : shared + step]:
            shared += step
        else:
            step //= 2
    return shared


def _compare(old: str, new: str) -> Iterator[tuple[bool, str, str]]:
    """Compare with difflib, or, if the change is too large for that, line by line in order."""
    if max(_line_count(old), _line_count(new)) <= _MATCHED_LINES:
        a, b = list(_lines(old)), list(_lines(new))
        for tag, i, j, k, m in SequenceMatcher(None, a, b).get_opcodes():
            yield tag == "equal", "".join(a[i:j]), "".join(b[k:m])
        return
    for a, b in zip_longest(_batches(old), _batches(new), fillvalue=list[str]()):
        start = 0
        for same, run in groupby(map(str.__eq__, a, b)):
            stop = start + len(list(run))
            yield same, "".join(a[start:stop]), "".join(b[start:stop])
            start = stop
        if len(a) != len(b):
            yield False, "".join(a[start:]), "".join(b[start:])


def _lines(text: str) -> Iterator[str]:
    return chain.from_iterable(StringIO(block, newline="").readlines() for block in _blocks(text))


def _blocks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = _LINE_END.search(text, start + _BLOCK_CHARS)
        stop = end.end() if end else len(text)
        yield text[start:stop]
        start = stop


def _batches(text: str) -> Iterator[list[str]]:
    lines = _lines(text)
    return iter(lambda: list(islice(lines, _BATCH_LINES)), [])


def _take(lines: Iterator[str], count: int) -> str:
    sizes = (min(_BATCH_LINES, count - done) for done in range(0, count, _BATCH_LINES))
    return "".join("".join(islice(lines, size)) for size in sizes)


def _line_count(lines: str) -> int:
    return lines.count("\n") + (lines[-1:] not in ("", "\n"))


def _last_lines(lines: str) -> str:
    start = len(lines) - 1
    for _ in range(_CONTEXT_LINES):
        start = lines.rfind("\n", 0, max(start, 0))
    return lines[start + 1 :]
