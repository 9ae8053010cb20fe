"""Calling the user's conditions, amounts and limits, with arguments and facts of their types."""

import asyncio
import contextlib
import copy
import inspect
import logging
import reprlib
from collections.abc import Awaitable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, get_type_hints

import msgspec

from rho_fsm.base import loops
from rho_fsm.base.replace import replace
from rho_fsm.base.text import clip, mend, plain
from rho_fsm.base.threads import in_thread
from rho_fsm.base.times import to_datetime
from rho_fsm.rules import wording
from rho_fsm.rules.amounts import exact
from rho_fsm.rules.binding import RuledTool
from rho_fsm.rules.engine import Attempt, Memory, Rulebook
from rho_fsm.rules.judge import Finding, Judge, Question, amounts_in
from rho_fsm.rules.registers import Mark
from rho_fsm.rules.rereading import reread, without_less
from rho_fsm.rules.rule import ANY, Function
from rho_fsm.schemas.hints import members_of
from rho_fsm.schemas.reader import reader_for

_log = logging.getLogger("rho_fsm")
_SHOWN_CHARS = 300
_TOLD_CHARS = 2_000


class _UnreadableError(Exception):
    """A value for a function cannot be had. The text says why, and is fit for the model."""


class PastCall:
    """One item of a `history`. Its arguments and its result are converted when they are read."""

    def __init__(self, mark: Mark, evaluator: "Evaluator") -> None:
        self._mark, self._evaluator = mark, evaluator
        self.tool = mark.tool

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return self._evaluator.arguments(self.tool, self._mark.arguments or {})

    @cached_property
    def result(self) -> Any:
        """None if the host said that the call took effect, and no result ever came."""
        return self._evaluator.result(self._mark, None)

    @property
    def time(self) -> datetime:
        return to_datetime(self._mark.at)

    def __repr__(self) -> str:
        return f"{self.tool}({self._mark.arguments})"


class Evaluator:
    """Answers a rulebook's questions. No method raises for what a user's function does."""

    def __init__(self, book: Rulebook, tools: Mapping[str, RuledTool], deps: Any = None) -> None:
        self._book, self._tools, self._deps = book, tools, deps
        self._functions = {each.id: each for rule in book.rules for each in rule.functions}
        self._hints: dict[str, dict[str, Any]] = {}

    def with_tool(self, tool: RuledTool) -> "Evaluator":
        """For a sub-agent's call, whose tool may share its name with another of the tree."""
        other = copy.copy(self)
        other._tools = {**self._tools, tool.spec.name: tool}
        return other

    def is_quick(self, questions: Sequence[Question]) -> bool:
        """Whether the functions surely end at once, so that `answer` may be called on a loop."""
        return all(getattr(self._functions.get(q.function), "quick", True) for q in questions)

    def answer(self, call: Attempt, questions: Sequence[Question], now: int) -> list[Finding]:
        """Call the functions here, with no limit on time."""
        begun = self._begin(call, questions, now)
        return [each if isinstance(each, Finding) else _run_to_end(each) for each in begun]

    async def answer_within(
        self, seconds: float, call: Attempt, questions: Sequence[Question], now: int
    ) -> list[Finding]:
        """Sync functions run on a thread, so that one which hangs holds up nothing else."""
        begun: list[Finding | Awaitable[Finding]] = []
        findings: dict[str, Finding] = {}
        try:
            async with asyncio.timeout(seconds):
                await in_thread(lambda: self._begin(call, questions, now, begun))
                for each in begun:
                    finding = each if isinstance(each, Finding) else await each
                    findings[finding.function] = finding
        except TimeoutError:
            findings |= {each.function: each for each in list(begun) if isinstance(each, Finding)}
            late = next(each.function for each in questions if each.function not in findings)
            _log.error("the %s gave no answer in %g s, so the call is refused", late, seconds)
        finally:
            for each in list(begun):
                if inspect.iscoroutine(each):
                    each.close()
        late = f"The rule could not be checked: its function gave no answer in {seconds:g} s."
        return [
            findings.get(q.function) or Finding(q.function, "fault", text=late) for q in questions
        ]

    def as_read_now(self, call: Attempt, is_received: bool) -> Attempt:
        """A stored call, with the keys that its tool would make of it now."""
        if (tool := self._tools.get(call.name)) is None:
            return call
        arguments = None
        if not is_received:
            with contextlib.suppress(Exception):  # It may no longer take such arguments.
                arguments = plain(tool.received(plain(call.arguments)))
        if arguments is None:
            keys = {name for _, _, names in self._book.columns(call.name) for name in names}
            _, arguments = reread(tool, call, call.arguments if ANY in keys else keys)
        if arguments == call.arguments:
            return call
        arguments = without_less(self._book.rules, call.arguments, arguments)
        written = call.arguments if call.written is None else call.written
        return replace(call, arguments=arguments, written=written)

    def measured(self, call: Attempt, memory: Memory, now: int) -> Attempt:
        """A stored call, with the amounts that it lacks because it was made before these rules."""
        judge, rules = Judge(self._book, memory, now), self._book.rules
        asked = [
            judge.question(rule.amount_by, call)
            for rule in rules
            if rule.amount_by
            and rule.amount_by.digest not in call.amounts
            and rule.column(call.name) is not None
        ]
        if not (questions := [each for each in asked if isinstance(each, Question)]):
            return call
        amounts = amounts_in(self._book, self.answer(call, questions, now))
        return replace(call, amounts=call.amounts | amounts)

    def with_lacks(self, call: Attempt) -> Attempt:
        tool = self._tools.get(call.name)
        required = tool.spec.parameters.get("required", ()) if tool else ()
        lacks = tuple([name for name in required if name not in call.arguments])
        return replace(call, lacks=lacks) if lacks else call

    def arguments(self, tool: str, written: dict[str, Any]) -> dict[str, Any]:
        """The Python values that a tool receives for these arguments."""
        if (known := self._tools.get(tool)) is None:
            return copy.deepcopy(written)
        try:
            return (known.values or known.received)(written)
        except Exception as error:
            raise _UnreadableError(f"the arguments of a call to {tool} are invalid") from error

    def result(self, mark: Mark, hint: Any) -> Any:
        if mark.lost:
            raise _UnreadableError(f"the result of {mark.tool} {wording.TOO_LARGE}")
        if hint is None:
            hint = known.returns if (known := self._tools.get(mark.tool)) else Any
        if mark.result is None or hint is str:
            return mark.result
        try:
            data = msgspec.json.decode(mark.result)
        except (ValueError, RecursionError):
            data = mark.result
        # A tool's text is never quoted, so a text that happens to parse may still be a text.
        if str in members_of(hint) and not isinstance(data, dict | list | None):
            return _converted(data, hint, mark.tool, fallback=mark.result)
        return _converted(data, hint, mark.tool)

    def _begin(
        self,
        call: Attempt,
        questions: Sequence[Question],
        now: int,
        begun: list[Finding | Awaitable[Finding]] | None = None,
    ) -> list[Finding | Awaitable[Finding]]:
        begun = [] if begun is None else begun
        shared: dict[Any, Any] = {}
        for question in questions:
            function = self._functions.get(question.function)
            if function is None or function.run is None:
                text = "The rule could not be checked: this worker has other rules."
                begun.append(Finding(question.function, "fault", text=text))
                continue
            values: dict[str, Any] = {}
            try:
                # A function that only computes cannot change a value, so such ones share them.
                cache = shared if function.quick else {}
                values = self._values(function, call, question, now, cache)
                value = function.run(**values)
            except (Exception, SystemExit) as error:
                begun.append(_fault(function, error, values))
                continue
            is_async = type(value) is not bool and inspect.isawaitable(value)
            begun.append((_awaited if is_async else _finding)(function, value, values))
        return begun

    def _values(
        self, function: Function, call: Attempt, question: Question, now: int, cache: dict[Any, Any]
    ) -> dict[str, Any]:
        values, facts, hints = {}, iter(question.facts), self._hints_of(function)
        for each in function.parameters:
            name, fact, hint = each.name, each.fact, hints.get(each.name)
            if fact is None:
                if "arguments" not in cache:
                    cache["arguments"] = self._received(call)
                if name in (arguments := cache["arguments"]):
                    if each.optional and not self._declares(call.name, name):
                        # The default is then a constant, which the model must not replace.
                        raise _UnreadableError(f"the tool has no argument `{name}`: leave it out")
                    values[name] = _as_annotated(arguments[name], call, name, hint)
                elif not each.optional:
                    raise _UnreadableError(f"the call has no argument `{name}`")
                continue
            marks = next(facts)
            match fact.kind:
                case "latest":
                    if (key := (marks[0].id, id(hint))) not in cache:
                        cache[key] = self.result(marks[0], hint)
                    values[name] = cache[key]
                case "history":
                    values[name] = [PastCall(mark, self) for mark in marks]
                case "said":
                    values[name] = [mark.result for mark in marks]
                case "label":
                    values[name] = self._book.labels[fact.name]
                case "now":
                    values[name] = to_datetime(now)
                case "deps":
                    values[name] = self._deps
        return values

    def _declares(self, tool: str, argument: str) -> bool:
        known = self._tools.get(tool)
        return known is None or argument in known.spec.parameters.get("properties", ())

    def _received(self, call: Attempt) -> dict[str, Any]:
        if call.written is None or (tool := self._tools.get(call.name)) is None:
            return self.arguments(call.name, call.arguments)
        if (source := source_for(tool, call.written, call.arguments)) is None:
            raise _UnreadableError("the call's arguments have changed since they were checked")
        return self.arguments(call.name, source)

    def _hints_of(self, function: Function) -> dict[str, Any]:
        if (hints := self._hints.get(function.id)) is None:
            hints = self._hints[function.id] = hints_of(function)
        return hints


def source_for(
    tool: RuledTool, written: dict[str, Any], received: dict[str, Any]
) -> dict[str, Any] | None:
    """Arguments from which the tool receives exactly `received`, if there are any.

    They are the written ones, unless a default or a validator gives another value each time.
    """
    for source in (written, written | {k: v for k, v in received.items() if k not in written}):
        if _receives(tool, source, received):
            return source
    return received if _receives(tool, received, received) else None


def hints_of(function: Function) -> dict[str, Any]:
    """The annotations of the function's parameters, as far as they can be resolved."""
    assert function.run is not None
    written = {n: p.annotation for n, p in inspect.signature(function.run).parameters.items()}
    scope = getattr(inspect.unwrap(function.run), "__globals__", {})
    hints: dict[str, Any] = {}
    for name, hint in written.items():
        if hint is not inspect.Parameter.empty and hint is not Any:
            holder = type("Holder", (), {"__annotations__": {name: hint}})
            try:
                hints |= get_type_hints(holder, scope, include_extras=True)
            except NameError:  # It is imported only for type checking.
                continue
    return hints


def _receives(tool: RuledTool, source: dict[str, Any], received: dict[str, Any]) -> bool:
    try:
        return bool(plain(tool.received(plain(source))) == received)
    except Exception:
        return False


def _converted(data: Any, hint: Any, tool: str, fallback: str | None = None) -> Any:
    try:
        return reader_for(hint)(data)
    except ValueError as error:
        if fallback is not None:
            return fallback
        problem = clip(str(error), _SHOWN_CHARS)
        raise _UnreadableError(f"the result of {tool} is not of its type ({problem})") from None


def _as_annotated(value: Any, call: Attempt, name: str, hint: Any) -> Any:
    if hint is None or type(value) is hint or name not in call.arguments:
        return value
    try:
        return reader_for(hint)(call.arguments[name])
    except ValueError as error:
        problem = clip(str(error), _SHOWN_CHARS)
        raise _UnreadableError(f"`{name}` is not of the rule's type ({problem})") from None


def _finding(function: Function, value: Any, values: dict[str, Any]) -> Finding:
    if function.gives != "condition":
        if not isinstance(value, str) and (number := exact(value)) is not None:
            return Finding(function.id, number=number)
    elif value is True:
        return Finding(function.id)
    elif value is False or isinstance(value, str):
        text = clip(mend(value or ""), _TOLD_CHARS)
        return Finding(function.id, "forbidden", text=text, values=_shown(function, values))
    wanted = "True, False or a text" if function.gives == "condition" else "a finite number"
    problem = f"its {function.gives} returned {type(value).__name__}, and not {wanted}"
    return _fault(function, _UnreadableError(problem), values)


async def _awaited(function: Function, value: Awaitable[Any], values: dict[str, Any]) -> Finding:
    try:
        return _finding(function, await value, values)
    except (Exception, SystemExit) as error:
        return _fault(function, error, values)


def _run_to_end(pending: Any) -> Any:
    """Run a coroutine to its end on a loop of its own."""
    if loops.running_loop():
        return loops.run_in_thread(pending, interrupt=lambda: None)
    return loops.run_blocking(pending)


def _fault(function: Function, error: BaseException, values: dict[str, Any]) -> Finding:
    """An exception's text is for the log alone, as it was not written for the model."""
    ours = isinstance(error, _UnreadableError)
    problem = str(error) if ours else f"its {function.gives} raised {type(error).__name__}"
    _log.error("the %s failed: %s", function.id, problem, exc_info=None if ours else error)
    text = f"The rule could not be checked: {problem}."
    return Finding(function.id, "fault", text=text, values=_shown(function, values))


def _shown(function: Function, values: dict[str, Any]) -> dict[str, str]:
    hidden = {each.name for each in function.parameters if each.fact and each.fact.kind == "deps"}
    return {name: mend(_short(value)) for name, value in values.items() if name not in hidden}


_shortener = reprlib.Repr()
_shortener.maxstring = _shortener.maxother = _SHOWN_CHARS
_shortener.maxdict, _shortener.maxlevel = 20, 3


def _short(value: Any) -> str:
    return value.isoformat() if isinstance(value, datetime) else _shortener.repr(value)[:1000]
