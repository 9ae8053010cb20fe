"""Keeps what an ordeal causes on purpose out of the log."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def unlogged(kind: type[BaseException] | None = None) -> Iterator[None]:
    """Drop the records about exceptions of this kind, or else all records."""

    def keeps(record: logging.LogRecord) -> bool:
        return kind is not None and not (record.exc_info and isinstance(record.exc_info[1], kind))

    log = logging.getLogger("rho_fsm")
    log.addFilter(keeps)
    try:
        yield
    finally:
        log.removeFilter(keeps)
