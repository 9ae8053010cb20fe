"""Keeps a model from changing a file on the strength of content that is out of date.

Each result of `read`, `write` and `edit` has a stamp as its `version`: a hash of the file's path,
and one of its content. So the conversation holds the version that the model knows, through a
pause, a fork and a new process, and for no longer than the model can see it.
"""

import base64
import hashlib
from collections import deque
from typing import Self

from attrs import frozen

from rho_fsm import limits
from rho_fsm.tools._tool import ToolContext

# A batch's results join the conversation only at its end, so until then its changes are kept here.
# If one is forgotten, the model is only asked to read the file again.
_changes_in_batches: deque[tuple[object, "Stamp"]] = deque(maxlen=limits.TOOL_CALLS)


@frozen
class Stamp:
    path_hash: str
    content_hash: str

    @classmethod
    def of(cls, path: str, sha256: bytes | None) -> Self:
        """`sha256` is the digest of the file's content, or None if there is no such file."""
        path_hash = _short(hashlib.sha256(path.encode(errors="replace")).digest())
        return cls(path_hash, _short(sha256) if sha256 else "none")

    def __str__(self) -> str:
        return f"{self.path_hash}-{self.content_hash}"

    def note_as_made(self, ctx: ToolContext) -> None:
        _changes_in_batches.append((_batch(ctx), self))

    def is_known(self, ctx: ToolContext) -> bool | None:
        """Whether this is the latest version that the model saw or made. None if it has none."""
        if (_batch(ctx), self) in _changes_in_batches:
            return True
        for message in reversed(ctx.messages):
            if message.role == "toolResult" and (message.version or "").startswith(self.path_hash):
                return message.version == str(self)
        return None


def _batch(ctx: ToolContext) -> object:
    """What tells the running batch from every other."""
    reply = next((each for each in reversed(ctx.messages) if each.role == "assistant"), None)
    agent = ctx.session_id, ctx.call_id.rpartition("/")[0]
    return agent, len(ctx.messages), reply and [call.id for call in reply.calls]


def _short(digest: bytes) -> str:
    return base64.b32encode(digest[:5]).decode().lower()
