"""A nested agent's events on their way up, each level wrapping them in an update of its call."""

from typing import Any

from attrs import evolve

from rho_fsm.base import times
from rho_fsm.events import Event, ToolExecutionUpdate
from rho_fsm.formats.codec import to_json
from rho_fsm.runtime._driver import Driver
from rho_fsm.runtime.driving.job import Job
from rho_fsm.runtime.driving.tool_context import CallContext


class Uplink:
    """An agent in between would only hand each event on, at the cost of a step. So an event goes
    past it, unless that would overtake one of the agent's own or hide it from an instrument.
    """

    def __init__(self, agent: Driver, job: Job, context: CallContext) -> None:
        """`job` is the nested agent's run, and `context` that of its parent's call to it."""
        self._agent, self._unread, self._context = agent, job.unread, context
        self._parents: Uplink | None = None
        if (bypass := context.bypass) and context.update is bypass.replaces:
            update = ToolExecutionUpdate(context.local.call_id, bypass.tool_name, None)
            self._parents = bypass.uplink
            self._wrapper = to_json(update) | {"session_id": context.local.session_id}
        agent.uplink = None if agent.instruments else self

    async def send(self, event: Event) -> None:
        now, link = times.now() / 1000, self
        line = self._as_json(event) | {"session_id": self._agent.session_id, "time": now}
        while (above := link._parents) and not (link._context.stopping or above._has_events_due):
            line, link = {**link._wrapper, "partial": line, "time": now}, above
        link._context.update(line)
        await link._context.caught_up()

    @property
    def _has_events_due(self) -> bool:
        return bool(self._unread or self._agent.stepper.inbox)

    def _as_json(self, event: Event) -> dict[str, Any]:
        if isinstance(event, ToolExecutionUpdate):
            tool = self._agent.state.setup.toolset.find(event.name)
            # What a nested agent reports is JSON already, and would be copied again at every level.
            if tool and tool.nested:
                return to_json(evolve(event, partial=None)) | {"partial": event.partial}
        return to_json(event)
