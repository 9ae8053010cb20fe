"""Client requests that need a worker but not the session's workflow.

These are log reads and side questions. Each runs as its own short workflow, so it does not delay a
run.

Answers are plain bytes, because such payloads are never moved to the database, which a client
cannot read.
"""

import json
from collections.abc import Awaitable, Sequence
from datetime import timedelta
from typing import Any, cast

import attrs
from temporalio import workflow
from temporalio.common import RetryPolicy

from rho_fsm.core import codec
from rho_fsm.entries import Entry
from rho_fsm.formats.codec import from_json, to_json
from rho_fsm.integrations.temporal import _wire
from rho_fsm.integrations.temporal._link import Link
from rho_fsm.integrations.temporal._wire import PIECE_BYTES, Intervals, Json
from rho_fsm.messages import Usage
from rho_fsm.runtime.driving.result import Result, RunError


@workflow.defn(name=_wire.ERRAND, sandboxed=False)
class ErrandWorkflow:
    @workflow.run
    async def run(self, request: Json) -> bytes:
        answer: bytes = await workflow.execute_activity(
            _wire.ERRAND,
            request,
            start_to_close_timeout=_wire.ERRAND_TIME,
            heartbeat_timeout=timedelta(seconds=Intervals().lost_after),
            retry_policy=RetryPolicy(maximum_attempts=3),
        )
        return answer


# On a worker


def piece_of_log(log: Sequence[Entry], index: int, skip: int) -> bytes:
    """One page of the log: a line with the number of entries, then the entries as JSON Lines.

    The page starts `skip` characters into the entry at `index`.
    """
    pieces, room = [f"{len(log)}\n"], PIECE_BYTES
    for entry in log[index:]:
        pieces.append(piece := (_wire.encode(to_json(entry)) + "\n")[skip : skip + room])
        skip, room = 0, room - len(piece)
        if not room:
            break
    return "".join(pieces).encode()


async def answer_of(side_run: Awaitable[Result[None]]) -> bytes:
    try:
        result = await side_run
    except RunError as error:
        result = error.result
    data = attrs.asdict(result, recurse=False)
    data |= {"entries": list(map(to_json, result.entries)), "usage": codec.dump(result.usage)}
    return _wire.encode(data).encode()


# In a client


async def read_log(link: Link) -> list[Entry]:
    entries: list[Entry] = []
    partial = b""
    while True:
        piece = await link.run_errand({"index": len(entries), "skip": len(partial)})
        length, _, text = piece.partition(b"\n")
        *lines, partial = (partial + text).split(b"\n")
        entries += [cast(Entry, from_json(json.loads(line))) for line in lines]
        if len(entries) >= int(length):
            return entries


async def ask(link: Link, question: str, choices: Json) -> Result[Any]:
    data = json.loads(await link.run_errand({"question": question, "choices": choices}))
    data["entries"] = list(map(from_json, data["entries"]))
    data["usage"] = codec.load(data["usage"], Usage)
    result: Result[Any] = Result(**data)
    if result.reason != "done":
        raise RunError(result)
    return result
