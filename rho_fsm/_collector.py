"""Running Python's cycle collector less often while we build many long-lived, acyclic objects.

The collector would scan them repeatedly, which doubles the time to open a long session.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # The collector still runs, for the rest of the program.
_raised = threading.Lock()


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """If blocks overlap, the first alone changes the collector's threshold and puts it back."""
    if not _raised.acquire(blocking=False):
        yield
        return
    usual = gc.get_threshold()[0]
    raised = usual and max(usual, _OBJECTS_BETWEEN_COLLECTIONS)  # 0 means that it is turned off.
    try:
        gc.set_threshold(raised)
        yield
        if gc.isenabled() and 0 < usual < gc.get_count()[0]:
            # A collection is due. Collecting generation 1 promotes the new objects to the oldest
            # generation in one pass instead of two.
            gc.collect(1)
    finally:
        if gc.get_threshold()[0] == raised:  # Keep any threshold that the program set meanwhile.
            gc.set_threshold(usual)
        _raised.release()
