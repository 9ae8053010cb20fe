"""The types of an `Agent`'s settings."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from rho_fsm import sessions
from rho_fsm.errors import ConfigError
from rho_fsm.model import Provider
from rho_fsm.policy import Policy, Price
from rho_fsm.rules.rule import Label, Rule
from rho_fsm.runtime.driving import hooks
from rho_fsm.runtime.driving.adapters import ToolLike
from rho_fsm.sessions import MemoryStore, SessionStore

if TYPE_CHECKING:
    from rho_fsm.ledger._ledger import Ledger, Source

FilePath = str | os.PathLike[str]


class Settings(TypedDict, total=False):
    """`Agent`'s keyword arguments apart from `output`, for its overloads."""

    provider: Provider | None
    tools: Iterable[ToolLike]
    system: str | None
    session: FilePath | SessionStore | None
    policy: Policy
    deps: Any
    effort: str | None
    prices: Mapping[str, Price] | None
    before_tool_call: hooks.BeforeToolCall | None
    after_tool_call: hooks.AfterToolCall | None
    transform_context: hooks.TransformContext | None
    keep_details: hooks.KeepDetails | None
    journal: FilePath | None
    rules: Iterable[Rule]
    check_input: hooks.CheckInput | None
    summarize: hooks.Summarize | None
    labels: Mapping[str, Label] | None
    ledger: "Ledger | Source | None"


class DefaultStore(MemoryStore):
    """The session of an agent that was given none. A host that needs one can tell by this."""


def store_for(session: FilePath | SessionStore | None) -> SessionStore:
    if session is None:
        return DefaultStore()
    if isinstance(session, str | os.PathLike):
        return sessions.FileStore(session)
    if not all(hasattr(session, name) for name in ("load", "lock", "append", "unlock", "remote")):
        raise ConfigError(f"session= takes a path or a SessionStore, not {type(session).__name__}")
    return session
