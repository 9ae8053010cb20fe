"""Giving the model another turn when a typed result is missing or invalid, or a rule is unmet."""

from rho_fsm.base.replace import replace
from rho_fsm.core import _rule_texts
from rho_fsm.core._draft import Draft
from rho_fsm.core.calls._call_state import Call
from rho_fsm.core.calls._judge import memory_in_batch
from rho_fsm.core.phases import _reply
from rho_fsm.events import Error
from rho_fsm.messages import ToolResultMessage

MAX_CORRECTIONS = 3
MAX_REMINDERS = 3


def goes_last(draft: Draft, call: Call) -> bool:
    """Whether the call is a typed result that has to wait for the other calls of its reply."""
    waits = draft.behaviour.typed_result_goes_last or bool(draft.setup.rules)
    return waits and call.call.name == draft.setup.output_tool


def objection_to_result(
    draft: Draft, call: Call, others: list[Call]
) -> tuple[str, str | None] | None:
    """Why a typed result is not accepted beside these calls, and the rule that says so, if any."""
    failed = [c.call.name for c in others if c.outcome != "happened" or _is_error(c)]
    if failed:
        return (
            f"This result was not accepted, because the call to {failed[0]} in the same reply did "
            "not succeed. Read what happened, and give the result again."
        ), None
    rules = draft.setup.rules
    memory = memory_in_batch(draft, others).after(rules, call.as_received, "happened")
    if debts := list(memory.debts(rules)):
        return f"This result was not accepted. {_rule_texts.reminder(debts)}", debts[0][0].name
    return None


def send_back_if_unfinished(draft: Draft, would_be_done: bool) -> None:
    """At a turn's end, give the model another turn if the run may not be done yet."""
    results = [entry.message for entry in draft.turn.results]
    tool = draft.setup.output_tool
    tries = [r for r in results if isinstance(r, ToolResultMessage) and r.name == tool]
    refused_by_rule = any(r.is_error and _names_a_rule(r.details) for r in tries)
    if (refused_by_rule or not draft.run.needs_reply) and _remind(draft, told=refused_by_rule):
        return
    invalid = bool(tries) and all(result.is_error for result in tries)
    plain_text = would_be_done and _reply.no_calls(draft) and not draft.setup.takes_prose
    if tool and (invalid or plain_text):
        _correct(draft, tool, tries[-1].text if invalid else None)


def _remind(draft: Draft, told: bool) -> bool:
    """Return whether any rule is unsatisfied. If so, remind the model, or fail at the limit.

    `told` means that the refusal of a typed result already contained the reminder.
    """
    if not (debts := list(draft.outline.memory.debts(draft.setup.rules))):
        return False
    if draft.run.reminders == MAX_REMINDERS:
        name = debts[0][0].name
        _fail(draft, f'the rule "{name}" was not satisfied after {MAX_REMINDERS} reminders')
        return True
    draft.run = replace(draft.run, reminders=draft.run.reminders + 1, needs_reply=True)
    if not told:
        draft.defer_notice(_rule_texts.reminder(debts))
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


def _is_error(call: Call) -> bool:
    return call.answer is not None and call.answer.message.is_error


def _names_a_rule(details: object) -> bool:
    return isinstance(details, dict) and "rule" in details
