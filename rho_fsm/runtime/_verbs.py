"""The ways to run an agent, which are the same in this process and on Temporal's workers."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Generic

from rho_fsm.core import inputs
from rho_fsm.core.inputs import OnPending
from rho_fsm.events import Compaction, CompactionSkipped
from rho_fsm.formats.attachments import FileSource
from rho_fsm.messages import ImageSource
from rho_fsm.runtime.driving.arguments import Answer, as_optional_text, as_prompt, as_resume
from rho_fsm.runtime.driving.job import EventStream, Job, JobRunner
from rho_fsm.runtime.driving.output_stream import partial_outputs, require_output
from rho_fsm.runtime.driving.result import Output, OutputType, Result


class Verbs(ABC, Generic[Output]):
    @property
    @abstractmethod
    def _runner(self) -> JobRunner: ...

    @property
    @abstractmethod
    def _output_type(self) -> OutputType | None: ...

    @abstractmethod
    async def side_run(self, text: str) -> Result[None]:
        """Like `side_ask`, but returns a full `Result`, including the usage."""

    async def run(
        self,
        text: str,
        *,
        images: Iterable[ImageSource] = (),
        wait_for_approval: bool = False,
        files: Iterable[FileSource] = (),
        on_pending: OnPending = None,
    ) -> Result[Output]:
        """Run until the agent is idle. Raises `RunError` if the run ends in an error."""
        return await self._run(as_prompt(text, images, files, on_pending), wait_for_approval)

    async def resume(
        self, approvals: Mapping[str, Answer] | None = None, *, wait_for_approval: bool = False
    ) -> Result[Output]:
        """Go on with a session that was paused, stopped or cut short, in any process."""
        return await self._run(as_resume(approvals), wait_for_approval)

    def stream(
        self,
        text: str,
        *,
        images: Iterable[ImageSource] = (),
        wait_for_approval: bool = True,
        files: Iterable[FileSource] = (),
        on_pending: OnPending = None,
    ) -> EventStream[Output]:
        """Stream a run's events. Failures arrive as events. Leaving the stream stops the run."""
        return self._stream(as_prompt(text, images, files, on_pending), wait_for_approval)

    def stream_resume(
        self, approvals: Mapping[str, Answer] | None = None, *, wait_for_approval: bool = False
    ) -> EventStream[Output]:
        """`resume` as its events. Like `resume`, it pauses at an approval that nobody answers."""
        return self._stream(as_resume(approvals), wait_for_approval)

    def stream_output(
        self,
        text: str,
        *,
        images: Iterable[ImageSource] = (),
        wait_for_approval: bool = False,
        files: Iterable[FileSource] = (),
        on_pending: OnPending = None,
    ) -> AsyncIterator[Any]:
        """Yield the partial typed result as its JSON grows, and finally the validated value."""
        output = require_output(self._output_type)
        command = as_prompt(text, images, files, on_pending)
        return partial_outputs(self._stream(command, wait_for_approval, True), output)

    async def compact(self, instructions: str | None = None) -> Compaction | CompactionSkipped:
        """Summarise the older part of the context now. Returns the event that says how it went."""
        command = inputs.Compact(as_optional_text(instructions, "instructions"))
        await self._runner.complete(command, job := Job())
        assert job.compaction is not None
        return job.compaction

    async def side_ask(self, text: str) -> str:
        """Answer a question from the current context, without tools.

        Nothing is recorded in the session, and a run in progress is not affected.
        """
        return (await self.side_run(text)).text

    def _stream(
        self, command: inputs.Command, wait_for_approval: bool, with_arguments: bool = False
    ) -> EventStream[Output]:
        job = Job(pauses=not wait_for_approval, read=True)
        job.wants_arguments = with_arguments
        return EventStream(self._runner, command, job, self._output_type)

    async def _run(self, command: inputs.Command, wait_for_approval: bool) -> Result[Output]:
        await self._runner.complete(command, job := Job(pauses=not wait_for_approval))
        return job.builder.result(self._output_type)
