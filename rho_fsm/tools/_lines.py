"""Changing and comparing text whose lines end in LF, CRLF, CR or a mixture."""

import difflib
import re
from io import StringIO

COMPARED_LINES = 5_000  # From the first change to the last. Past this, difflib is too slow.
_MARGIN_LINES = 50  # Unchanged lines that are compared too, so that each hunk has its context.
_BLOCK_CHARS = 2**16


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
    ended = after.replace("\r\n", "\n").replace("\n", end)
    if with_lf(before).replace("\n", end) == before:
        return ended
    old, new = with_lf(before), with_lf(after)
    skipped, old_span, new_span = _changed_span(old, new)
    original, result = _lines(before), _lines(after)
    result = [line.replace("\r\n", "\n").replace("\n", end) for line in result]
    removed, added = _lines(old_span), _lines(new_span)
    if max(len(removed), len(added)) <= COMPARED_LINES:
        kept = [*map(tuple, difflib.SequenceMatcher(None, removed, added).get_matching_blocks())]
    else:
        kept = [(n, n, 1) for n, (a, b) in enumerate(zip(removed, added, strict=False)) if a == b]
    for source, target, count in kept:
        source, target = source + skipped, target + skipped
        result[target : target + count] = original[source : source + count]
    middle = result[skipped : skipped + len(added)]
    return "".join(original[:skipped] + middle + original[skipped + len(removed) :])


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


def unified_diff(before: str, after: str, path: str) -> str | None:
    """The diff, or None if the changes span more than `COMPARED_LINES` lines."""
    skipped, old, new = _changed_span(with_lf(before), with_lf(after))
    if max(old.count("\n"), new.count("\n")) > COMPARED_LINES:
        return None
    diff = StringIO()
    for line in difflib.unified_diff(_lines(old), _lines(new), f"a/{path}", f"b/{path}"):
        if line.startswith("@@"):
            diff.write(re.sub(r"(?<=[-+])\d+", lambda start: str(int(start[0]) + skipped), line))
        else:
            diff.write(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n")
    return diff.getvalue()


def _changed_span(old: str, new: str) -> tuple[int, str, str]:
    """Cut the lines that two texts begin and end with. Also says how many were cut at the start."""
    start = _shared_length(old, new)
    shared_end = min(_shared_length(old[::-1], new[::-1]), len(old) - start, len(new) - start)
    stop = len(old) - shared_end
    for _ in range(_MARGIN_LINES):
        start = old.rfind("\n", 0, max(start - 1, 0)) + 1
        stop = old.find("\n", stop) + 1 or len(old)
    return old.count("\n", 0, start), old[start:stop], new[start : stop + len(new) - len(old)]


def _shared_length(a: str, b: str) -> int:
    """The length of the common prefix of two texts."""
    shared, step, most = 0, _BLOCK_CHARS, min(len(a), len(b))
    while step:
        if shared + step <= most and a[shared : shared + step] == b[shared : shared + step]:
            shared += step
        else:
            step //= 2
    return shared


def _lines(text: str) -> list[str]:
    return StringIO(text, newline="").readlines()
