"""The commands to a run, which are the same in this process and on Temporal's workers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from rho_fsm.answers import PendingCall
from rho_fsm.core import inputs
from rho_fsm.messages import ToolOutput
from rho_fsm.runtime.driving import arguments as given

Given = TypeVar("Given")  # None, or something to await if the command is carried out elsewhere.


class Commands(ABC, Generic[Given]):
    @abstractmethod
    def _give(self, command: inputs.Command) -> Given: ...

    def steer(self, text: str) -> Given:
        """Add a message at the next turn's start. If idle, start a run with it."""
        return self._give(inputs.Steer(given.as_text(text)))

    def follow_up(self, text: str) -> Given:
        """Add a message when the run would otherwise end. If idle, start a run with it."""
        return self._give(inputs.FollowUp(given.as_text(text)))

    def notify(self, text: str) -> Given:
        """Tell the model something, without causing a turn."""
        return self._give(inputs.Notify(given.as_text(text)))

    def stop(self, after_turn: bool = False) -> Given:
        return self._give(inputs.Stop(bool(after_turn)))

    def pause(self) -> Given:
        """End the run as soon as it is waiting only for answers to pending calls."""
        return self._give(inputs.Pause())

    def approve(
        self,
        call_id: str,
        arguments: Mapping[str, Any] | None = None,
        by: str | None = None,
        role: str | None = None,
        shown: PendingCall | None = None,
    ) -> Given:
        """Let a waiting call run, with edited `arguments` if they are given."""
        return self._give(given.as_approve(call_id, arguments, by, role, shown))

    def deny(self, call_id: str, reason: str = "", by: str | None = None) -> Given:
        return self._give(given.as_deny(call_id, reason, by))

    def give_result(self, call_id: str, output: ToolOutput) -> Given:
        """Answer a call to an external tool before the run pauses, or one that is `unresolved`."""
        return self._give(given.as_result(call_id, output))

    def resolve(self, call_id: str, happened: bool) -> Given:
        """Store whether a call in `unresolved` took effect. The model is told."""
        return self._give(given.as_resolve(call_id, happened))
