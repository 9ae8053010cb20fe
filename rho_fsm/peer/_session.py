"""One served agent: its requests, its stream of events, and plan mode."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, assert_never

from attrs import evolve, frozen
from msgspec.structs import replace

from rho_fsm import events
from rho_fsm.answers import PendingCall
from rho_fsm.base.text import describe
from rho_fsm.core import branch, inputs
from rho_fsm.errors import ConfigError, RefusedError, RhoError, SessionError
from rho_fsm.messages import ToolCall, ToolOutput
from rho_fsm.peer import _limits, _requests, _translate, wire
from rho_fsm.peer._chain import Chain
from rho_fsm.peer._connection import Responder
from rho_fsm.peer._folder import Folder, Profile
from rho_fsm.peer._frames import USER
from rho_fsm.peer._receipts import Receipt
from rho_fsm.peer._schedule import Compact, Resume, Run, Schedule
from rho_fsm.runtime import Agent, Result
from rho_fsm.runtime.asking import RequestIds, end_calls_at_deadlines
from rho_fsm.runtime.driving.hooks import Hook
from rho_fsm.runtime.driving.screening import with_checked_text
from rho_fsm.runtime.yes import yes_answers
from rho_fsm.tools import Tool, ToolContext, keep_todos, todos_of

_PLAN_MODE = "plan mode is on, so tools that change things are withheld"


class InputRefusedError(RefusedError):
    """`check_input` raised. The text is the host's, and is for a client and not for a model."""


@frozen
class HubContext:
    """What the sessions of one hub share."""

    model: str
    folder: Folder | None
    translator: type[_translate.Translator]
    broadcast: Callable[[str, wire.Event], None]
    approve_all: bool


class Session:
    """An agent that is served at one address.

    Its `schedule` tracks whether it is busy. In plan mode, only read-only tools can run. An
    `unusable` session refuses every request that would call the model.
    """

    def __init__(
        self,
        hub: HubContext,
        address: str,
        profile: Profile,
        tools: Sequence[Tool],
        read_only_tools: Collection[str],
        settings: Mapping[str, Any],
        *,
        unusable: str | None = None,
        agent: Agent[Any] | None = None,
    ) -> None:
        """If `agent` is given, it is the user's own, and is served in place of a new one."""
        self.address, self.profile = address, profile
        self.unusable = unusable  # The reason why the session cannot call its model, or None.
        self._hub, self._read_only_tools = hub, read_only_tools
        self._tools = [self._guarded(tool) for tool in tools]
        self._own_hook = Hook.optional("before_tool_call", settings.get("before_tool_call"), 1)
        self._check_input = settings.get("check_input")
        if inspect.iscoroutinefunction(self._check_input):
            raise ConfigError(
                "a served agent's check_input cannot be async, because requests take effect at "
                "once and in order"
            )
        self._agent = self._prepare(agent, settings)
        self._request_ids = RequestIds(self._agent.entries)
        self._translator = hub.translator(self._send, self._request_ids)
        self._side_asks: set[asyncio.Task[Result[Any]]] = set()
        self.schedule = Schedule(self._agent, self._send, hub.approve_all)
        self._agent.subscribe(self._on_event)
        end_calls_at_deadlines(self._agent)

    @property
    def model(self) -> str:
        return self.profile.model or self._hub.model

    def _prepare(self, agent: Agent[Any] | None, given: Mapping[str, Any]) -> Agent[Any]:
        folder, offered = self._hub.folder, self._offered(self.profile.plan_mode)
        settings = {
            **given,
            # An agent checks its rules against its tools when it is built, so it needs every tool.
            "tools": given["tools"] if given.get("rules") else offered,
            # No client is handed back a message that it was told had been stored.
            "policy": evolve(given["policy"], keep_unsent=True),
            "effort": self.profile.effort,
            "session": folder.log_of(self.address) if folder else given["session"],
            "before_tool_call": self._check_with_own_hook if self._own_hook else self._check,
            "keep_details": given.get("keep_details") or keep_todos,
            "check_input": None,  # See `_checked`.
        }
        if agent is None:
            agent = Agent(self.model, **settings)
        else:
            agent.configure(self.model, **settings)
        if given.get("rules"):
            agent.set_tools(offered)
        return agent

    def catch_up_events(self) -> Iterator[wire.Event]:
        """Yield what a new client has missed and the history lacks: todos and pending calls."""
        if todos := todos_of(branch(self._agent.entries)):
            yield from _translate.todo(todos)
        for call in self.schedule.pending:
            yield self._translator.repeat(_translate.request_of(call))

    def handle(self, request: _requests.SessionRequest, responder: Responder) -> wire.Event | None:
        """Carry out a request. Returns the reply, or None if `responder` sends it separately."""
        agent, schedule, chain = self._agent, self.schedule, Chain(responder.connection)
        schedule.advance()
        match request:
            case _requests.Submit(text):
                self._require_model()
                schedule.add(
                    Run(chain, _with_sender(responder.sender, self._checked(text)), responder)
                )
                return None
            case _requests.GiveResult(call_id, content, is_error):
                self._require_model()
                output = ToolOutput(content, is_error=bool(is_error))
                if call_id not in [call.id for call in agent.unresolved]:  # A late result counts.
                    self._pending(call_id, "result")
                schedule.add(Resume(chain, {call_id: output}, responder))
                return None
            case _requests.Compact(instructions):
                self._require_model()
                schedule.add(Compact(chain, instructions, responder))
                return None
            case _requests.SideAsk(text):
                self._require_model()
                self._side_ask(self._checked(text), responder)
                return None
            case _requests.GetHistory():
                return _translate.history(agent.entries)
            case _requests.Notify(text) | _requests.Interrupt(text) | _requests.Wake(text):
                mode = _requests.MODES[type(request)]
                _acknowledge(self.deliver(mode, responder.sender, text, chain), responder)
                return None
            case _requests.Cancel():
                responder.answer(
                    wire.Ack()
                )  # Acknowledge before the cancelled requests are answered.
                schedule.cancel(responder.connection)
                return None
            case _requests.Approve(call_id, arguments, by, role, request_id):
                latest = self._request_ids.of(self._pending(call_id, "approval"))
                if latest != (request_id or call_id):
                    raise RefusedError(
                        f"the call {call_id!r} has been asked about again: show its latest "
                        "tool_approval_request, and answer with that event's request_id"
                    )
                approve = partial(agent.approve, arguments=arguments, by=by, role=role)
                self._decide(approve, call_id, responder)
                return None
            case _requests.Deny(call_id, reason, by):
                self._pending(call_id, "approval")
                self._decide(partial(agent.deny, reason=reason or "", by=by), call_id, responder)
                return None
            case _requests.SetModel(model):
                agent.set_model(model)
                self._save_profile(model=model)
            case _requests.SetEffort(effort):
                agent.set_effort(effort)
                self._save_profile(effort=effort)
            case _requests.SetPlanMode(on):
                self._set_plan_mode(on)
            case _:
                assert_never(request)
        return wire.Ack()

    def deliver(self, mode: _requests.Mode, sender: str, content: str, chain: Chain) -> Receipt:
        if mode == "wake":
            self._require_model()
        content = self._checked(content)
        self.schedule.advance()
        receipt = Receipt(on_stored=lambda: self._send(wire.MessageReceived(sender, content)))
        self.schedule.deliver(mode, _with_sender(sender, content), chain, receipt)
        self.schedule.advance()
        return receipt

    def _decide(self, command: Callable[[str], None], call_id: str, responder: Responder) -> None:
        self.schedule.receipts.give(command, call_id, receipt := Receipt())
        _acknowledge(receipt, responder)

    async def aclose(self) -> None:
        self.schedule.close()
        for task in self._side_asks:
            task.cancel()
        await asyncio.gather(*self._side_asks, return_exceptions=True)
        await self.schedule.wait_closed()

    def _on_event(self, _: str, event: events.Event) -> None:
        if not self._is_answered_by_yes(event):
            self._translator.see(event)

    def _is_answered_by_yes(self, event: events.Event) -> bool:
        """Clients are not asked what the server itself is about to approve."""
        return (
            self._hub.approve_all
            and isinstance(event, events.ToolApprovalRequest)
            and any(call.id == event.id and yes_answers(call) for call in self.schedule.approvals)
        )

    def _send(self, event: wire.Event) -> None:
        self._hub.broadcast(self.address, event)

    def _require_model(self) -> None:
        if self.unusable:
            raise RefusedError(f"{self.address} must be defined again: {self.unusable}")

    def _checked(self, text: str) -> str:
        """Run `check_input` as a message arrives, so that a refusal is the request's reply."""
        if self._check_input is None:
            return text
        try:
            checked = self._check_input(text)
        except Exception as error:
            raise InputRefusedError(f"the message was refused: {describe(error)}") from None
        return with_checked_text(inputs.Steer(text), checked).text

    def _pending(self, call_id: str, needs: str) -> PendingCall:
        for call in self.schedule.pending:
            if (call.id, call.needs) == (call_id, needs):
                return call
        what = "approval, or its request has expired" if needs == "approval" else "a result"
        raise RefusedError(f"no call {call_id[:100]!r} is waiting for {what}")

    def _save_profile(self, **changes: Any) -> None:
        self.profile = replace(self.profile, **changes)
        try:
            if self._hub.folder:
                self._hub.folder.save(self.address, self.profile)
        except SessionError as error:
            raise SessionError(f"the change holds only until the server stops: {error}") from None

    def _side_ask(self, text: str, responder: Responder) -> None:
        def reply(task: asyncio.Task[Result[Any]]) -> None:
            self._side_asks.remove(task)
            if task.cancelled():
                responder.refuse("the server is stopping")
            elif error := task.exception():
                responder.refuse(error)
            else:
                result = task.result()
                responder.answer(wire.SideAnswer(result.text, _translate.usage(result.usage)))

        if len(self._side_asks) >= _limits.SIDE_ASKS:
            raise RefusedError(f"{_limits.SIDE_ASKS} side questions are under way already")
        self._side_asks.add(task := asyncio.create_task(self._agent.side_run(text)))
        task.add_done_callback(reply)

    # A turn keeps the tools that it began with, so plan mode must stop a call at each stage: before
    # its check, while it waits for approval, and while it waits for a slot.

    def _set_plan_mode(self, on: bool) -> None:
        self._agent.set_tools(self._offered(on))
        try:
            self._save_profile(plan_mode=on)
        finally:
            withheld = [
                c for c in self.schedule.approvals if self._plan_mode_refusal((*c.via, c.name)[0])
            ]
            self.schedule.deny(withheld, _PLAN_MODE)

    def _offered(self, plan_mode: bool) -> list[Tool]:
        return [tool for tool in self._tools if tool.name in self._read_only_tools or not plan_mode]

    def _plan_mode_refusal(self, name: str) -> str | None:
        read_only = name in self._read_only_tools or name == self._agent.setup.output_tool
        withheld = self.profile.plan_mode and not read_only
        return f"This call was not run: {_PLAN_MODE}." if withheld else None

    def _check(self, call: ToolCall) -> str | None:
        return self._plan_mode_refusal(call.name)

    async def _check_with_own_hook(self, call: ToolCall, context: ToolContext[Any]) -> str | None:
        assert self._own_hook is not None
        return self._check(call) or await self._own_hook(call, context=context)

    def _guarded(self, tool: Tool) -> Tool:
        async def invoke(arguments: dict[str, Any], context: ToolContext[Any]) -> ToolOutput:
            if why := self._plan_mode_refusal(tool.name):
                return ToolOutput(why, is_error=True)
            return await tool.invoke(arguments, context)

        return evolve(tool, invoke=invoke)


def _acknowledge(receipt: Receipt, responder: Responder) -> None:
    def reply(outcome: asyncio.Future[RhoError | None]) -> None:
        if error := outcome.result():
            responder.refuse(error)
        else:
            responder.answer(wire.Ack())

    if receipt.outcome.done():  # A callback would let the reply fall behind later events.
        reply(receipt.outcome)
    else:
        receipt.outcome.add_done_callback(reply)


def _with_sender(sender: str, content: str) -> str:
    return content if sender == USER else f"[Message from {sender}]\n{content}"
