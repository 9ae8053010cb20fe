"""Requests for approval, as hosts put them to people who are not in this process."""

import asyncio
import contextlib
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias

from rho_fsm.answers import PendingCall
from rho_fsm.base.times import now, to_milliseconds
from rho_fsm.entries import Entry
from rho_fsm.errors import RefusedError
from rho_fsm.events import Event, ToolApprovalRequest
from rho_fsm.formats import records
from rho_fsm.outcomes import are_others
from rho_fsm.runtime._agent import Agent

Request: TypeAlias = PendingCall | ToolApprovalRequest


class RequestIds:
    """Names one session's requests, so that an answer to one cannot approve a later one.

    A call is asked about again after an edit, for a second role or under a new rule. Its first
    request has the call's id. A later one adds a digest of what it shows, which is the same in
    every process.
    """

    def __init__(self, log: Iterable[Entry] = ()) -> None:
        self._first: dict[str, str] = {}
        self._stored = defaultdict[str, list[Entry]](list)
        for call_id, entry in records.by_call(log, records.Asked):
            self._stored[call_id].append(entry)

    def of(self, request: Request) -> str:
        for asked in records.of_kind(records.Asked, self._stored.pop(request.id, ())):
            if asked.needs == "approval":
                rules = asked.rules if asked.rule is None else (asked.rule,)
                digest = _digest(asked.arguments, rules, asked.roles, asked.since)
                self._first.setdefault(asked.call_id, digest)
        since = None if request.since is None else to_milliseconds(request.since)
        digest = _digest(request.arguments, request.rules, request.roles, since)
        is_first = self._first.setdefault(request.id, digest) == digest
        return request.id if is_first else f"{request.id}@{digest}"


def is_for_others(request: Request) -> bool:
    """Whether the call waits only for roles other than the person in the conversation."""
    return are_others(request.roles)


def seconds_left(request: Request) -> float | None:
    """How long until the request has certainly expired."""
    if request.expires is None:
        return None
    return max(to_milliseconds(request.expires) - now(), 0) / 1000 + 0.05


def end_calls_at_deadlines(agent: Agent[Any]) -> None:
    """For a host whose runs wait for approvals. The core has no timer, so they would wait on."""

    def on_event(_: str, event: Event) -> None:
        if isinstance(event, ToolApprovalRequest):
            watch(event)

    def watch(request: Request) -> None:
        if (seconds := seconds_left(request)) is not None:
            asyncio.get_running_loop().call_later(seconds, end, request)

    def end(request: Request) -> None:
        waiting = next((call for call in agent.pending if call.id == request.id), None)
        if waiting is None:
            with contextlib.suppress(RefusedError):  # It was answered in time.
                agent.deny(request.id)  # Past the deadline, this ends the call as expired.
        elif waiting.expires == request.expires:  # The clock was set back.
            watch(request)

    agent.subscribe(on_event)


def _digest(
    arguments: Any, rules: tuple[str, ...], roles: tuple[str, ...], since: int | None
) -> str:
    # An older release stored a request with neither its time nor its arguments.
    shown = [None if since is None else arguments, rules, roles, since]
    return hashlib.sha256(json.dumps(shown, sort_keys=True).encode()).hexdigest()[:16]
