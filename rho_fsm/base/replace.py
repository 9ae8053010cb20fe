"""A copy of a `Struct` with some fields changed.

The core's state, inputs, effects and records are msgspec's structs, which are many times quicker
than attrs classes to define, build and copy. What an agent's users handle are attrs classes.
"""

from typing import TYPE_CHECKING

__all__ = ["replace"]

# mypy checks field names only for `dataclasses.replace`, which is called in the same way.
if TYPE_CHECKING:
    from dataclasses import replace
else:
    from msgspec.structs import replace
