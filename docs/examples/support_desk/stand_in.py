"""A stand-in for a model, so that the desk runs with no key.

Like a real model it remembers nothing, and decides from the request alone. So any process can
go on with a conversation that another began.
"""

import json
import re

from rho_fsm.messages import File, ToolCall, ToolResultMessage
from rho_fsm.providers import Request
from rho_fsm.testing import ScriptedProvider, call

Results = dict[str, ToolResultMessage]  # By the tool's name.


def stand_in() -> ScriptedProvider:
    return ScriptedProvider(default=answer)


def answer(request: Request) -> str | ToolCall:
    order_id, results = _latest_case(request)
    if order_id is None:
        return "Which order is this about? Give me its number, or attach the receipt."
    is_specialist = any(tool.name == "track_parcel" for tool in request.tools)
    return (_as_specialist if is_specialist else _as_desk)(order_id, results)


def _as_desk(order_id: int, results: Results) -> str | ToolCall:
    if "look_up_order" not in results:
        return call("look_up_order", order_id=order_id)
    if results["look_up_order"].is_error:
        return f"I cannot find order {order_id}. Could you check the number?"
    if "ask_shipping" not in results:
        return call("ask_shipping", task=f"What happened to the parcel of order {order_id}?")
    if "inspect_return" not in results:
        return call("inspect_return", order_id=order_id)
    if "refund" not in results:
        return call("refund", order_id=order_id, cents=_data(results["look_up_order"])["cents"])
    cents = 0 if results["refund"].is_error else _data(results["refund"])["refunded_cents"]
    if "email_customer" not in results:
        text = f"We have refunded ${cents / 100:.2f}." if cents else "We have made no new refund."
        return call("email_customer", order_id=order_id, text=text)
    outcome = "refunded" if cents else "declined"
    return call("final_result", value={"order_id": order_id, "outcome": outcome, "cents": cents})


def _as_specialist(order_id: int, results: Results) -> str | ToolCall:
    if "track_parcel" not in results:
        return call("track_parcel", order_id=order_id)
    if "damaged" in results["track_parcel"].text and "claim_from_carrier" not in results:
        return call("claim_from_carrier", order_id=order_id)
    return "; ".join(result.text for result in results.values())


def _latest_case(request: Request) -> tuple[int | None, Results]:
    """The order that a prompt or its text files last named, and the results since then."""
    order_id, results = None, {}
    for message in request.messages:
        if message.role == "user":
            files = [block.text or "" for block in message.content if isinstance(block, File)]
            asked = "\n".join([message.text, *files])
            if number := re.search(r"order\D{0,10}(\d{1,9})", asked, re.IGNORECASE):
                order_id, results = int(number[1]), {}
        elif message.role == "toolResult":
            results[message.name] = message
    return order_id, results


def _data(result: ToolResultMessage) -> dict[str, int]:
    # The result of a call that a person edited begins with a line that says so.
    return json.loads(result.text.splitlines()[-1])
