"""Writes a trace or a session as one self-contained HTML page."""

import base64
import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from importlib import resources
from string import Template
from typing import Any

from rho_fsm.draw._cards import Card
from rho_fsm.draw._lifecycle import COLORS, edges, phases
from rho_fsm.draw._rule_states import first_state, mentions
from rho_fsm.draw._timeline import Timeline
from rho_fsm.formats.foreign.conversation import left_out_note
from rho_fsm.recordings.check._check import Checker
from rho_fsm.recordings.nested import with_nested
from rho_fsm.recordings.reader import Source
from rho_fsm.recordings.record import CONVERSATION, LEFT_OUT, TORN_LINE
from rho_fsm.recordings.replay import setting_of
from rho_fsm.recordings.session_events import session_limits
from rho_fsm.recordings.sources import only_conversation, read_recording
from rho_fsm.rules import Rule
from rho_fsm.rules.rule import Label

_SCRIPTS = ("sessions", "lifecycle", "timeline", "list", "rules", "detail", "navigation")


def page(
    source: Source,
    *,
    title: str = "trace",
    partial: bool = False,
    conversation: int | None = None,
    rules: Iterable[Rule] = (),
    tools: Iterable[Any] = (),
    labels: Mapping[str, Label] | None = None,
    now: datetime | None = None,
    deps: Any = None,
) -> str:
    """Return the page's HTML. With `partial`, the trace may end inside a run or a line.

    `conversation` keeps only the one of that number, as a `Breach` gives it.
    With `rules`, the page shows each rule's state at the selected event. `tools`, `labels`, `now`
    and `deps` are as for `rules.audit`.
    """
    setting = setting_of(rules, tools, labels, now, deps)
    has_events = True  # A list of messages has none that could be checked.
    checker = Checker(listed=math.inf)
    timelines: defaultdict[str | None, Timeline] = defaultdict(Timeline)
    callers: dict[str | None, tuple[str | None, int]] = {}  # The parent's session and row.
    notes: list[str] = []
    records = read_recording(source, partial=partial, in_full=True)
    if conversation is not None:
        records = only_conversation(records, conversation)
    left_out: Counter[str] = Counter()
    for record in with_nested(records):
        name = record.session_id
        timelines[name].see(record)
        # Do not check sub-agents, since a parent that stops may drop its child's last events.
        if record.caller is None:
            has_events = has_events and not (record.stored and CONVERSATION in record.data)
            if has_events:
                checker.see(record)
        elif (call := timelines[record.caller[0]].card_of(record.caller[1])) and name:
            callers.setdefault(name, (record.caller[0], call.start))
            call.children.setdefault(name)
        if record.stored and CONVERSATION in record.data:
            left_out.update(record.data.get(LEFT_OUT))
        elif limits := session_limits(record):
            notes.append(limits)
        elif record.data["type"] == TORN_LINE:
            notes.append(f"Line {record.line}, the last, is incomplete.")
    if left_out:
        notes.append(f"In this file, {left_out_note(left_out)}.")
    violations = defaultdict(list)
    for found in checker.finish(partial).violations:
        violations[found.session_id].append((found.line, found.invariant, found.expected))
    data = {
        "title": title,
        "notes": notes,
        "phases": {phase: COLORS[phase] for phase in phases()},
        "edges": edges(),
        "rules": [(r.name, bool(r.same), first_state(r), r.may_end(0)) for r in setting.rules],
        "sessions": [
            {"id": name, "caller": callers.get(name), "violations": violations[name]}
            # A sub-agent's calls count in the session of the top agent.
            | {
                "mentions": mentions(setting, timeline.fold)
                if setting.rules and name not in callers
                else None
            }
            | _session(timeline)
            for name, timeline in timelines.items()
        ],
    }
    style = _asset("page.css")
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_digest(style),
        script=script,
        script_hash=_digest(script),
        # Escape "<", so that no text can end the script element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _session(timeline: Timeline) -> dict[str, Any]:
    """Return rows and cards as lists, with fields in the order that `sessions.js` expects."""
    timeline.finish()
    numbers: dict[Card | None, int] = {card: n for n, card in enumerate(timeline.cards)}
    return {
        "prompt": timeline.prompt,
        "rows": [
            (r.line, r.type, r.phase, r.time, r.summary, r.detail, numbers.get(r.card), r.delta)
            for r in timeline.rows
        ],
        "cards": [
            (
                *(card.kind, card.label, card.start, card.end, card.status, card.took),
                *(list(card.facts.items()), list(card.sections.values()), list(card.children)),
            )
            for card in timeline.cards
        ],
    }


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("viewer", name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
