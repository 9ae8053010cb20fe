"""Requests for approval, as hosts put them to people who are not in this process."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any, TypeAlias

from rho_fsm.answers import USER, PendingCall
from rho_fsm.base.times import to_milliseconds
from rho_fsm.entries import Entry
from rho_fsm.events import ToolApprovalRequest
from rho_fsm.formats import records

Request: TypeAlias = PendingCall | ToolApprovalRequest


class RequestIds:
    """Names one session's requests, so that an answer to one cannot approve a later one.

    A call is asked about again after an edit, for a second role or under a new rule. Its first
    request has the call's id. A later one adds a digest of what it shows, which is the same in
    every process.
    """

    def __init__(self, log: Iterable[Entry] = ()) -> None:
        self._first: dict[str, str] = {}
        for asked in map(records.record_in, log):
            if isinstance(asked, records.Asked) and asked.needs == "approval":
                rules = asked.rules if asked.rule is None else (asked.rule,)
                digest = _digest(asked.arguments, rules, asked.roles, asked.since)
                self._first.setdefault(asked.call_id, digest)

    def of(self, request: Request) -> str:
        since = None if request.since is None else to_milliseconds(request.since)
        digest = _digest(request.arguments, request.rules, request.roles, since)
        is_first = self._first.setdefault(request.id, digest) == digest
        return request.id if is_first else f"{request.id}#{digest}"


def is_for_others(request: Request) -> bool:
    """Whether the call waits only for roles other than the person in the conversation."""
    return bool(request.roles) and USER not in request.roles


def _digest(
    arguments: Any, rules: tuple[str, ...], roles: tuple[str, ...], since: int | None
) -> str:
    # An older release stored a request with neither its time nor its arguments.
    shown = [None if since is None else arguments, rules, roles, since]
    return hashlib.sha256(json.dumps(shown, sort_keys=True).encode()).hexdigest()[:16]
