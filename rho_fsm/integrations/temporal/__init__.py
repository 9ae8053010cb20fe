"""Runs that outlive a worker: the core as a Temporal workflow. Needs the `temporal` extra."""

from rho_fsm.errors import MissingExtraError

try:
    import temporalio  # noqa: F401
except ImportError as error:
    raise MissingExtraError("temporal") from error

from rho_fsm.integrations.temporal._client import RemoteAgent, connect
from rho_fsm.integrations.temporal._server import UnavailableError
from rho_fsm.integrations.temporal._wire import TASK_QUEUE
from rho_fsm.integrations.temporal._worker import serve
from rho_fsm.integrations.temporal._workflow import SessionWorkflow

__all__ = ["TASK_QUEUE", "RemoteAgent", "SessionWorkflow", "UnavailableError", "connect", "serve"]
