"""Turns a server's listing into tools, with names that providers accept."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from attrs import evolve
from mcp import types

from rho_fsm.errors import ConfigError, UnknownOutcomeError
from rho_fsm.integrations.mcp._server import Server
from rho_fsm.messages import ToolOutput
from rho_fsm.schemas.aliases import distinct_names, legal_tool_name, renamed
from rho_fsm.tools import Tool, ToolContext, external_tool, to_tool

_log = logging.getLogger("rho_fsm")
# The longest that a result is held back while the list of tools is refreshed.
_CATCH_UP_SECONDS = 2.0


class McpTools(list[Tool]):
    """The tools of a server. The list is fixed until `subscribe`, and then follows the server."""

    def __init__(
        self,
        server: Server,
        listed: list[types.Tool],
        prefix: str,
        needs_approval: bool | Collection[str],
        timeout: float | None,
    ) -> None:
        # What the server says of how to use its tools, for a system prompt.
        self.instructions = server.instructions or ""
        self._server, self._listed, self._prefix, self._timeout = server, listed, prefix, timeout
        self._asks = _approval_by_name(needs_approval, [item.name for item in listed])
        # Each tool's name, by its name on the server. It must not change, because rules use it.
        self._names: dict[str, str] = {}
        self._listeners: list[Callable[[list[Tool]], object]] = []
        super().__init__(self._make_all(listed))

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
        self._listed, self[:] = listed, self._make_all(listed)
        for listener in list(self._listeners):
            try:
                listener(list(self))
            except Exception:
                _log.exception("a listener did not take the new tools of %s", self._server.label)

    def _make_all(self, listed: list[types.Tool]) -> list[Tool]:
        new = [item.name for item in listed if item.name not in self._names]
        self._names |= distinct_names(new, legal_tool_name, self._names.values(), self._prefix)
        tools = []
        for item in listed:
            description = item.description or item.title or ""
            read_only = bool(item.annotations and item.annotations.read_only_hint)
            try:
                declared = external_tool(
                    self._names[item.name], description, item.input_schema, read_only=read_only
                )
            except ConfigError as error:  # Skip a faulty tool and keep the others.
                _log.warning("a tool of %s is left out: %s", self._server.label, error)
            else:
                tools.append(self._runnable(declared, item.name))
        return tools

    def _runnable(self, declared: Tool, name: str) -> Tool:
        timeout = self._timeout

        async def invoke(arguments: dict[str, Any], ctx: ToolContext) -> ToolOutput:
            clock = asyncio.get_running_loop().time
            began = clock()
            output = await self._server.call(name, declared.received(arguments), ctx)
            # Use only half the remaining time, so that the time limit cannot discard the result.
            spare = _CATCH_UP_SECONDS if timeout is None else (began + timeout - clock()) / 2
            if not ctx.stopping:
                await self._server.catch_up(min(spare, _CATCH_UP_SECONDS))
            # The SDKs report any exception of a handler in this way, whatever it had done by then.
            if output.is_error:
                raise UnknownOutcomeError(output.text or "The tool reported an error.")
            return output

        shown, guarded = _under_aliases(declared), self._asks(name)
        return to_tool(
            evolve(shown, external=False, invoke=invoke, needs_approval=guarded, timeout=timeout)
        )


def _under_aliases(declared: Tool) -> Tool:
    """Only the server needs its own names, so rules get the aliases, which a condition can take."""

    def received(arguments: dict[str, Any]) -> dict[str, Any]:
        return renamed(declared.received(arguments), declared.aliases)

    return evolve(declared, spec=declared.spec_for_the_model, received=received, aliases={})


def _approval_by_name(
    needs_approval: bool | Collection[str], names: Collection[str]
) -> Callable[[str], bool]:
    """Says whether a tool needs approval, given its name on the server."""
    if isinstance(needs_approval, bool):
        return lambda name: needs_approval
    if callable(needs_approval):
        raise ConfigError(
            "needs_approval of mcp_tools is True, False or a list of names: "
            "give a function to one tool with tool(tools[0], needs_approval=check)"
        )
    wanted = [needs_approval] if isinstance(needs_approval, str) else list(needs_approval)
    for name in wanted:
        if name not in names:  # A typo must not leave a tool without its approval.
            raise ConfigError(f"needs_approval names {name!r}; the server has {', '.join(names)}")
    # Whoever chose these names has not seen a tool that the server adds later.
    return lambda name: name in wanted or name not in names
