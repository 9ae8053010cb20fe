"""Copies of an agent, for sub-agents and side questions."""

from collections.abc import Iterable, Sequence
from typing import Any

from attrs import evolve

from rho_fsm.entries import Entry
from rho_fsm.runtime._driver import Driver
from rho_fsm.runtime.driving.adapters import ToolLike
from rho_fsm.sessions import MemoryStore, SessionStore


def copy_of(
    driver: Driver,
    entries: Sequence[Entry] = (),
    tools: Iterable[ToolLike] | None = None,
    session_id: str | None = None,
    used_ids: frozenset[str] = frozenset(),
    **changes: Any,
) -> Driver:
    """A driver like this one, with `changes` to its adapters and a session in memory.

    It gives no call one of the `used_ids`.
    """
    twin = _twin(driver, MemoryStore(entries, session_id), tools, changes)
    twin.load_now(used_ids)
    return twin


def successor_of(driver: Driver, earlier: Driver, **changes: Any) -> Driver:
    """Like `copy_of`, but it goes on with an earlier copy's session, without reading it again."""
    twin = _twin(driver, earlier.handle.store, None, changes)
    twin.take_over_from(earlier)
    return twin


def _twin(
    driver: Driver, store: SessionStore, tools: Iterable[ToolLike] | None, changes: dict[str, Any]
) -> Driver:
    version, old = driver.stepper.toolset.version, driver.state.setup
    adapters = evolve(driver.adapters, offers={}, **changes)
    tools = driver.adapters.own_tools(version) if tools is None else tools
    system = driver.adapters.offers[version].system
    twin = Driver(adapters, adapters.setup(old.model.name, tools, system, old.effort), store)
    twin.instruments = tuple(filter(None, [each.for_child() for each in driver.instruments]))
    return twin
