"""A trace as one HTML page that needs nothing else."""

import base64
import hashlib
import json
import math
from collections import defaultdict
from importlib import resources
from string import Template

from attrs import astuple

from rho_fsm._traces.reader import Source, read_trace
from rho_fsm.draw._lifecycle import COLORS, edges, phases
from rho_fsm.draw._timeline import Timeline
from rho_fsm.verify import Checker


def page(source: Source, *, title: str = "trace", partial: bool = False) -> str:
    """The page's HTML. With `partial`, a trace that ends inside a run is not marked as wrong."""
    checker = Checker(listed=math.inf)
    timelines: defaultdict[str | None, Timeline] = defaultdict(Timeline)
    for record in read_trace(source):
        checker.see(record)
        timelines[record.session_id].see(record)
    violations = defaultdict(list)
    for found in checker.finish(partial).violations:
        violations[found.session_id].append((found.line, found.invariant, found.expected))
    data = {
        "title": title,
        "phases": {phase: COLORS[phase] for phase in phases()},
        "edges": edges(),
        "sessions": [
            {
                "id": name,
                "rows": timeline.rows,
                "spans": [astuple(span) for span in timeline.spans],
                "violations": violations[name],
            }
            for name, timeline in timelines.items()
        ],
    }
    style, script = _asset("page.css"), _asset("page.js")
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_digest(style),
        script=script,
        script_hash=_digest(script),
        # With no "<" in it, no text can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
