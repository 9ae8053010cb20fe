"""Connects to the remote agent for `run --temporal`."""

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rho_fsm.integrations.temporal import RemoteAgent


def open_remote(
    address: str, session_id: str | None, task_queue: str | None, labels: dict[str, str]
) -> "AbstractAsyncContextManager[RemoteAgent]":
    from rho_fsm.integrations.temporal import TASK_QUEUE, connect

    return connect(address, session_id, task_queue=task_queue or TASK_QUEUE, labels=labels)
