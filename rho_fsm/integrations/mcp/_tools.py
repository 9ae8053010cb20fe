"""A server's listing as tools, under names that providers take."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Self

from attrs import evolve
from mcp import types

from rho_fsm._text import plain
from rho_fsm._tool_schema import NAME_CHARS, NAME_LENGTH, read_against
from rho_fsm.errors import ConfigError
from rho_fsm.integrations.mcp._server import Server
from rho_fsm.messages import ToolOutput
from rho_fsm.tools import Tool, ToolContext, external_tool, to_tool

_log = logging.getLogger("rho_fsm")
_CATCH_UP_SECONDS = 2.0  # The longest that a result waits for the list of tools.


class McpTools(list[Tool]):
    """The tools of a server. The list is fixed until `subscribe`, and then follows the server."""

    _server: Server
    _maker: "_ToolMaker"
    _listed: list[types.Tool]
    _listeners: list[Callable[[list[Tool]], object]]

    @classmethod
    def _of(
        cls,
        server: Server,
        listed: list[types.Tool],
        prefix: str,
        needs_approval: bool | Collection[str],
        timeout: float | None,
    ) -> Self:
        guarded = _checked_approval(needs_approval, [item.name for item in listed])
        maker = _ToolMaker(server, prefix, guarded, timeout)
        tools = cls(maker.make_all(listed))
        tools._server, tools._maker, tools._listed, tools._listeners = server, maker, listed, []
        return tools

    def subscribe(self, listener: Callable[[list[Tool]], object]) -> Callable[[], None]:
        """Call `listener`, such as `agent.set_tools`, with the new tools whenever they change.

        Returns a function that ends the subscription.
        """

        def unsubscribe() -> None:
            with suppress(ValueError):
                self._listeners.remove(listener)

        self._listeners.append(listener)
        self._server.follow(self._take)
        return unsubscribe

    def _take(self, listed: list[types.Tool]) -> None:
        if listed == self._listed:
            return
        self._listed, self[:] = listed, self._maker.make_all(listed)
        for listener in list(self._listeners):
            try:
                listener(list(self))
            except Exception:
                _log.exception("a listener did not take the new tools of %s", self._server.label)


class _ToolMaker:
    """Remembers each name that it has given. Rules know a tool by name, so none may move."""

    def __init__(
        self, server: Server, prefix: str, guarded: bool | Collection[str], timeout: float | None
    ) -> None:
        self._server, self._prefix, self._guarded, self._timeout = server, prefix, guarded, timeout
        self._names: dict[str, str] = {}  # By the server's name.

    def make_all(self, listed: list[types.Tool]) -> list[Tool]:
        self._name([item.name for item in listed if item.name not in self._names])
        tools = []
        for item in listed:
            description = item.description or item.title or ""
            try:
                declared = external_tool(self._names[item.name], description, item.input_schema)
            except ConfigError as error:  # One faulty tool should not cost all the others.
                _log.warning("a tool of %s is left out: %s", self._server.label, error)
            else:
                tools.append(self._runnable(declared, item.name))
        return tools

    def _name(self, new: list[str]) -> None:
        """A name that is too long, or that would clash, ends in a hash of itself."""
        taken = set(self._names.values())
        # Names that are legal as they are choose first.
        for name in sorted(new, key=lambda name: self._legal(name) != self._prefix + name):
            legal, seed = self._legal(name), name
            while len(legal) > NAME_LENGTH or legal in taken:
                seed = hashlib.sha256(seed.encode()).hexdigest()[:8]
                legal = f"{self._legal(name)[: NAME_LENGTH - len(seed) - 1]}_{seed}"
            taken.add(legal)
            self._names[name] = legal

    def _legal(self, name: str) -> str:
        changed = re.sub(f"[^{NAME_CHARS}]", "_", self._prefix + name)
        return changed if re.match("[A-Za-z_]", changed) else f"_{changed}"  # As Gemini demands.

    def _runnable(self, declared: Tool, name: str) -> Tool:
        schema, timeout = declared.spec.parameters, self._timeout

        async def invoke(arguments: dict[str, Any], ctx: ToolContext) -> ToolOutput:
            clock = asyncio.get_running_loop().time
            began, converted = clock(), read_against(plain(arguments), schema, schema).value
            output = await self._server.call(name, converted, ctx)
            # The result is in hand, and must not be lost to the call's time limit.
            spare = _CATCH_UP_SECONDS if timeout is None else (began + timeout - clock()) / 2
            if not ctx.stopping:
                await self._server.catch_up(min(spare, _CATCH_UP_SECONDS))
            return output

        guarded = self._guarded if isinstance(self._guarded, bool) else name in self._guarded
        return to_tool(
            evolve(declared, external=False, invoke=invoke, needs_approval=guarded, timeout=timeout)
        )


def _checked_approval(
    needs_approval: bool | Collection[str], names: Collection[str]
) -> bool | Collection[str]:
    if isinstance(needs_approval, bool):
        return needs_approval
    wanted = [needs_approval] if isinstance(needs_approval, str) else list(needs_approval)
    for name in wanted:
        if name not in names:  # A slip of the pen must not leave a tool unguarded.
            raise ConfigError(f"needs_approval names {name!r}; the server has {', '.join(names)}")
    return wanted
