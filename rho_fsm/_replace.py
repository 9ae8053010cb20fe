"""A copy of a `Struct` with some fields changed.

Our own state is made of msgspec's structs, which are many times quicker than attrs classes to
define, build and copy. The values that users build and receive are attrs classes.
"""

from typing import TYPE_CHECKING

__all__ = ["replace"]

if TYPE_CHECKING:  # mypy checks the changes only for this function, which takes the same ones.
    from dataclasses import replace
else:
    from msgspec.structs import replace
