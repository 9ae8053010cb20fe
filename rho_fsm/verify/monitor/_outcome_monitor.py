"""Checks `outcomes-true`: what is stored and told about a call is what the driver reported."""

from collections.abc import Sequence
from typing import NamedTuple

from rho_fsm.answers import Decision
from rho_fsm.core import effects, inputs
from rho_fsm.formats import records
from rho_fsm.messages import ToolOutput, ToolResultMessage
from rho_fsm.outcomes import STARTED, Outcome
from rho_fsm.verify.monitor._history import History, Past
from rho_fsm.verify.monitor._violation import expect


class Report(NamedTuple):
    """How a call ended, by the word of a driver, a sub-agent or the outside."""

    call_id: str
    outcome: Outcome
    ran: bool = True


def outcome_of(output: ToolOutput) -> Outcome:
    return "no_effect" if output.is_error else "took_effect"


def report_in(
    input: inputs.Input, effect: effects.Effect | None, history: History
) -> Report | None:
    if not isinstance(effect, effects.RunTool):
        return None
    call_id, past = effect.call.id, history.find(effect.call.id)
    match input:
        case inputs.ChildEnded(message=message) if message.outcome:
            return Report(f"{call_id}/{input.call.id}", message.outcome, message.cause in STARTED)
        case inputs.ToolFinished(output=output):
            report = Report(call_id, input.outcome or outcome_of(output))
        case inputs.NotStarted() if not effect.given:
            report = Report(call_id, "no_effect", ran=False)
        case _:
            return None
    # That this attempt had no effect says nothing about the one before it.
    if past and past.restarted and report.outcome == "no_effect":
        return Report(call_id, "unknown")
    return report


def expect_true(
    message: ToolResultMessage, past: Past | None, report: Report | None, read_only: bool
) -> None:
    """`past` is the call as the log had it before this result."""
    if past and past.stated:
        known = Report(past.id, past.stated, past.ran)
    elif report:
        known = report
    else:
        known = Report(message.call_id, past.outcome if past else "no_effect", past is not None)
    harmless = read_only and (known.outcome, message.outcome) == ("unknown", "no_effect")
    expected = f"call {message.call_id!r} to end as {known.outcome}, not {message.outcome}"
    expect(message.outcome == known.outcome or harmless, "outcomes-true", expected)
    expected = f"the cause {message.cause!r} to say whether call {message.call_id!r} ran"
    expect((message.cause in STARTED) == known.ran, "outcomes-true", expected)


def expect_resolved(
    stored: Sequence[records.Resolved], input: inputs.Input, results: Sequence[Decision]
) -> None:
    """Each stored resolution is the host's word, and each late result in `results` is stored."""
    said = {each.call_id: outcome_of(each.result) for each in results if each.result}
    if isinstance(input, inputs.Resolve):
        said = {input.call_id: "took_effect" if input.happened else "no_effect"}
    kept = {each.call_id: each.outcome for each in stored}
    expect(kept == said, "outcomes-true", f"the resolutions {said} to be stored, not {kept}")
    whole = not results or all(each.message for each in stored)
    expect(whole, "outcomes-true", "a late result to be stored with its resolution")
