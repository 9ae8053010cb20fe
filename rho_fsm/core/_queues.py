"""What waits for a turn: the prompt, steering, follow-ups, notices and changes of setup."""

from attrs import evolve

from rho_fsm.core._draft import Draft
from rho_fsm.core._state import Queues
from rho_fsm.entries import EffortChangeEntry, MessageEntry, ModelChangeEntry
from rho_fsm.events import ModelChange, Queue
from rho_fsm.messages import Image, Text, UserMessage


def replace(draft: Draft, queues: Queues) -> None:
    """Set the queues, and report a change to the two that users watch."""
    old, draft.queues = draft.queues, queues
    if (old.steering, old.follow_up) != (queues.steering, queues.follow_up):
        draft.emit(Queue(list(queues.steering), list(queues.follow_up)))


def deliver_deferred(draft: Draft) -> None:
    """Apply a change of setup and add the notices. Both keep waiting if the store has failed."""
    queues = draft.queues
    if draft.run.store_failed or not (queues.setup or queues.notices):
        return
    draft.queues = evolve(queues, setup=None, notices=())
    old, new = draft.setup, queues.setup or draft.setup
    draft.setup = new
    if new.model.name != old.model.name:
        draft.store(ModelChangeEntry(*draft.next_place(), new.model.provider, new.model.id))
        draft.emit(ModelChange(new.model.name))
        if draft.run.fallback == "active":
            draft.run = evolve(draft.run, fallback="spent")
    if new.effort != old.effort:
        draft.store(EffortChangeEntry(*draft.next_place(), new.effort))
    for text in queues.notices:
        draft.add_notice(text)


def deliver_messages(draft: Draft) -> None:
    """Add the prompt and steering or, if the model would have nothing to answer, the follow-ups."""
    queues = draft.queues
    if queues.prompt is not None or queues.steering:
        texts = queues.steering
        replace(draft, evolve(queues, prompt=None, images=(), steering=()))
    elif not draft.run.needs_reply:
        texts = queues.follow_up
        replace(draft, evolve(queues, follow_up=()))
    else:
        return
    if queues.prompt is not None:
        _add_user_message(draft, queues.prompt, queues.images)
    for text in texts:
        _add_user_message(draft, text)
    draft.run = evolve(draft.run, needs_reply=True)


def take_unsent(draft: Draft) -> list[str]:
    queues = draft.queues
    replace(draft, Queues(notices=queues.notices, setup=queues.setup))
    return queues.messages


def _add_user_message(draft: Draft, text: str, images: tuple[Image, ...] = ()) -> None:
    draft.store(entry := MessageEntry(*draft.next_place(), UserMessage((Text(text), *images))))
    draft.announce(entry)
