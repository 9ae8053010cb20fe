"""`RemoteAgent`: the methods of `Agent`, for a session that runs on Temporal workers."""

import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any

from temporalio.client import Client

from rho_fsm.answers import PendingCall
from rho_fsm.core import codec, inputs
from rho_fsm.entries import Entry
from rho_fsm.errors import ConfigError, RefusedError
from rho_fsm.integrations.temporal import _errands, _wire
from rho_fsm.integrations.temporal._follower import Follower
from rho_fsm.integrations.temporal._link import Link
from rho_fsm.integrations.temporal._server import client_for
from rho_fsm.messages import ToolCall
from rho_fsm.rules.binding import as_labels
from rho_fsm.rules.rule import Label
from rho_fsm.rules.views import RuleState
from rho_fsm.runtime import Result
from rho_fsm.runtime._commands import Commands
from rho_fsm.runtime._verbs import Verbs
from rho_fsm.runtime.driving import arguments as given
from rho_fsm.runtime.driving.result import OutputType
from rho_fsm.runtime.driving.subscribers import Subscriber


@contextlib.asynccontextmanager
async def connect(
    temporal: str | Client,
    session_id: str | uuid.UUID | None = None,
    *,
    task_queue: str = _wire.TASK_QUEUE,
    labels: Mapping[str, Label] | None = None,
    after: int | None = None,
    output: object = None,
    timeout: float = 30.0,
) -> AsyncIterator["RemoteAgent"]:
    """A client of the session `session_id`, by default a new one. Leaving it stops no run.

    `after` is an earlier client's `position`, from which subscribers are to go on. `output` is the
    type of the workers' typed results. `timeout` is how long a worker may take to answer at first.
    """
    try:
        session = str(uuid.uuid4() if session_id is None else uuid.UUID(str(session_id)))
    except ValueError:
        raise ConfigError(f"a session on Temporal is named by a UUID, not {session_id!r}") from None
    output_type = OutputType.of(output)
    link = Link(await client_for(temporal), session, task_queue, timeout, as_labels(labels))
    status = await link.open()
    if after is not None and not 0 <= after <= status["end"]:
        raise ConfigError(f"after={after} is no position of this workflow, now at {status['end']}")
    follower = Follower(link, session, status, after)
    try:
        yield RemoteAgent(follower, output_type)
    finally:
        await follower.close()


class RemoteAgent(Commands[Awaitable[None]], Verbs[Any]):
    """Made by `connect`, and used on its event loop.

    A command such as `steer` is sent whether or not it is awaited, so subscribers can give one.
    Awaiting it waits until it is carried out, and raises `RefusedError` if it cannot be.
    """

    def __init__(self, follower: Follower, read_output: OutputType | None) -> None:
        self._follower, self._output = follower, read_output

    def __repr__(self) -> str:
        return f"<RemoteAgent {self.session_id}>"

    @property
    def session_id(self) -> str:
        return self._follower.session_id

    @property
    def position(self) -> int:
        """The feed position after the event most recently delivered, for `connect(after=)`.

        Inside a subscriber, the event being delivered counts as delivered.
        """
        return self._follower.told

    async def phase(self) -> str:
        return str(await self._follower.view("phase"))

    async def model(self) -> str:
        return str(await self._follower.view("model"))

    async def entries(self) -> list[Entry]:
        """The session as it is stored, read through a worker."""
        await self._follower.catch_up()
        return await _errands.read_log(self._follower.link)

    async def pending(self) -> list[PendingCall]:
        """The calls that wait for an approval or for a result."""
        return list(codec.load(await self._follower.view("pending"), list[PendingCall]))

    async def unresolved(self) -> list[ToolCall]:
        """The calls of unknown outcome, with those of sub-agents."""
        return list(codec.load(await self._follower.view("unresolved"), list[ToolCall]))

    async def rule_states(self) -> dict[str, list[RuleState]]:
        """The current states of each rule's machines, by rule name."""
        states = await self._follower.view("rule_states")
        return dict(codec.load(states, dict[str, list[RuleState]]))

    async def side_run(self, text: str) -> Result[None]:
        """Like `side_ask`, but returns a full `Result`, including the usage."""
        question, choices = given.as_text(text), await self._follower.view("choices")
        return await _errands.ask(self._follower.link, question, choices)

    async def load(self) -> None:
        """Have the workflow read the session again, unless a run is under way."""
        await self._follower.request({"load": True})

    async def aclose(self) -> None:
        """Stop the session's run, whoever began it, and wait for it. The client stays usable."""
        await self.stop()
        await self.wait()

    async def wait(self) -> None:
        """Wait until the session is idle."""
        await self._follower.settle()

    async def join(self) -> Result[Any]:
        """Wait until the session is idle, and give the result of its last run, whoever began it."""
        await self.wait()
        job = self._follower.latest
        if job is None or job.builder.end is None:
            raise RefusedError("there is no run to join: this client has seen none")
        return job.builder.result(self._output)

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Call `subscriber(session_id, event)` for each event. Returns an unsubscribe function."""
        unsubscribe = self._follower.subscribers.add(subscriber)
        self._follower.start()
        return unsubscribe

    def set_model(self, model: str) -> Awaitable[None]:
        return self._set(model=given.as_text(model))

    def set_effort(self, effort: str | None) -> Awaitable[None]:
        return self._set(effort=given.as_optional_text(effort, "effort"))

    def set_system(self, text: str | None) -> Awaitable[None]:
        """Change the system prompt, from the next turn."""
        return self._set(system=given.as_optional_text(text, "system"))

    def set_tools(self, names: Iterable[str]) -> Awaitable[None]:
        """Offer only these of the workers' tools, from the next turn. The rules still apply."""
        listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
        if listed is None or not all(isinstance(name, str) for name in listed):
            raise ConfigError("set_tools takes a list of the names of the workers' tools")
        return self._set(tools=listed)

    def _give(self, command: inputs.Command) -> Awaitable[None]:
        return self._follower.command(command)

    def _set(self, **change: object) -> Awaitable[None]:
        return self._follower.request({"set": change})

    @property
    def _runner(self) -> Follower:
        return self._follower

    @property
    def _output_type(self) -> OutputType | None:
        return self._output
