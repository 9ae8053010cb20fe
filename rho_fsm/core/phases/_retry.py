"""Whether a failed model call is tried again: when, and on which model."""

from typing import get_args

from rho_fsm.base.replace import replace
from rho_fsm.core._draft import Draft
from rho_fsm.core._state import Failure
from rho_fsm.core.effects import Wait
from rho_fsm.core.phases import _reply, _run
from rho_fsm.events import ModelChange, Retry
from rho_fsm.formats.records import Fragile
from rho_fsm.policy import Policy


def can_retry(draft: Draft) -> bool:
    """The model call failed in a way that may pass, and a retry or the fallback is left."""
    failure = draft.turn.failure
    if failure is None or _run.must_halt(draft):
        return False
    if wait_before_retry(draft.setup.policy, failure, draft.turn.retries) is not None:
        return True
    if _left_to_give_up(draft, failure):
        return True
    unused_fallback = draft.setup.fallback is not None and draft.run.fallback == "unused"
    return unused_fallback and failure.kind in ("transient", "quota")


def _left_to_give_up(draft: Draft, failure: Failure) -> list[Fragile]:
    """If the provider refused the request itself, the history may be why, whatever its words."""
    if failure.kind != "fatal" or failure.status not in (200, 400, 422):
        return []
    left = draft.outline.fragile.difference(draft.turn.without)
    if failure.status == 200:  # The form was accepted, and the model refused what it says.
        left &= {"failed_messages"}
    return [each for each in get_args(Fragile) if each in left]


def wait_before_retry(policy: Policy, failure: Failure, retries: int) -> float | None:
    """Seconds to wait before retrying on the same model, or None if it must not be retried."""
    if failure.kind != "transient" or retries >= policy.max_retries:
        return None
    if failure.retry_after is not None:
        return failure.retry_after if failure.retry_after <= policy.max_retry_wait else None
    backoff = min(policy.retry_base * 2.0 ** min(retries, 64), policy.max_retry_wait)
    return backoff * (1 - failure.jitter / 4)


def schedule(draft: Draft) -> None:
    policy, failure = draft.setup.policy, draft.turn.failure
    assert failure is not None
    _reply.discard(draft)
    wait, left = (
        wait_before_retry(policy, failure, draft.turn.retries),
        _left_to_give_up(draft, failure),
    )
    if left:
        wait, draft.turn = 0.0, replace(draft.turn, without=(*draft.turn.without, left[0]))
    attempt = 1 if wait is None else draft.turn.retries + 1
    most = max(policy.max_retries, 1)  # A fallback counts as a retry even where none is allowed.
    draft.emit(
        Retry(
            attempt, max(most, attempt + len(left) - 1), round((wait or 0) * 1000), failure.message
        )
    )
    if wait is None:
        draft.run = replace(draft.run, fallback="active")
        draft.emit(ModelChange(draft.model.name))
    draft.turn = replace(draft.turn, retries=attempt, failure=None)
    draft.wait_for(Wait(draft.effect_id(), wait or 0.0))
