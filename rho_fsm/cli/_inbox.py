"""`rho-fsm inbox`."""

import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import attrs
import click

from rho_fsm.cli._labels import label_option
from rho_fsm.cli._terminal import print_out
from rho_fsm.errors import ConfigError
from rho_fsm.ledger import Ledger, ListedCall
from rho_fsm.ledger._ledger import is_file, with_labels
from rho_fsm.rules.rule import Label


@click.command("inbox")
@click.argument("source", metavar="LEDGER")
@click.option("--role", help="List only the waiting calls that need this role.")
@label_option("List only the calls of sessions with this label.")
@click.option("--json", "as_json", is_flag=True, help="Print both lists as one JSON object.")
def command(source: str, role: str | None, label: dict[str, Label], as_json: bool) -> None:
    """LEDGER is a SQLite file or a PostgreSQL URL.

    \b
    Examples:
      rho-fsm inbox shop.ledger
      rho-fsm inbox postgresql://localhost/shop --role lead --json
    """
    with Ledger(source) as ledger:
        # A misspelt path must not pass for an empty inbox.
        if is_file(source) and not Path(source).expanduser().is_file():
            raise ConfigError(f"there is no ledger at {source}")
        lists = {
            "waiting": with_labels(ledger.waiting(role), label),
            "unresolved": with_labels(ledger.unresolved(), label),
        }
    if as_json:
        data = {name: list(map(attrs.asdict, calls)) for name, calls in lists.items()}
        return print_out(json.dumps(data, default=datetime.isoformat))
    for name, calls in lists.items():
        print_out(f"{len(calls)} {name}", bold=True)
        for call in calls:
            print_out(_one_line(f"  {' > '.join([*call.via, call.name])} {_json(call.arguments)}"))
            for heading, text in _facts(call, waits=name == "waiting"):
                print_out(_one_line(f"    {heading:<8} {text}"))


def _facts(call: ListedCall, waits: bool) -> Iterator[tuple[str, str]]:
    yield "session", call.session_id
    if call.session_file:
        yield "file", call.session_file
    yield "call", call.id
    if call.labels:
        yield "labels", _json(call.labels)
    if waits:
        by = f" by {' and '.join(call.roles)}" if call.roles else ""
        yield "needs", f"approval{by}" if call.needs == "approval" else "a result"
    for rule in call.rules:
        yield "rule", rule
    for heading, moment in (("since", call.since), ("expires", call.expires)):
        if moment:
            yield heading, moment.isoformat(timespec="seconds")
    if call.may_be_running:
        yield "note", "nobody saw it end, so it may still be running"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _one_line(text: str) -> str:
    """A line break in a name could pass for another entry."""
    return "\\n".join(text.splitlines())
