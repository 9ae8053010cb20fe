"""Takes the support desk one step further, and is killed as soon as a call waits.

Run as `python -m tests.docs.desk_process PLACE [SESSION_ID]`, where PLACE is a file or a URL.
"""

import os
import signal
import sys
from pathlib import Path

from docs.examples import support_desk
from rho_fsm import Approve, ToolOutput

RECEIPT = Path(support_desk.__file__).with_name("receipt.txt")
ANSWERS = {
    "claim_from_carrier": Approve(by="lead", role="lead"),
    "inspect_return": ToolOutput("Only the lid is broken."),
    "refund": Approve({"order_id": 1042, "cents": 9000}, by="lead", role="lead"),
}


def die_when_a_call_waits(session_id, event):
    if event.type in ("tool_approval_request", "tool_result_request"):
        print(event.name, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def main(place, session_id=None):
    if session_id:
        from rho_fsm.sessions.postgres import PostgresStore

        place = PostgresStore(place, session_id)
    agent = support_desk.make_agent(session=place)
    agent.subscribe(die_when_a_call_waits)
    if agent.pending:
        result = agent.resume_sync({call.id: ANSWERS[call.name] for call in agent.pending})
    else:
        result = agent.run_sync("It came broken.", files=[RECEIPT])
    print(result.output)


if __name__ == "__main__":
    main(*sys.argv[1:])
