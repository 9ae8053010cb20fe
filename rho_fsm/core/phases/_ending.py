"""Giving the model another turn when a typed result is missing or invalid, or a rule is unmet."""

from rho_fsm.base.replace import replace
from rho_fsm.core._draft import Draft
from rho_fsm.core.calls import _results
from rho_fsm.core.calls._call_state import CallState
from rho_fsm.core.calls._ruling import memory_now
from rho_fsm.core.phases import _reply
from rho_fsm.events import Error
from rho_fsm.formats import records
from rho_fsm.outcomes import Objection
from rho_fsm.rules import wording
from rho_fsm.rules.engine import Ending

MAX_CORRECTIONS = 3
MAX_REMINDERS = 3


def goes_last(draft: Draft, call: CallState) -> bool:
    """Whether the call is a typed result that has to wait for the other calls of its reply."""
    waits = draft.behaviour.typed_result_goes_last or bool(draft.setup.rules)
    return waits and call.call.name == draft.setup.output_tool


def refusal_of_result(draft: Draft, call: CallState, others: list[CallState]) -> CallState | None:
    """The typed result's call, ended, if the result is not accepted beside these calls."""
    failed = [c.call.name for c in others if c.outcome != "took_effect" or _is_error(c)]
    if failed:
        why = (
            f"This result was not accepted, because the call to {failed[0]} in the same reply did "
            "not succeed. Read what happened, and give the result again."
        )
        return _results.refuse(draft, call, why, "invalid")
    book = draft.setup.rulebook
    memory = book.started(memory_now(draft), call.attempt)
    if debts := list(book.debts(book.ended(memory, call.call.id, Ending("took_effect")))):
        objection = Objection(debts[0][0].name, wording.reminder(debts))
        why = f"This result was not accepted. {objection.text}"
        return _results.refuse(draft, call, why, "refused", objection)
    return None


def send_back_if_unfinished(draft: Draft, would_be_done: bool) -> None:
    """At a turn's end, give the model another turn if the run may not be done yet."""
    tool, calls = draft.setup.output_tool, draft.turn.calls if draft.turn.results else ()
    tries = [call for call in calls if call.call.name == tool]
    refused_by_rule = any(call.cause == "refused" for call in tries)
    if (refused_by_rule or not draft.run.needs_reply) and _remind(draft, told=refused_by_rule):
        return
    invalid = bool(tries) and all(map(_is_error, tries))
    # Another tool can end a run too, but not round a rule about the result.
    is_ruled = draft.behaviour.states_facts and any(tool in r.tools for r in draft.setup.rules)
    without_result = not tries and (_reply.no_calls(draft) or is_ruled)
    if tool and invalid:
        _correct(draft, tool, _text_of(draft, tries[-1]))
    elif tool and would_be_done and without_result and not draft.setup.takes_prose:
        _correct(draft, tool, None)


def _remind(draft: Draft, told: bool) -> bool:
    """Return whether any rule is unsatisfied. If so, remind the model, or fail at the limit.

    `told` means that the refusal of a typed result already contained the reminder.
    """
    if not (debts := list(draft.setup.rulebook.debts(draft.outline.memory))):
        return False
    if draft.behaviour.states_facts:
        draft.record(records.Owed(tuple(dict.fromkeys(rule.name for rule, _ in debts))))
    if draft.run.reminders == MAX_REMINDERS:
        name = debts[0][0].name
        _fail(draft, f'the rule "{name}" was not satisfied after {MAX_REMINDERS} reminders')
        return True
    draft.run = replace(draft.run, reminders=draft.run.reminders + 1, needs_reply=True)
    if not told:
        draft.defer_notice(wording.reminder(debts))
    return True


def _correct(draft: Draft, tool: str, problem: str | None) -> None:
    """Ask again for the typed result. `problem` is None if the model answered in plain text."""
    if draft.run.corrections == MAX_CORRECTIONS:
        last = "it answered in plain text" if problem is None else problem
        _fail(draft, f"the model gave no valid result after {MAX_CORRECTIONS} corrections: {last}")
        return
    draft.run = replace(draft.run, corrections=draft.run.corrections + 1, needs_reply=True)
    if problem is None:
        draft.defer_notice(f"Give your answer by calling the tool `{tool}`, not in plain text.")


def _fail(draft: Draft, error: str) -> None:
    draft.run = replace(draft.run, error=error)
    draft.emit(Error(error))


def _is_error(call: CallState) -> bool:
    return call.answer is not None and call.answer.message.is_error


def _text_of(draft: Draft, call: CallState) -> str:
    return draft.turn.results[draft.turn.calls.index(call)].message.text
