"""Follows each agent of a session's tree as it runs, and brings sub-agents into the ordeal."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, cast

from attrs import define, evolve, field

from rho_fsm.core import State, Step, effects, inputs
from rho_fsm.events import Event, ToolApprovalRequest, ToolExecutionEnd
from rho_fsm.formats import records
from rho_fsm.model import Provider
from rho_fsm.outcomes import Objection
from rho_fsm.runtime import Instrument, SessionView
from rho_fsm.runtime.driving.adapters import AgentTool
from rho_fsm.runtime.driving.models import Models
from rho_fsm.runtime.driving.tool_call import problem_with
from rho_fsm.testing._foresight import Foresight
from rho_fsm.testing._knowledge import Knowledge, Made
from rho_fsm.testing._members import Member, Placed
from rho_fsm.testing._model import SPEAKER, Part
from rho_fsm.testing._process import Process
from rho_fsm.testing._story import Narrator
from rho_fsm.verify import Monitor, expect

if TYPE_CHECKING:
    from rho_fsm.runtime._driver import Driver

# In the task of a call to a sub-agent: the watch to put on it.
_FOR_CHILD: ContextVar["Watch | None"] = ContextVar("for child", default=None)


@define
class Findings:
    """What has been seen of all the agents of an ordeal, in any process."""

    foresight: Foresight = field(factory=Foresight)
    tools: set[str] = field(factory=set)  # Those that took effect.
    rules: set[str] = field(factory=set)  # Those that stood in the way.
    ran: set[tuple[str, str]] = field(factory=set)  # The ids of sessions and of their calls.
    # The driver only logs what an instrument raises, so errors are kept for the process's end.
    errors: list[Exception] = field(factory=list)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors.append(error)


class Children(Instrument):
    """Is put on each sub-agent while an ordeal lasts, so that its copies are watched.

    Unless `model` is None, the copies also get that model in place of their own.
    """

    def __init__(self, model: Provider | None, undoing: contextlib.ExitStack) -> None:
        self._model, self._undoing = model, undoing

    def adopt(self, driver: "Driver") -> None:
        if self in driver.instruments:
            return
        self._undoing.callback(self._release, driver, driver.adapters.models)
        driver.instruments += (self,)
        if self._model:
            driver.adapters.models = _Replaced(driver.adapters.models, self._model)

    def for_child(self) -> "Instrument | None":
        return _FOR_CHILD.get()

    def _release(self, driver: "Driver", models: Models) -> None:
        driver.instruments = tuple(each for each in driver.instruments if each is not self)
        driver.adapters.models = models


class _Replaced(Models):
    """Describes each model as the agent's own would, and has another provider answer for it."""

    def __init__(self, own: Models, provider: Provider) -> None:
        vars(self).update(vars(own))
        self._instead = provider

    def provider(self, name: str) -> Provider:
        return self._instead


@define(eq=False)
class Watch(Instrument):
    """The instrument on one running agent."""

    part: Part
    knowledge: Knowledge
    findings: Findings
    process: Process
    children: Children
    narrator: Narrator
    parent: Member | None = None
    tool: str = ""  # The one through which `parent` runs this agent.
    _monitor: Monitor | None = field(default=None, init=False)  # The top agent has its own.

    def member(self, session: SessionView) -> Member:
        via = (*self.parent.via, self.tool) if self.parent else ()
        return Member(cast("Driver", session), self.parent, via)

    def stepped(
        self, session: SessionView, before: State, input: inputs.Input, step: Step, now: float
    ) -> None:
        self.process.stepped(session, before, input, step, now)
        with self.findings.collecting():
            for event in step.events:
                if (
                    self.parent
                ):  # A subscriber tells of the top agent, in turn with the user's acts.
                    self.narrator.on_event(event)
                self._see(self.member(session), event)
            if self.parent:
                if self._monitor is None:
                    earlier = session.log[: len(session.log) - len(step.entries)]
                    self._monitor = Monitor.of(before.setup, list(earlier))
                self._monitor.see(input, step)
        for entry in step.entries:
            if isinstance(owed := records.record_in(entry), records.Owed):
                self.findings.rules.update(owed.rules)

    def starting(self, effect: effects.Effect) -> None:
        if self._monitor:
            with self.findings.collecting():
                self._monitor.starts(effect)

    @contextlib.contextmanager
    def around(self, session: SessionView, effect: effects.Effect) -> Iterator[None]:
        """Each effect has a task of its own, so the context variables need no resetting."""
        member = self.member(session)
        SPEAKER.set((self.part, member))
        with self.findings.collecting():
            if isinstance(effect, effects.Settle) and not self.parent:
                self.findings.foresight.note(member.driver.state.setup.rulebook, effect)
            if isinstance(effect, effects.RunTool):
                self._on_run(member, effect)
        with self.process.around(session, effect):
            yield

    def _on_run(self, member: Member, effect: effects.RunTool) -> None:
        call, findings = effect.call, self.findings
        tool = member.driver.adapters.offers[effect.toolset].tools[call.name]
        _FOR_CHILD.set(None)
        if isinstance(tool, AgentTool):
            narrator = self.narrator.for_child(call)
            _FOR_CHILD.set(evolve(self, narrator=narrator, parent=member, tool=call.name))
            self.children.adopt(tool.child)
        # At-most-once is checked here too, since each monitor sees only its own process.
        if not effect.given:
            is_new = (member.driver.session_id, call.id) not in findings.ran
            expect(is_new or tool.idempotent, "at-most-once", f"{call.name} not to run again")
            findings.ran.add((member.driver.session_id, call.id))

    def _see(self, member: Member, event: Event) -> None:
        known = len(self.knowledge.made)
        made = self.knowledge.on_event(member, event)
        for each in self.knowledge.made[known:]:  # A reply may bring several hosted calls.
            if each.outcome == "took_effect":
                self.findings.tools.add("/".join(each.path))
        if isinstance(event, ToolApprovalRequest):
            self.findings.rules.update(event.rules)
        elif isinstance(event, ToolExecutionEnd) and made:
            objections = [*event.objections, *self._further_objections(member, made)]
            self.findings.rules.update(o.rule for o in objections if o.kind == "forbidden")

    def _further_objections(self, member: Member, made: Made) -> list[Objection]:
        """A verdict ends at the first rule that refuses, which could hide the others for good."""
        tool = member.tools.get(made.path[-1])
        if made.cause != "refused" or tool is None or problem_with(tool, made.arguments):
            return []
        obstacles = self.findings.foresight.obstacles(Placed(member, tool), made.arguments)
        return [each.objection for each in obstacles]
