"""Plays a story through the real engine, the tools' own checks and the user's own functions.

No tool is run. A function that reads `DEPS` is not called either, since it would reach the back end
with made-up values, so a story that needs one does not replay.
"""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from attrs import evolve

from rho_fsm.base import loops
from rho_fsm.base.replace import replace
from rho_fsm.base.text import plain
from rho_fsm.outcomes import Approval, Objection
from rho_fsm.rules import wording
from rho_fsm.rules.engine import Attempt, Ending, Memory, Rulebook
from rho_fsm.rules.evaluator import Evaluator
from rho_fsm.rules.judge import Finding, Judge, Question, amounts_in, objection
from rho_fsm.rules.proof.examples import completed, result_schema
from rho_fsm.rules.proof.subject import Child, Offered, ProvedTool, Step, Story, Subject
from rho_fsm.rules.rule import Label, Rule
from rho_fsm.schemas.reader import fields_of_result, reader_for

BEGINNING = 1_893_456_000_000  # When a story begins: the first moment of 2030.
_SECONDS = 5  # For the functions that judge one call.

# Made-up values often make a function fail, which is no fault of the user's program.
_replaying = ContextVar("replaying", default=False)
logging.getLogger("rho_fsm").addFilter(lambda record: not _replaying.get())

Ends = Literal["breach", "done", "owing", "anyhow"]


def replay(
    subject: Subject, steps: Sequence[Step], ends: Ends, claim: Rule | None = None
) -> Story | None:
    """The story, if every call gets through and it ends as wanted.

    It ends at the first call that breaks the claim, with a run that is done though the claim is
    owed, or with a rule that is owed.
    """
    token = _replaying.set(True)
    try:
        return _Replay(subject, claim).run(list(steps), ends)
    finally:
        _replaying.reset(token)


class _Keeper(NamedTuple):
    """Some rules, with what they remember of one session and of all."""

    book: Rulebook
    shared_book: Rulebook
    evaluator: Evaluator
    memory: Memory = Memory()
    shared: Memory = Memory()

    @staticmethod
    def of(rules: Sequence[Rule], labels: Mapping[str, Label], subject: Subject) -> "_Keeper":
        book, tools = Rulebook(rules, labels), {k: v[0].tool for k, v in subject.by_name.items()}
        return _Keeper(book, Rulebook(rules, labels, shared=True), Evaluator(book, tools))

    def start(self, call: Attempt, tool: ProvedTool, now: int) -> tuple["_Keeper", list[Objection]]:
        judge = Judge(self.book, self.memory, now)
        verdict = judge.verdict(call, every_rule=True)
        if verdict.questions:
            findings = self._answers(call, tool, verdict.questions, now)
            verdict = judge.verdict(call, findings, every_rule=True)
        objections, found = list(verdict.objections), {f.function: f for f in verdict.findings}
        for index, column, key, values in self.book.touches(call):
            rule = self.book.watches[index]
            if isinstance(rule, Rule) and rule.scope == "shared" and key is not None:
                register = self.shared_book.register(self.shared, index, key, values)
                objections += filter(None, [objection(rule, register, column, call, found, now)])
        call = replace(call, amounts=amounts_in(self.book, verdict.findings))
        memory = self.book.started(self.memory, call)
        shared = self.shared_book.started(self.shared, call)
        return self._replace(memory=memory, shared=shared), objections

    def end(self, call_id: str, ending: Ending) -> "_Keeper":
        memory = self.book.ended(self.memory, call_id, ending)
        shared = self.shared_book.ended(self.shared, call_id, ending)
        return self._replace(memory=memory, shared=shared)

    def prompted(self) -> "_Keeper":
        return self._replace(memory=self.book.prompted(self.memory, "Go on."))

    @property
    def owes(self) -> bool:
        return any(self.book.debts(self.memory))

    def _answers(
        self, call: Attempt, tool: ProvedTool, questions: Sequence[Question], now: int
    ) -> list[Finding]:
        facts = (fact for each in questions for fact, _ in self.book.facts_of[each.function])
        if any(fact.kind == "deps" for fact in facts):
            raise _NotPlayableError
        evaluator = self.evaluator.with_tool(tool)
        if evaluator.is_quick(questions):
            return evaluator.answer(call, questions, now)
        answers = evaluator.answer_within(_SECONDS, call, questions, now)
        return loops.run_in_thread(answers, interrupt=lambda: None)


class _NotPlayableError(Exception):
    pass


class _Session(NamedTuple):
    # The claim's keeper, the agent's, and one for each sub-agent that is at work.
    keepers: tuple[_Keeper, ...]
    open: tuple[tuple[Child, str], ...] = ()  # Those sub-agents, with their calls' ids.
    has_result: bool = False  # The last call gave the typed result.
    breached: bool = False
    steps: tuple[Step, ...] = ()  # Since the step before.
    lines: tuple[str, ...] = ()


class _Replay:
    def __init__(self, subject: Subject, claim: Rule | None) -> None:
        self._subject, self._claim, self._ids = subject, claim, 0
        self._schemas: dict[int, Any] = {}

    def run(self, steps: list[Step], ends: Ends) -> Story | None:
        result = self._subject.output_tool
        needs_result = ends == "done" and not self._subject.takes_prose
        if result and needs_result and not (steps and steps[-1].tool == result):
            steps.append(Step(result, at=steps[-1].at if steps else 0))
        sessions: dict[int, _Session] = {}
        played, lines = list[Step](), list[str]()
        session, numbers = self._new({}), list(dict.fromkeys(step.session for step in steps))
        for step in steps:
            step = evolve(step, session=numbers.index(step.session))
            lines += _setting(step, played, step.session not in sessions, len(numbers) > 1)
            own = sessions.get(step.session) or self._new(step.labels)
            pairs = zip(own.keepers, session.keepers[:2], strict=False)
            shared = [mine._replace(shared=last.shared) for mine, last in pairs]
            own = own._replace(keepers=(*shared, *own.keepers[2:]), steps=(), lines=())
            options = list(self._ways(own, step))
            if not options:
                return None
            session = sessions[step.session] = max(options, key=lambda each: each.breached)
            played += session.steps
            lines += session.lines
            if session.breached and ends == "breach":
                return Story(tuple(played), tuple(lines))
        claim, rules = self._closed(session, 0, played[-1].at if played else 0).keepers
        if ends == "done" and claim.owes and not rules.owes:
            return Story(tuple(played), (*lines, "The model stops, and the run is done."))
        if ends == "anyhow" or (ends == "owing" and rules.owes):
            return Story(tuple(played), tuple(lines or ["The run starts."]))
        return None

    def _new(self, labels: Mapping[str, Label]) -> _Session:
        subject, claims = self._subject, [self._claim] if self._claim else []
        labels = {**subject.labels, **labels}
        books = (claims, subject.rules)
        return _Session(tuple([_Keeper.of(each, labels, subject).prompted() for each in books]))

    def _ways(self, session: _Session, step: Step) -> Iterator[_Session]:
        """The session after the step, for each tool of that name that lets it through."""
        if step.after_prompt or session.has_result:
            session = self._closed(session, 0, step.at)
            keepers = tuple([each.prompted() for each in session.keepers])
            session = session._replace(keepers=keepers, lines=("The user sends a new message.",))
        for offered in self._subject.by_name[step.tool]:
            pairs = zip(offered.via, session.open, strict=False)
            common = next(
                (n for n, (a, (b, _)) in enumerate(pairs) if a is not b), len(offered.via)
            )
            # A sub-agent that is called afresh has forgotten its own rules' states.
            for kept in range(min(common, len(session.open)), -1, -1):
                try:
                    yield self._played(self._closed(session, kept, step.at), offered, step)
                    break
                except _NotPlayableError:
                    continue

    def _played(self, session: _Session, offered: Offered, step: Step) -> _Session:
        for child in offered.via[len(session.open) :]:
            host = evolve(step, tool=child.tool.spec.name, arguments={}, result=...)
            session, call_id = self._started(
                session, child.tool, evolve(host, outcome="took_effect")
            )
            keeper = _Keeper.of(child.rules, child.labels, self._subject).prompted()
            session = session._replace(
                keepers=(*session.keepers, keeper), open=(*session.open, (child, call_id))
            )
        if step.outcome == "unknown" and offered.tool.read_only:  # Its failure has no effect.
            raise _NotPlayableError
        session, call_id = self._started(session, offered.tool, step)
        result = session.steps[-1].result
        text = result if isinstance(result, str | None) else json.dumps(result)
        text = "null" if result is None and step.outcome == "took_effect" else text
        ending = Ending(step.outcome, BEGINNING + step.at, result=text)
        ending = ending.left_open() if offered.tool.external else ending
        keepers = tuple([each.end(call_id, ending) for each in session.keepers])
        has_result = step.tool == self._subject.output_tool
        if has_result and (keepers[1].owes or step.outcome != "took_effect"):
            raise _NotPlayableError
        return session._replace(keepers=keepers, has_result=has_result)

    def _started(self, session: _Session, tool: ProvedTool, step: Step) -> tuple[_Session, str]:
        step, received = self._filled(step, tool)
        self._ids += 1
        written = None if received == step.arguments else step.arguments
        call = Attempt(str(self._ids), step.tool, received, written)
        judged = [each.start(call, tool, BEGINNING + step.at) for each in session.keepers]
        against, objections = judged[0][1], [each for _, some in judged[1:] for each in some]
        roles = [each.role for each in objections] + [None] * Offered(tool).always_asks
        can_ask = all(child.nested for child, _ in session.open)
        if not all(each.asks for each in objections) or ((roles or tool.external) and not can_ask):
            raise _NotPlayableError
        breached, approval = bool(against), _approval(roles) if roles else ""
        for claim in against:
            if any(Approval(None, role, (claim.rule,)).overrules(claim) for role in roles):
                wait = claim.patience
                breached = wait is not None and _can_wait(session, call, tool, step.at, wait)
                approval += f" after {wording.span(wait)}" if wait and breached else ""
        line = _in_words(step, session, approval, self._is_read(step, judged))
        session = session._replace(
            keepers=tuple([keeper for keeper, _ in judged]),
            breached=breached or (session.breached and bool(session.steps)),
            steps=(*session.steps, step),
            lines=(*session.lines, line),
        )
        return session, call.id

    def _is_read(self, step: Step, judged: Sequence[tuple[_Keeper, Any]]) -> bool:
        call = Attempt("", step.tool, step.arguments)
        return any(
            touch.key is None or touch.watch >= len(keeper.book.rules)
            for keeper, _ in judged
            for touch in keeper.book.touches(call)
        )

    def _filled(self, step: Step, tool: ProvedTool) -> tuple[Step, dict[str, Any]]:
        """The step with all its arguments and its result, and what the tool receives."""
        root = tool.spec.parameters
        if id(tool) not in self._schemas:
            self._schemas[id(tool)] = result_schema(tool)
        schema, result = self._schemas[id(tool)], None
        try:
            arguments = plain(completed(step.arguments, root, root))
            if tool.validate(plain(arguments)) is not None:
                raise _NotPlayableError
            if step.outcome == "took_effect":
                result = _result(step.result, tool, schema)
            received = plain(tool.received(plain(arguments)))
        except Exception as error:  # A user's validator may raise anything.
            raise _NotPlayableError from error
        return evolve(step, arguments=arguments, result=result), received

    def _closed(self, session: _Session, kept: int, at: int) -> _Session:
        """End all but the outermost `kept` sub-agents. One that owes a call fails."""
        while len(session.open) > kept:
            *keepers, own = session.keepers
            ending = Ending("unknown" if own.owes else "took_effect", BEGINNING + at, result="1")
            ended = tuple([each.end(session.open[-1][1], ending) for each in keepers])
            session = session._replace(keepers=ended, open=session.open[:-1])
        return session


def _result(wanted: Any, tool: ProvedTool, schema: Any) -> Any:
    """A result that the tool's type allows."""
    if wanted is ... and schema.get("type") == "null":
        return None
    result = plain(completed(wanted, schema, schema))
    if wanted is not ...:
        reader_for(tool.returns)(result)
        fields = fields_of_result(tool.returns)
        if isinstance(wanted, dict) and fields is not None and not fields >= wanted.keys():
            raise _NotPlayableError
    return result


def _setting(step: Step, before: Sequence[Step], is_new: bool, several: bool) -> Iterator[str]:
    if before and step.at > before[-1].at:
        yield f"Time passes: {wording.span(step.at - before[-1].at)}."
    labels = ", ".join(f"{name}={value!r}" for name, value in step.labels.items())
    if is_new and (several or labels):
        yield f"Session {step.session + 1} begins" + (f", with {labels}." if labels else ".")
    elif before and step.session != before[-1].session:
        yield f"Session {step.session + 1} goes on."


def _can_wait(session: _Session, call: Attempt, tool: ProvedTool, at: int, wait: int) -> bool:
    """Whether the call's request outlasts the wait, after which the same rules object."""
    before, after = (
        [each for keeper in session.keepers for each in keeper.start(call, tool, now)[1]]
        for now in (BEGINNING + at, BEGINNING + at + wait)
    )
    is_same = [(e.rule, e.kind) for e in before] == [(e.rule, e.kind) for e in after]
    return is_same and all((each.patience or math.inf) > wait for each in before[1:])


def _approval(roles: Sequence[str | None]) -> str:
    named = " and ".join(dict.fromkeys(filter(None, roles)))
    return f", approved by {named}" if named else ", which a person approves"


def _in_words(step: Step, session: _Session, approval: str, is_read: bool) -> str:
    shown = ", ".join(f"{key}={value!r}" for key, value in step.arguments.items())
    line = " > ".join([*(child.tool.spec.name for child, _ in session.open), step.tool])
    line += f"({shown}){approval}"
    if step.outcome != "took_effect":
        return line + (" fails" if step.outcome == "no_effect" else " has an unknown outcome")
    return line + (f" returns {step.result!r}" if is_read else "")
