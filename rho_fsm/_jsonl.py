"""Reading traces and journals, which are JSON Lines."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from rho_fsm import limits
from rho_fsm.errors import FormatError


def read_lines(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Each line that is not blank: its number, and its value or a `FormatError`."""
    for number in itertools.count(1):
        line = file.readline(limits.SESSION_LINE_BYTES + 1)
        if len(line) > limits.SESSION_LINE_BYTES:
            raise FormatError(f"line {number} is longer than {limits.SESSION_LINE_BYTES:,} bytes")
        if not line:
            return
        try:
            if text := line.decode("utf-8-sig").strip():
                yield number, json.loads(text)
        except UnicodeDecodeError:
            yield number, FormatError("it is not UTF-8 text")
        except (ValueError, RecursionError) as error:
            yield number, FormatError(f"it is not JSON ({getattr(error, 'msg', error)})")
