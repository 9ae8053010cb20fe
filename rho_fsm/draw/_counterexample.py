"""A counterexample from `verify`, as the exchanges of a sequence diagram."""

import itertools
import json
from collections import deque
from collections.abc import Iterator

from rho_fsm.draw._exchange import AGENT, Exchange, ToolLane, banner
from rho_fsm.draw._run_exchanges import Session
from rho_fsm.events import AgentStart
from rho_fsm.recordings.record import Record
from rho_fsm.recordings.summary import signature
from rho_fsm.verify import Counterexample, Crash

_MOST_REPEATS = 3


def exchanges_of(found: Counterexample) -> list[Exchange]:
    told = _of_story(found) if found.story else _of_moves(found)
    return [*told, Exchange("refusal", AGENT, AGENT, "This breaks:", found.invariant)]


def _of_moves(found: Counterexample) -> Iterator[Exchange]:
    session, drawn = Session(), 0
    for move, events in found.moves:
        if isinstance(move, Crash):
            yield from (*session.exchanges[drawn:], banner("the process dies"))
            drawn = len(session.exchanges)
        for event in events:
            if isinstance(event, AgentStart):
                yield from session.exchanges[drawn:]
                drawn = 0
            session.see(Record(0, None, {"type": event.type}, event))
    yield from session.exchanges[drawn:]


def _of_story(found: Counterexample) -> Iterator[Exchange]:
    for step, same in itertools.groupby(_steps(found)):
        count = len(list(same))
        if count <= _MOST_REPEATS:
            yield from step * count
        else:
            yield from (*step, banner(f"The same, {count - 1:,} more times."))


def _steps(found: Counterexample) -> Iterator[list[Exchange]]:
    """Arrows come from `calls` and `results`. The story's other words are only put in place."""
    calls = deque(zip(found.calls, found.results or itertools.repeat(None), strict=False))
    for line in found.story:
        (name, arguments), result = calls[0] if calls else (("", {}), None)
        written = f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
        before, is_call, after = line.partition(written)
        if not (calls and is_call):
            yield [banner(line)]
            continue
        calls.popleft()
        more = after.removesuffix(f" returns {result!r}").lstrip(", ")
        step = [Exchange("ask", AGENT, ToolLane(name), before + signature(name, arguments), more)]
        if result is not None:
            text = json.dumps(result, ensure_ascii=False, default=str)
            step.append(Exchange("answer", ToolLane(name), AGENT, text))
        yield step
