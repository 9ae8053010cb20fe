"""What every driver of an embedded core must do, as tests that run under pytest or unittest."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence

from rho_fsm import rules
from rho_fsm.answers import Decision
from rho_fsm.core import inputs
from rho_fsm.embed import Embedded
from rho_fsm.entries import Entry
from rho_fsm.errors import RefusedError
from rho_fsm.events import Event
from rho_fsm.messages import Text, ToolCall, ToolResultMessage
from rho_fsm.model import ProviderError, Reply, Request
from rho_fsm.policy import Policy
from rho_fsm.stepper import Stepper
from rho_fsm.testing._checks import monitored
from rho_fsm.testing._store_contract import _require
from rho_fsm.tools import tool


class _Crash(BaseException):
    """Stands for the death of the process."""


class Storage:
    """One session's entries. Its write number `fails_at`, counted from 1, raises `failure`."""

    session_id = "0b9f1c52-6a3e-4d7b-9c10-5e2f8a4d7c31"

    def __init__(self, fails_at: int = 0, failure: type[BaseException] = OSError) -> None:
        self._entries: list[Entry] = []
        self._fails_at, self._failure, self.writes = fails_at, failure, 0

    def load(self) -> list[Entry]:
        return list(self._entries)

    def append(self, entries: Sequence[Entry]) -> None:
        self.writes += 1
        if self.writes == self._fails_at:
            raise self._failure("the disk failed")
        self._entries += entries


class _Shop(Embedded):
    """Pays once at most, by a rule, for a model that asks again after every prompt."""

    def __init__(self, needs_approval: bool = False) -> None:
        self.paid: list[int] = []
        self.watching = contextlib.ExitStack()
        self.stepped: list[Event] = []

        @tool(needs_approval=needs_approval)
        def pay(cents: int) -> str:
            """Pay."""
            self.paid.append(cents)
            return "Paid."

        once = rules.at_most(1, "pay")
        small = rules.only_if("pay", lambda cents: cents < 100)
        super().__init__("scripted", tools=[pay], rules=[once, small], policy=_QUICK)

    def open(self, session_id: str, entries: Sequence[Entry]) -> Stepper:
        stepper = super().open(session_id, entries)
        self.stepped = self.watching.enter_context(monitored(stepper, entries))
        return stepper


_QUICK = Policy(retry_base=0.001)


def _eager(request: Request) -> Reply:
    if isinstance(request.messages[-1], ToolResultMessage):
        return Reply((Text("Done."),))
    return Reply((ToolCall(f"call_{len(request.messages)}", "pay", {"cents": 5}),))


class DriverContract(abc.ABC):
    """Subclass this as `TestSomething` and define `drive`."""

    @abc.abstractmethod
    def drive(
        self,
        agent: Embedded,
        storage: Storage,
        model: Callable[[Request], Reply],
        command: inputs.Command,
    ) -> list[Event]:
        """Open the session as a new process would, and go on until `command` is carried out.

        Return the events. Raise the error of a command that the stepper refuses.
        """

    def test_a_run_keeps_the_invariants_and_delivers_each_event(self) -> None:
        shop = _Shop()
        events = self._watched(shop, Storage(), inputs.Prompt("Pay."))
        _require(shop.paid == [5], f"the tool was run with {shop.paid}, not once with 5")
        _require(bool(events) and events == shop.stepped, "the events are not those of the steps")

    def test_a_rule_holds_after_a_restart(self) -> None:
        shop, storage = _Shop(), Storage()
        self._watched(shop, storage, inputs.Prompt("Pay."))
        self._watched(shop, storage, inputs.Prompt("Pay again."))
        _require(shop.paid == [5], f"a limit of one call let {len(shop.paid)} through")

    def test_a_call_waits_across_a_restart_and_an_invalid_edit(self) -> None:
        shop, storage = _Shop(needs_approval=True), Storage()
        events = self._watched(shop, storage, inputs.Prompt("Pay."))
        (asked,) = [event.id for event in events if event.type == "tool_approval_request"]
        with contextlib.suppress(RefusedError):
            invalid = Decision(asked, True, arguments={"cents": "many"})
            self._watched(shop, storage, inputs.Resume((invalid,)))
        _require(not shop.paid, "the call ran without a valid approval")
        valid = Decision(asked, True, arguments={"cents": 7})
        self._watched(shop, storage, inputs.Resume((valid,)))
        _require(shop.paid == [7], f"the tool was run with {shop.paid}, not once with the edit")

    def test_a_transient_failure_of_the_model_is_retried(self) -> None:
        shop, failures = _Shop(), [ProviderError("overloaded", "transient")]

        def flaky(request: Request) -> Reply:
            if failures:
                raise failures.pop()
            return _eager(request)

        self._watched(shop, Storage(), inputs.Prompt("Pay."), flaky)
        _require(shop.paid == [5], "the run did not go on after the failure")

    def test_a_failed_write_ends_the_run_and_nothing_runs_twice(self) -> None:
        for shop, storage in self._with_each_write_failing(OSError):
            events = self._watched(shop, storage, inputs.Prompt("Pay."))
            reasons = [event.reason for event in events if event.type == "agent_end"]
            _require(reasons == ["error"], f"after a failed write, the run ended with {reasons}")

    def test_nothing_runs_twice_after_a_crash_at_any_write(self) -> None:
        for shop, storage in self._with_each_write_failing(_Crash):
            with contextlib.suppress(_Crash):
                self._watched(shop, storage, inputs.Prompt("Pay."))

    def _with_each_write_failing(
        self, failure: type[BaseException]
    ) -> Iterator[tuple[_Shop, Storage]]:
        """After each is used, a new prompt must leave the shop with one payment at most."""
        self._watched(_Shop(), whole := Storage(), inputs.Prompt("Pay."))
        _require(whole.writes > 0, "nothing was stored")
        for write in range(1, whole.writes + 1):
            yield (shop := _Shop()), (storage := Storage(write, failure))
            self._watched(shop, storage, inputs.Prompt("Pay again."))
            _require(len(shop.paid) <= 1, f"the tool ran twice, after write {write} failed")

    def _watched(
        self,
        shop: _Shop,
        storage: Storage,
        command: inputs.Command,
        model: Callable[[Request], Reply] = _eager,
    ) -> list[Event]:
        with shop.watching:
            return self.drive(shop, storage, model, command)
