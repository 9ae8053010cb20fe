"""Lists every move that could come next in a world."""

import functools
import itertools
from collections.abc import Iterator

from rho_fsm import core
from rho_fsm.answers import Decision, PendingCall
from rho_fsm.base.replace import replace
from rho_fsm.core import Failure, effects, inputs
from rho_fsm.entries import MessageEntry
from rho_fsm.messages import Text, ToolCall, ToolOutput, Usage
from rho_fsm.model import Reply
from rho_fsm.rules.judge import Finding, Question
from rho_fsm.verify.explorer._companion import ERROR
from rho_fsm.verify.explorer._outside import AtLedger, InChild, Tick
from rho_fsm.verify.explorer._scenario import Scenario
from rho_fsm.verify.explorer._world import CALL_ID, Crash, Move, World
from rho_fsm.verify.monitor._violation import expect

_CHILD_CALL = PendingCall("child", "child_tool")


def commands(world: World) -> Iterator[Move]:
    """The moves that can come at any time: a user's commands, and a crash."""
    scenario, left, busy = world.scenario, world.left, world.monitor.busy
    if busy:
        if scenario.stops:
            yield inputs.Stop()
        if scenario.stop_after_turn:
            yield inputs.Stop(after_turn=True)
        if scenario.early_pause or core.pending_calls(world.state):
            yield inputs.Pause()
    elif left.runs:
        yield inputs.Prompt(_sized("prompt", scenario))
        if scenario.queued_prompts and core.pending_calls(world.state):
            yield inputs.Prompt(f"prompt {left.runs}", on_pending="queue")
        yield from _resumes(world)
        if scenario.manual_compaction:
            yield inputs.Compact()
    if busy or left.runs:
        yield from _messages(world)
    yield from _notices(world)
    if left.model_changes:
        yield inputs.SetModel(scenario.model(f"other {left.model_changes}"))
    for call in core.unresolved_calls(world.state) if left.resolutions else ():
        yield from (inputs.Resolve(call.id, True), inputs.Resolve(call.id, False))
    yield from _late_results(world)
    changes = scenario.reopened_without_approvals or any(t.removed for t in scenario.explored_tools)
    reopens = changes and world.state.outline.open
    if left.crashes and left.runs and (busy or reopens):
        yield Crash()


def during_a_write(world: World, move: Move) -> Iterator[inputs.Deferred]:
    """The commands that may arrive while the entries of `move` are being written."""
    after = replace(world, left=world.left.less(move, not world.monitor.busy))
    if world.monitor.busy or isinstance(move, inputs.Opening):
        yield from itertools.islice(_messages(after), 1)
        yield from _notices(after)


def answers(world: World) -> Iterator[Move]:
    """The inputs that must come eventually: answers to effects and to pending calls."""
    for effect in world.monitor.outstanding:
        yield from _answers_to(world, effect)
    yield from answers_to_pending(world)


def answers_to_pending(world: World) -> Iterator[inputs.Input]:
    for call in core.pending_calls(world.state) if world.monitor.busy else ():
        for decision in _decisions(world.scenario, call):
            if decision.result:
                yield inputs.GiveResult(call.id, decision.result)
            elif decision.approved:
                yield inputs.Approve(call.id, decision.arguments, role=decision.role)
            else:
                yield inputs.Deny(call.id)


def asides(world: World) -> Iterator[Move]:
    """Optional moves that end no wait: progress, time, a rival, and answers that come too late."""
    policy = world.scenario.policy
    for effect in world.monitor.outstanding:
        if isinstance(effect, effects.RunTool):
            yield inputs.ToolProgress(effect.id, "some")
            if policy.max_cost and world.monitor.spent < policy.max_cost:
                yield inputs.ToolSpent(effect.id, Usage(cost=policy.max_cost / 2))
        elif isinstance(effect, effects.CallModel):
            if world.scenario.deltas and not world.state.streamed.text:
                yield inputs.ModelDelta(effect.id, "text", "o")
            if policy.stream_tool_calls:
                yield inputs.ArgumentsDelta(effect.id, 0, "tool", "{")
    for effect in world.superseded:
        is_reserve = isinstance(effect, effects.Reserve)
        yield inputs.Reserved(effect.id) if is_reserve else next(_own_answers(world, effect))
    if world.left.ticks:
        yield Tick()
    yield from world.outside.rivals_moves(world.scenario)


def _late_results(world: World) -> Iterator[inputs.GiveResult | inputs.Resume]:
    closed = world.state.outline.memory.unresolved if world.scenario.late_results else {}
    for call in (each.call for each in closed.values()):
        if (tool := world.scenario.tool(call.name)).info.external:
            for output in (result := ToolOutput(tool.result), ERROR):
                late = inputs.GiveResult(call.id, output)
                refusal = core.refusal(world.state, late)
                expect(refusal is None, "nothing-lost", f"a late result to be taken, but {refusal}")
                yield late
            if world.left.runs and not world.monitor.busy:
                yield inputs.Resume((Decision(call.id, result=result),))


def _messages(world: World) -> Iterator[inputs.Steer | inputs.FollowUp]:
    if world.left.messages:
        number = world.scenario.messages - world.left.messages + 1
        text = _sized(f"message {number}", world.scenario)
        yield from (inputs.Steer(text), inputs.FollowUp(text))


def _notices(world: World) -> Iterator[inputs.Notify]:
    if world.left.notices:
        yield inputs.Notify(f"notice {world.left.notices}")


def _resumes(world: World) -> Iterator[inputs.Resume]:
    """A `Resume` with no decision, and one for each decision on the first call that takes one."""
    state, resumes = world.state, [inputs.Resume()]
    calls = state.outline.open.calls if state.outline.open else ()
    flagged = [c for c in calls if world.scenario.tool(c.name).info.needs_approval]
    unasked = [PendingCall(call.id, call.name, call.arguments) for call in flagged]
    for call in [*core.pending_calls(state), *unasked][:1]:
        resumes += [inputs.Resume((each,)) for each in _decisions(world.scenario, call)]
    timed = (replace(resume, at=world.outside.now) for resume in resumes)
    return (resume for resume in timed if core.refusal(state, resume) is None)


def _decisions(scenario: Scenario, call: PendingCall) -> Iterator[Decision]:
    if call.needs == "result":
        yield Decision(call.id, result=ToolOutput(scenario.tool(call.name).result))
        return
    # Approvals without a needed role are tried too, and so are those after the deadline.
    roles = dict.fromkeys([None, *(rule.role for rule in scenario.rules if call.roles)])
    yield from (Decision(call.id, role=role) for role in roles)
    yield Decision(call.id, approved=False)
    if scenario.edits and call.parent is None:
        others = [each for each in scenario.tool(call.name).arguments if each != call.arguments]
        for arguments, role in itertools.product(others, call.roles or [None]):
            yield Decision(call.id, arguments=arguments, role=role)


def _answers_to(world: World, effect: effects.Effect) -> Iterator[Move]:
    ledger = world.outside.ledger
    if isinstance(effect, effects.RunTool) and (child := world.outside.child(effect.call.id)):
        ends = child.agent.answers(world.scenario.tool_failures)
        yield from [child.message] if child.message else (InChild(child.host, end) for end in ends)
    elif isinstance(effect, effects.Reserve | effects.Settle) and ledger:
        yield (answer := ledger.answer_to(effect)) or AtLedger(effect)
        # Once the ledger has settled a call, it makes no difference whether its answer arrives.
        if world.left.lost_answers and not isinstance(answer, inputs.Settled):
            yield from _own_answers(world, effect)
    else:
        yield from _own_answers(world, effect)


def _own_answers(world: World, effect: effects.Effect) -> Iterator[inputs.Outcome]:
    """The answers that need neither a sub-agent nor the ledger."""
    scenario = world.scenario
    match effect:
        case effects.CallModel():
            yield from (inputs.ModelReplied(effect.id, r) for r in _replies(world, effect))
            yield from _failures(scenario, effect.id)
        case effects.Summarize():
            for truncated in {False, scenario.truncation}:
                summary = Reply((Text("summary"),), _usages(scenario)[0], truncated)
                yield inputs.ModelReplied(effect.id, summary)
            yield from _failures(scenario, effect.id)
        case effects.CheckCall(_, call):
            tool = scenario.tool(call.name)
            now = world.outside.now
            received = call.arguments | {"time": now} if tool.dated and now else None
            yield inputs.CallChecked(effect.id, "no" if tool.blocked else None, received=received)
            if tool.info.asks_by_call:
                yield inputs.CallChecked(effect.id, needs_approval=False, received=received)
        case effects.RunTool():
            yield from _tool_outcomes(scenario, effect)
        case effects.Evaluate():
            for found in itertools.product(*(_findings(scenario, q) for q in effect.questions)):
                yield inputs.Evaluated(effect.id, found)
        case effects.Reserve():
            yield inputs.Reserved(effect.id, unavailable="the ledger gave no answer")
            if effect.request.perishable:
                yield inputs.Reserved(effect.id, again=True)
        case effects.Settle():
            yield inputs.Settled(effect.id)
        case effects.Wait() | effects.StopTools() | effects.NextTurn():
            yield inputs.TimerFired(effect.id)


def _findings(scenario: Scenario, question: Question) -> list[Finding]:
    """No function of the user's is called. Each time, it may give any of these."""
    function = question.function
    if scenario.functions[function].gives == "condition":
        found = [Finding(function), Finding(function, "forbidden")]
    else:
        found = [Finding(function, number=1), Finding(function, number=2)]
    return [*found, Finding(function, "fault")] if scenario.condition_failures else found


def _tool_outcomes(scenario: Scenario, effect: effects.RunTool) -> Iterator[inputs.Outcome]:
    tool = scenario.tool(effect.call.name)
    if scenario.typed_result or scenario.tool_failures:
        yield inputs.ToolFinished(effect.id, ERROR)
    yield inputs.ToolFinished(effect.id, ToolOutput(tool.result, terminate=tool.terminates))
    if scenario.tool_failures:
        yield inputs.ToolFinished(effect.id, ERROR, outcome="unknown")
    if tool.info.nested and not effect.given:
        yield inputs.ToolSuspended(effect.id, (), (_CHILD_CALL,))


def _replies(world: World, effect: effects.CallModel) -> Iterator[Reply]:
    scenario = world.scenario
    messages = [entry.message for entry in world.monitor.log if isinstance(entry, MessageEntry)]
    batches = sum(each.role == "assistant" and bool(each.calls) for each in messages)
    reply_id = "" if scenario.repeated_call_ids else batches
    options = [
        (tool.info.name, each) for tool in scenario.explored_tools for each in tool.arguments
    ]

    def calls(chosen: tuple[tuple[str, dict[str, object]], ...]) -> list[ToolCall]:
        return [ToolCall(f"{CALL_ID}{reply_id}#{at}", *call) for at, call in enumerate(chosen)]

    for usage in _usages(scenario):
        yield Reply((Text("ok"),), usage)
        for count in () if world.left.batches == 0 else range(1, scenario.calls + 1):
            for chosen in itertools.product(options, repeat=count):
                yield Reply(tuple(calls(chosen)), usage)
    if scenario.truncation:
        yield Reply((Text("ok"), *calls(tuple(options[:1]))), truncated=True)


def _usages(scenario: Scenario) -> list[Usage]:
    policy = scenario.policy
    output = int(policy.max_cost is not None or policy.max_tokens is not None)
    full = [Usage(policy.context_window, output)] if policy.context_window else []
    return [Usage(0, output), *full]


def _failures(scenario: Scenario, effect_id: int) -> Iterator[inputs.ModelFailed]:
    by_name = {
        "transient": Failure("transient", "busy"),
        "long_wait": Failure("transient", "busy", retry_after=scenario.policy.max_retry_wait + 1),
        "quota": Failure("quota", "no credit"),
        "fatal": Failure("fatal", "bad request"),
        "overflow": Failure("overflow", "too long"),
    }
    return (inputs.ModelFailed(effect_id, by_name[name]) for name in scenario.failures)


def _sized(text: str, scenario: Scenario) -> str:
    """If the scenario compacts, pad a message beyond what is kept, so there is something to cut."""
    policy = scenario.policy
    kept = min(policy.keep_recent_tokens, (policy.context_window or 2**60) // 4)
    return _padded(text, kept * 4 + 4) if scenario.compacts else text


_padded = functools.cache(str.ljust)
