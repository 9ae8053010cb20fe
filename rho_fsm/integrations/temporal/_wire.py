"""What clients, workflows and activities agree on. Stored histories hold these names."""

import hashlib
import json
from datetime import timedelta
from typing import Any, Final, NamedTuple, TypeAlias

from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from rho_fsm.core import Setup, codec

Json: TypeAlias = dict[str, Any]

TASK_QUEUE: Final = "rho-fsm"
WORKFLOW: Final = "rho-fsm.session"
ERRAND: Final = "rho-fsm.errand"  # A workflow, and its one activity.

COMMAND: Final = "command"  # A signal from a client.
PROGRESS: Final = "progress"  # A signal from an activity.
READ: Final = "read"  # A query for the feed.
VIEW: Final = "view"  # A query about the state.

VERDICT: Final = "verdict"  # A query for the answer to a sub-agent's question.

OPEN: Final = "rho-fsm.open"
SCREEN: Final = "rho-fsm.screen"
CHOOSE: Final = "rho-fsm.choose"
APPEND: Final = "rho-fsm.append"
CALL_MODEL: Final = "rho-fsm.call_model"
CHECK_CALL: Final = "rho-fsm.check_call"
JUDGE: Final = "rho-fsm.judge"
RUN_TOOL: Final = "rho-fsm.run_tool"

WORKER_LOST: Final = "its worker was lost"

# Temporal refuses a payload over 2 MiB. Clients have no database, so they send and read in pieces.
PIECE_BYTES: Final = 256 * 1024
ERRAND_TIME: Final = timedelta(hours=1)
# A workflow continues as new at its first chance once its history is this long, or this large.
HISTORY_EVENTS: Final = 1_000
HISTORY_BYTES: Final = 2 * 2**20


class Intervals(NamedTuple):
    """A worker's settings, in seconds. A workflow adopts them whenever it opens the log."""

    # An activity learns that it is cancelled only from the answer to a heartbeat.
    heartbeat: float = 0.5
    progress: float = 0.1  # Between the batches of deltas and tool progress.
    lost_after: float = 15.0  # The silence after which a worker counts as lost.


def workflow_id(session_id: str) -> str:
    return f"rho-fsm-{session_id}"


def fullness(events: int, size: int) -> float:
    """How full a history is. At 1 or more, the workflow should continue as new."""
    return max(events / HISTORY_EVENTS, size / HISTORY_BYTES)


def digest_of_rules(setup: Setup) -> str:
    """A digest of the rules. If the workers' digest differs, the outline must be rebuilt."""
    return hashlib.sha256(
        encode([*map(codec.dump, setup.rules), setup.labels]).encode()
    ).hexdigest()[:16]


def encode(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))


def payload(data: Any) -> RawValue:
    """A JSON payload that keeps key order. Temporal's converter would sort a call's arguments."""
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=encode(data).encode()))
