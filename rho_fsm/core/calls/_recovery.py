"""Picking a reply's calls up where the log left them."""

from collections.abc import Sequence

from attrs import evolve

from rho_fsm.answers import Decision
from rho_fsm.base.replace import replace
from rho_fsm.core._draft import Draft
from rho_fsm.core.calls import _calls, _guests
from rho_fsm.core.calls._call_state import CallState
from rho_fsm.core.log._open_calls import OpenCalls
from rho_fsm.events import MessageEnd, MessageStart
from rho_fsm.messages import AssistantMessage


def recover(draft: Draft) -> list[CallState]:
    """Emit the log's last reply again, and rebuild the state of its calls."""
    open, again = draft.outline.open, draft.behaviour.states_facts
    assert open is not None and isinstance(open.entry.message, AssistantMessage)
    reply = open.entry.message
    draft.emit(MessageStart(evolve(open.entry, message=evolve(reply, content=())), again))
    draft.emit(MessageEnd(open.entry, again))
    draft.turn = replace(draft.turn, reply=open.entry, guests=_guests.recovered(open))
    # The log has the approvals and denials, with what each one covers.
    exact = draft.behaviour.exact_approvals
    calls = recovered_calls(open, [d for d in draft.run.decisions if d.result or not exact])
    # Our replies have the hash. Another program stores no starts, so it may have run any call.
    if draft.behaviour.tracks_doubt and draft.setup.toolset.prompt_hash and not reply.prompt_hash:
        calls = [
            c if c.answer else replace(c, started_before=True, outcome="unknown") for c in calls
        ]
    return [_as_it_started(draft, open, call) if call.started_before else call for call in calls]


def recovered_calls(open: OpenCalls, given: Sequence[Decision] = ()) -> list[CallState]:
    """The calls as the log left them, with its decisions and those that are `given` now."""
    answers = {answer.message.call_id: answer for answer in open.answers}
    decided = {(each.call_id, each.answers): each for each in (*open.decisions.values(), *given)}
    started, calls = set(open.started), []
    for call in open.calls:
        own = [each for each in open.requests if (each.parent or each.id) == call.id]
        is_suspended = call.id in open.suspended
        # If the call itself needed approval, that approval was used when the call started.
        if is_suspended:
            requests = [each for each in own if each.parent or each.needs == "result"]
        else:
            requests = [] if call.id in started else own
        decision, answer = decided.get((call.id, "approval")), answers.get(call.id)
        passed = [decided.get((request.id, request.needs)) for request in requests]
        ending = open.ending_of(answer.message) if answer else (open.outcomes.get(call.id), None)
        calls.append(
            CallState(
                open.edited(call),
                started_before=call.id in started,
                answer=answer,
                recorded=answer is not None,
                needs_approval=any(each.parent is None for each in own),
                decision=decision,
                requests=tuple([each for each in requests if is_suspended or not decision]),
                given=tuple([each for each in passed if each and is_suspended]),
                outcome=ending[0],
                cause=ending[1],
            )
        )
    return calls


def _as_it_started(draft: Draft, open: OpenCalls, call: CallState) -> CallState:
    running = draft.outline.memory.running.get(call.call.id)
    received = running.arguments if running else open.received.get(call.call.id)
    return _calls.with_received(draft, call, received)
