"""Names that a package loads on first use, so that programs which do without them start sooner."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_names(package: str, **homes: tuple[str, ...]) -> Callable[[str], Any]:
    """Make a package's `__getattr__`. `homes` maps each submodule to the names that it defines.

    The submodule's own name loads it too.
    """

    def load(name: str) -> Any:
        for home, names in homes.items():
            if name == home or name in names:
                module = importlib.import_module(f"{package}.{home}")
                return getattr(module, name) if name in names else module
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load
