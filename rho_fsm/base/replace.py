"""A copy of a `Struct` with some fields changed.

Our own state is made of msgspec's structs, which are many times quicker than attrs classes to
define, build and copy. The values that users build and receive are attrs classes.
"""

from typing import TYPE_CHECKING

__all__ = ["replace"]

# mypy checks field names only for `dataclasses.replace`, which is called in the same way.
if TYPE_CHECKING:
    from dataclasses import replace
else:
    from msgspec.structs import replace
