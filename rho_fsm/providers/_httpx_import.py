"""Imports httpx, but defers loading its command-line interface until `httpx.main` is used.

That interface imports Click, Rich and Pygments, which add a third to a program's startup time.
"""

import importlib
import sys
from typing import Any


def _load_main(name: str) -> Any:
    if name != "main":
        raise AttributeError(f"module 'httpx' has no attribute {name!r}")
    return importlib.import_module("httpx._main").main


if "httpx" not in sys.modules:
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    try:
        namespace = vars(importlib.import_module("httpx"))
    finally:
        del sys.modules["httpx._main"]
    del namespace["main"]  # The placeholder that httpx makes when its command line is missing.
    namespace["__getattr__"] = _load_main
