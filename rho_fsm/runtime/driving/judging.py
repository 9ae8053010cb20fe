"""Carrying out `Evaluate`, `Reserve` and `Settle`."""

from rho_fsm.core import effects, inputs
from rho_fsm.rules.evaluator import Evaluator
from rho_fsm.runtime.driving.adapters import Adapters
from rho_fsm.runtime.driving.gates import ReadLog


def evaluate_at_once(adapters: Adapters, effect: effects.Evaluate) -> inputs.Evaluated | None:
    """None if a function may take long."""
    evaluator = _evaluator(adapters, effect)
    if not evaluator.is_quick(effect.questions):
        return None
    findings = evaluator.answer(effect.call, effect.questions, effect.now)
    return inputs.Evaluated(effect.id, tuple(findings))


async def evaluate(adapters: Adapters, effect: effects.Evaluate) -> inputs.Evaluated:
    findings = await _evaluator(adapters, effect).answer_within(
        adapters.policy.condition_timeout, effect.call, effect.questions, effect.now
    )
    return inputs.Evaluated(effect.id, tuple(findings))


async def judge(
    adapters: Adapters,
    session_id: str,
    effect: effects.Evaluate | effects.Reserve | effects.Settle,
    read_log: ReadLog,
) -> inputs.Outcome:
    if isinstance(effect, effects.Evaluate):
        return await evaluate(adapters, effect)
    assert adapters.gate is not None
    if isinstance(effect, effects.Reserve):
        return await adapters.gate.reserve(session_id, effect, read_log)
    await adapters.gate.settle(session_id, effect)
    return inputs.Settled(effect.id)


def _evaluator(adapters: Adapters, effect: effects.Evaluate) -> Evaluator:
    return adapters.evaluator_for(effect.toolset, effect.via, effect.call.name)
