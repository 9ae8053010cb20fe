"""Replacing the older part of the context with a summary: when, where, and what if it fails."""

from rho_fsm.base.replace import replace
from rho_fsm.core._draft import Draft
from rho_fsm.core._setup import ModelInfo
from rho_fsm.core._state import Compacting, Failure, Turn
from rho_fsm.core.calls import _window
from rho_fsm.core.effects import Summarize, Wait
from rho_fsm.core.phases import _reply, _retry, _run
from rho_fsm.entries import CompactionEntry
from rho_fsm.events import Compaction, CompactionReason, CompactionSkipped, CompactionStart
from rho_fsm.messages import AssistantMessage, Usage
from rho_fsm.model import Reply

MAX_HALVINGS = 3


def asked_by_user(draft: Draft) -> bool:
    """The program asked for a compaction."""
    return draft.turn.compaction is not None


def was_manual(draft: Draft) -> bool:
    """The compaction was asked for outside a run."""
    return _current_compaction(draft).reason == "manual"


def over_threshold(draft: Draft) -> bool:
    """The context is nearly as large as the window, and a summary would free some of it."""
    window, outline = draft.window, draft.outline
    if window is None:
        return False
    threshold = _window.compaction_threshold(draft, window)
    if draft.context_tokens <= threshold or not (cut := _find_cut(draft, "threshold")):
        return False
    if not outline.summary_tokens:
        return True
    # If the prompt and tools alone are too large, another summary each turn would gain nothing.
    share = sum(item.tokens for item in outline.items[:cut]) / draft.estimated_tokens
    freed = share * draft.context_tokens
    return draft.context_tokens - freed <= threshold or freed >= window // 4


def first_overflow(draft: Draft) -> bool:
    """The model refused the context as too long, for the first time in this turn."""
    failure = draft.turn.failure
    if failure is None or failure.kind != "overflow" or draft.turn.overflowed:
        return False
    return _run.may_call_model(draft) and _find_cut(draft, "overflow") > 0


def begin(draft: Draft) -> None:
    overflow = draft.turn.failure is not None
    job = draft.turn.compaction or Compacting("overflow" if overflow else "threshold")
    job = replace(job, cut=_find_cut(draft, job.reason))
    _reply.discard(draft)
    draft.turn = replace(draft.turn, compaction=job, failure=None, overflowed=overflow)
    draft.emit(CompactionStart(job.reason, draft.context_tokens))
    if job.cut:
        ask_for_summary(draft)
    else:
        draft.emit(CompactionSkipped("nothing_to_cut", "all of the context is recent"))


def leave(draft: Draft) -> None:
    draft.turn = Turn()


def ask_for_summary(draft: Draft) -> None:
    job, policy, model = _current_compaction(draft), draft.setup.policy, _summarizer(draft)
    if draft.capped:
        if job.reason == "manual":  # During a run, the run's end reason reports the cap instead.
            cap = "cost" if draft.budget == 0 else "token"
            draft.emit(CompactionSkipped("failed", f"the {cap} cap is reached"))
        return
    window = (draft.setup.summarizer and model.context_window) or draft.window
    if window is None and job.reason == "overflow":
        window = draft.context_tokens  # The window is unknown, but this many tokens overflowed it.
    longest = window and max(min(window // 5, _window.MAX_SUMMARY_TOKENS), 64)
    room = window and longest and max(window * 19 // 20 - longest, 256)
    draft.wait_for(
        Summarize(
            draft.effect_id(),
            draft.outline.leaf,
            model,
            draft.outline.items[job.cut].id,
            job.instructions,
            max_input_tokens=room,
            halvings=job.halvings,
            max_output_tokens=longest or policy.max_output_tokens,
            shorter=job.shorter,
        )
    )


def accept(draft: Draft, reply: Reply) -> None:
    usage = draft.spend(_reply.usage_of(draft, reply), _summarizer(draft))
    if draft.run.store_failed:
        return
    job, outline = _current_compaction(draft), draft.outline
    if not (summary := AssistantMessage(reply.content).text.strip()):
        _give_up(draft, "the model wrote an empty summary")
        return
    if reply.truncated and draft.behaviour.guards_the_window:
        if not job.shorter and not draft.capped:
            draft.turn = replace(draft.turn, compaction=replace(job, shorter=True))
            ask_for_summary(draft)
            return
        if job.reason != "overflow":
            _give_up(draft, "the summary was cut off at the limit on output")
            return
    if reply.truncated:  # Most of a summary is better than a run that cannot go on.
        summary += "\n[The summary was cut off here.]"
    first_kept_id = outline.items[job.cut].id
    entry = CompactionEntry(
        *draft.next_place(), summary, first_kept_id, draft.context_tokens, usage
    )
    draft.entries.append(entry)
    draft.outline = draft.outline.compacted(entry, job.cut)
    draft.emit(Compaction(entry, job.cut, len(outline.items) - job.cut))


def fail(draft: Draft, failure: Failure, usage: Usage) -> None:
    draft.spend(usage, _summarizer(draft))
    if draft.run.store_failed:
        return
    job = _current_compaction(draft)
    wait = _retry.wait_before_retry(draft.setup.policy, failure, job.retries)
    if wait is not None:
        draft.turn = replace(draft.turn, compaction=replace(job, retries=job.retries + 1))
        draft.wait_for(Wait(draft.effect_id(), wait))
    elif failure.kind == "overflow" and job.halvings < MAX_HALVINGS:
        draft.turn = replace(draft.turn, compaction=replace(job, halvings=job.halvings + 1))
        ask_for_summary(draft)
    else:
        _give_up(draft, failure.message)


def interrupt(draft: Draft) -> None:
    if was_manual(draft):  # A manual compaction has no `TurnEnd` to show that it is over.
        error = draft.run.error
        draft.emit(CompactionSkipped("failed" if error else "stopped", error or "it was stopped"))


def _give_up(draft: Draft, why: str) -> None:
    reason = _current_compaction(draft).reason
    optional = reason == "threshold" and draft.setup.policy.on_compaction_failure == "skip"
    if optional or reason == "manual":
        draft.emit(CompactionSkipped("failed", why))
    else:
        error = f"compaction failed: {why}"
        draft.run = replace(draft.run, error=error)
        draft.add_notice(error)


def _find_cut(draft: Draft, reason: CompactionReason) -> int:
    """The index of the first item to keep.

    A group is a message and any tool results that answer it. The cut keeps as many whole groups as
    fit, and always at least one.
    """
    keep, items = draft.setup.policy.keep_recent_tokens, draft.outline.items
    if draft.window is not None:
        keep = min(keep, draft.window // 4)
    if reason == "overflow":
        keep = min(keep, draft.outline.item_tokens // 2)
    cut, tokens = None, 0
    for index in reversed(range(len(items))):
        tokens += items[index].tokens
        if tokens > keep and cut is not None:
            break
        if items[index].opens_group:
            cut = index
    return cut or 0


def _current_compaction(draft: Draft) -> Compacting:
    assert draft.turn.compaction is not None
    return draft.turn.compaction


def _summarizer(draft: Draft) -> ModelInfo:
    return draft.setup.summarizer or draft.model
