"""What a person can say about a call that waits for approval, beyond `True` and `False`."""

from typing import Any

from attrs import frozen


@frozen
class Approve:
    """Let the call run, with edited `arguments` if they are given. `by` is stored with it."""

    arguments: dict[str, Any] | None = None
    by: str | None = None


@frozen
class Deny:
    """Do not let the call run. The model is told the `reason`, and `by` is stored with it."""

    reason: str = ""
    by: str | None = None
