"""The desk on a command line. Each command is a new process, which reopens the conversation."""

import argparse
import json
import os

from rho_fsm import Approve, Deny, ToolOutput
from rho_fsm.errors import RhoError

from . import Shop, make_agent


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("support_desk", description=__doc__)
    parser.add_argument("--session", default="complaint.jsonl")
    parser.add_argument("--model", help="such as anthropic:claude-sonnet-5-5")
    parser.add_argument("--customer", default="c7")
    parser.add_argument("--by", help="the name of the lead who approves or denies")
    commands = parser.add_subparsers(dest="command", required=True)
    say = commands.add_parser("say", help="write as the customer")
    say.add_argument("text")
    say.add_argument("files", nargs="*")
    approve = commands.add_parser("approve", help="let a call run, with new arguments if given")
    approve.add_argument("call_id")
    approve.add_argument("arguments", nargs="?", type=json.loads)
    for name, purpose in [("deny", "refuse a call"), ("report", "answer as the warehouse")]:
        command = commands.add_parser(name, help=purpose)
        command.add_argument("call_id")
        command.add_argument("text")
    return parser.parse_args()


def main(given: argparse.Namespace) -> None:
    shop = Shop(os.environ.get("SHOP_DB", "shop.db"))
    labels = {"customer": given.customer}
    agent = make_agent(session=given.session, model=given.model, shop=shop, labels=labels)
    match given.command:
        case "say":  # A customer who writes again must not cancel the warehouse's job.
            result = agent.run_sync(given.text, files=given.files, on_pending="queue")
        case "approve":
            approval = Approve(given.arguments, by=given.by, role="lead")
            result = agent.resume_sync({given.call_id: approval})
        case "deny":
            result = agent.resume_sync({given.call_id: Deny(given.text, by=given.by)})
        case "report":
            result = agent.resume_sync({given.call_id: ToolOutput(given.text)})
    for call in result.pending:
        print(f"{call.id} waits for its {call.needs}: {call.name} {json.dumps(call.arguments)}")
    if not result.pending:
        print(result.output or f"The run ended: {result.reason}")


try:
    main(parse())
except RhoError as error:
    raise SystemExit(str(error)) from None
