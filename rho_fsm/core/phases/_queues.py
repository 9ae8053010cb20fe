"""What waits for a turn: the prompt, steering, follow-ups, notices and changes of setup.

A queued message that has been stored is in `outline.queued`, and outlives the process. `Queues`
holds the rest: the run's prompt, and whatever could not be stored. A queue is always emptied all at
once.
"""

from rho_fsm.base.replace import replace
from rho_fsm.core._draft import Draft
from rho_fsm.core._state import Queues
from rho_fsm.core.log._outline import Untold
from rho_fsm.entries import EffortChangeEntry, MessageEntry, ModelChangeEntry, NoticeEntry
from rho_fsm.events import ModelChange, Queue
from rho_fsm.formats import records
from rho_fsm.formats.records import QueueName
from rho_fsm.messages import Text, UserMessage


def has_stored_messages(draft: Draft) -> bool:
    queued = draft.outline.queued
    return bool(queued.steering or queued.follow_up or queued.prompt)


def add_message(draft: Draft, queue: QueueName, text: str) -> None:
    """Queue a steering message or a follow-up for the run, or the compaction, under way."""
    before = _queue_event(draft)
    if _can_store(draft):
        draft.record(records.Queued(queue, text))
        draft.run = replace(draft.run, has_messages=True)
    elif queue == "steering":
        draft.queues = replace(draft.queues, steering=(*draft.queues.steering, text))
    else:
        draft.queues = replace(draft.queues, follow_up=(*draft.queues.follow_up, text))
    _emit_if_changed(draft, before)


def add_notice(draft: Draft, text: str) -> None:
    if draft.phase != "idle" and _can_store(draft):
        draft.record(records.Queued("notice", text))
    else:
        draft.defer_notice(text)


def hold_prompt(draft: Draft) -> None:
    """Store the prompt as queued. It is delivered once the pending calls are answered."""
    if not draft.run.store_failed:
        draft.record(records.Queued("prompt", message=_prompt(draft.queues)))
        draft.queues = replace(draft.queues, prompt=None, images=(), files=())


def take_up_left_overs(draft: Draft) -> None:
    """Tell a new run's subscribers of the messages that an earlier run left in the log."""
    if draft.queues.notices and _can_store(draft):  # A failed store left them in memory.
        notices, draft.queues = draft.queues.notices, replace(draft.queues, notices=())
        for text in notices:
            draft.record(records.Queued("notice", text))
    if not draft.run.has_messages and not draft.queues.steering and not draft.queues.follow_up:
        _emit_if_changed(draft, Queue([], []))
    stored = draft.outline.queued
    if draft.queues.prompt is not None and (stored.steering or stored.follow_up):
        draft.queues = replace(draft.queues, left_over=True)


def deliver_deferred(draft: Draft) -> None:
    """Apply a change of setup and add the notices. Both keep waiting if the store has failed."""
    queues, stored = draft.queues, draft.outline.queued.notice
    if draft.run.store_failed:
        return
    for untold in draft.outline.untold:
        _tell(draft, untold)
    if not (queues.setup or queues.notices or stored):
        return
    draft.queues = replace(queues, setup=None, notices=())
    old, new = draft.setup, queues.setup or draft.setup
    draft.setup = new
    if new.model.name != old.model.name:
        draft.store(ModelChangeEntry(*draft.next_place(), new.model.provider, new.model.id))
        draft.emit(ModelChange(new.model.name))
        if draft.run.fallback == "active":
            draft.run = replace(draft.run, fallback="spent")
    if new.effort != old.effort:
        draft.store(EffortChangeEntry(*draft.next_place(), new.effort))
    _drain(draft, "notice")
    for text in (*stored, *queues.notices):
        draft.add_notice(text)


def deliver_messages(draft: Draft) -> None:
    """Add prompts and steering or, if the model would have nothing to answer, the follow-ups."""
    queues, held = draft.queues, draft.outline.queued.prompt
    urgent = queues.prompt is not None or held or queues.steering or draft.outline.queued.steering
    if draft.run.needs_reply and not urgent:
        return
    before = _queue_event(draft)
    if urgent:
        prompt = [] if queues.prompt is None else [_prompt(queues)]
        if queues.left_over:
            messages = [*held, *_as_messages(before.steering + before.follow_up), *prompt]
            _drain(draft, "follow_up")
        else:
            messages = [*held, *prompt, *_as_messages(before.steering)]
        draft.queues = Queues(
            follow_up=queues.follow_up, notices=queues.notices, setup=queues.setup
        )
        _drain(draft, "prompt", "steering")
    else:
        messages = _as_messages(before.follow_up)
        draft.queues = replace(queues, follow_up=())
        _drain(draft, "follow_up")
    _emit_if_changed(draft, before)
    for message in messages:
        draft.store(entry := MessageEntry(*draft.next_place(), message))
        draft.announce(entry)
    draft.run = replace(draft.run, needs_reply=True)


def keep_unsent(draft: Draft) -> None:
    """Make notices of the undelivered messages, in the write that empties their queues."""
    if _can_store(draft):
        prompt, draft.queues = draft.queues.prompt, replace(draft.queues, prompt=None)
        for text in take_unsent(draft):
            draft.defer_notice(text)
        draft.queues = replace(draft.queues, prompt=prompt)  # It was never stored, so it goes back.


def take_unsent(draft: Draft) -> list[str]:
    """Remove and return the undelivered messages. After a failed write, stored ones stay queued."""
    queues, queued, before = draft.queues, draft.outline.queued, _queue_event(draft)
    draft.queues = Queues(notices=queues.notices, setup=queues.setup)
    if draft.run.store_failed:
        unsent = queues.messages
    else:
        paused = draft.outline.open is not None  # In a paused session, held prompts stay queued.
        held = [] if paused else [message.text for message in queued.prompt]
        prompt = [] if queues.prompt is None else [queues.prompt]
        unsent = [*held, *prompt, *before.steering, *before.follow_up]
        _drain(draft, "steering", "follow_up")
        if held:
            _drain(draft, "prompt")
    _emit_if_changed(draft, before)
    return unsent


def _tell(draft: Draft, untold: Untold) -> None:
    record, late = untold.record, untold.record.message
    what = "took effect" if record.outcome == "took_effect" else "did not take effect"
    text = (
        f"The earlier call to {untold.tool} ({record.call_id}), whose outcome was unknown, {what}."
    )
    content = (Text(f"{text} Its result:\n"), *late.content) if late else (Text(text),)
    details = records.write(record)
    draft.store(
        entry := NoticeEntry(*draft.next_place(), content, records.RESOLVED_NOTICE, details)
    )
    draft.announce(entry)


def _can_store(draft: Draft) -> bool:
    return draft.behaviour.logs_what_waits and not draft.run.store_failed


def _as_messages(texts: list[str]) -> list[UserMessage]:
    return [UserMessage((Text(text),)) for text in texts]


def _prompt(queues: Queues) -> UserMessage:
    return UserMessage((Text(queues.prompt or ""), *queues.images, *queues.files))


def _drain(draft: Draft, *names: QueueName) -> None:
    for name in names:
        if getattr(draft.outline.queued, name):
            draft.record(records.Dequeued(name))


def _queue_event(draft: Draft) -> Queue:
    stored, kept = draft.outline.queued, draft.queues
    return Queue([*stored.steering, *kept.steering], [*stored.follow_up, *kept.follow_up])


def _emit_if_changed(draft: Draft, before: Queue) -> None:
    if (now := _queue_event(draft)) != before:
        draft.emit(now)
