"""Receipts: session entries that record a request, so that any process can recognise a repeat.

A receipt is written together with the run's first entries, so a refused request leaves none. Its
parent is the entry that the conversation continues from, so a receipt also starts a new branch.
"""

import time
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

from attrs import evolve

from rho_fsm.entries import CustomEntry, Entry, is_prompt
from rho_fsm.formats.records import Queued, record_in

_RECEIPT = "rho.web_request"


def new_receipt(
    parent_id: str | None, message_id: str, request_id: str | None, brings_message: bool
) -> Entry:
    data = {"messageId": message_id, "requestId": request_id, "bringsMessage": brings_message}
    return new_record(parent_id, _RECEIPT, data)


def new_record(parent_id: str | None, custom_type: str, data: dict[str, Any]) -> CustomEntry:
    return CustomEntry(*new_place(parent_id), custom_type, data)


def new_place(parent_id: str | None) -> tuple[str, str | None, int]:
    return f"web-{uuid.uuid4().hex[:16]}", parent_id, time.time_ns() // 1_000_000


def chained(parent_id: str, entries: Iterable[Entry]) -> list[Entry]:
    """Return copies of `entries` that follow `parent_id`. They keep their times."""
    copies = []
    for entry in entries:
        copies.append(evolve(entry, id=new_place(None)[0], parent_id=parent_id))
        parent_id = copies[-1].id
    return copies


def is_receipt(entry: Entry) -> TypeGuard[CustomEntry]:
    return (
        isinstance(entry, CustomEntry)
        and entry.custom_type == _RECEIPT
        and isinstance(entry.data, dict)
    )


def latest_receipt(log: Sequence[Entry]) -> str | None:
    return next((entry.id for entry in reversed(log) if is_receipt(entry)), None)


def was_received(log: Iterable[Entry], message_id: str, request_id: str | None) -> bool:
    records: Iterable[dict[str, Any]] = (entry.data for entry in log if is_receipt(entry))
    return request_id is not None and any(
        (data.get("messageId"), data.get("requestId")) == (message_id, request_id)
        for data in records
    )


def message_ids(entries: Sequence[Entry]) -> dict[str, str]:
    """Map the entry id of each user message to the id that the page knows it by.

    A message that was queued behind pending calls is also listed under the id of its queue entry. A
    receipt is ignored if its run was stopped before it stored the message.
    """
    ids: dict[str, str] = {}
    queued: list[str] = []
    announced = None
    for entry in entries:
        if is_receipt(entry):
            announced = (
                str(entry.data.get("messageId")) if entry.data.get("bringsMessage") else None
            )
            if announced in queued:  # An edit of a message that had been queued.
                queued.clear()
        elif is_prompt(entry):
            if queued:
                ids[entry.id] = queued.pop(0)
            else:
                ids[entry.id], announced = announced or entry.id, None
        elif announced and _queues_a_prompt(entry):
            queued.append(announced)
            ids[entry.id], announced = announced, None
    return ids


def answer_ids(branch: Iterable[Entry]) -> dict[str, str]:
    """Map the page's id of each message to the latest receipt that asked for its answer."""
    return {str(entry.data.get("messageId")): entry.id for entry in branch if is_receipt(entry)}


def queued_ids(entries: Sequence[Entry], ids: dict[str, str]) -> list[str]:
    """Return those of the `message_ids` whose messages are still queued, oldest first."""
    listings = Counter(ids.values())  # A message that has left the queue is listed twice.
    queued = [ids[entry.id] for entry in entries if entry.id in ids and _queues_a_prompt(entry)]
    return [page_id for page_id in queued if listings[page_id] == 1]


def _queues_a_prompt(entry: Entry) -> bool:
    record = record_in(entry)
    return isinstance(record, Queued) and record.queue == "prompt"
