"""Reading the states and inputs that journals and histories stored at earlier revisions.

Each function takes one stored object, and gives it the fields that it has today.
"""

import json
from collections.abc import Callable
from typing import Any

from rho_fsm.answers import PendingCall
from rho_fsm.core import inputs
from rho_fsm.core._state import Run, State
from rho_fsm.core.calls._call_state import CallState
from rho_fsm.core.log._open_calls import OpenCalls
from rho_fsm.formats.pi import Json
from rho_fsm.formats.records import STORED_OUTCOMES
from rho_fsm.rules.engine import Memory
from rho_fsm.rules.rule import Rule


def _revision(data: Json) -> Json:
    return {"revision": 1} | data


def _decisions(data: Json) -> Json:
    plain = [{"call_id": key, "approved": yes} for key, yes in data.get("approvals", {}).items()]
    return data | {"decisions": [*plain, *data.get("decisions", ())]}


def _outcome(data: Json) -> Json:
    word = data.get("outcome")
    return data | {"outcome": STORED_OUTCOMES.get(word or "", word)}


def _call(data: Json) -> Json:
    data = _outcome(data)
    if data.get("status") == "asking" and not data.get("requests"):
        data["requests"] = [{key: data["call"][key] for key in ("id", "name", "arguments")}]
    if data.get("answer") and "cause" not in data:
        message = data["answer"]["message"]
        refused = message["isError"] and "rule" in (message.get("details") or ())
        data["cause"] = "refused" if refused else "failed" if message["isError"] else "returned"
        data["outcome"] = data["outcome"] or ("no_effect" if message["isError"] else "took_effect")
    return data


def _pending(data: Json) -> Json:
    return data | {"rules": [data["rule"]]} if data.get("rule") else data


def _open_calls(data: Json) -> Json:
    if "consents" in data:
        return data
    outcomes = {key: STORED_OUTCOMES[word] for key, word in data.get("outcomes", {}).items()}
    shown = {each["id"]: _pending(each).get("rules", []) for each in data.get("requests", ())}
    consents = {
        key: {"approvals": [{"rules": shown.get(key, [])}], "edit": each["arguments"]}
        for key, each in data.get("decisions", {}).items()
        if each["approved"]
    }
    return data | {"outcomes": outcomes, "consents": consents}


def _rule(data: Json) -> Json:
    return data if "form" in data else data | {"exact_keys": True}


def _memory(data: Json) -> Json:
    if "machines" not in data:
        return data
    unresolved: Json = {}

    def mark(past: Json) -> Json:
        call = past["unresolved"] or {"id": "", "name": ""}
        if in_doubt := past["unresolved"] is not None:
            unresolved[call["id"]] = {"call": call, "at": 0}
        return {
            "id": call["id"],
            "tool": call["name"],
            "column": past["column"],
            "in_doubt": in_doubt,
        }

    def machine(key: str, old: Json) -> Json:
        return {
            "type": "Machine",
            "values": json.loads(key or "[]"),
            "places": [[state, 0] for state in old["states"]],
            "origin": [-1 if old["maybe_unused"] else old["origin"], 0],
            "since": [mark(past) for past in old["since"]],
        }

    watched = [
        {
            "registers": {key: machine(key, old) for key, old in each["moved"].items()},
            "owing": {key: machine(key, old) for key, old in each["unsettled"].items()},
        }
        for each in data["machines"]
    ]
    return {"watched": watched, "unresolved": unresolved}


UPGRADES: dict[Any, Callable[[Json], Json]] = {
    State: _revision,
    inputs.Load: _revision,
    inputs.Resume: _decisions,
    Run: _decisions,
    inputs.ToolFinished: _outcome,
    CallState: _call,
    PendingCall: _pending,
    OpenCalls: _open_calls,
    Rule: _rule,
    Memory: _memory,
}


def pending_as_at_revision_2(call: PendingCall) -> Json:
    return {
        "id": call.id,
        "name": call.name,
        "arguments": call.arguments,
        "signature": None,
        "malformed": None,
        "needs": call.needs,
        "rule": call.rule,
        "parent": call.parent,
        "via": list(call.via),
    }
