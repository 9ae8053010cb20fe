"""`Ledger`: the inbox and the unresolved calls, for the application."""

import asyncio
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Self, TypeAlias, Union

from rho_fsm.base import times
from rho_fsm.errors import ConfigError, MissingExtraError
from rho_fsm.ledger import _calls, _inbox, _upkeep
from rho_fsm.ledger._backlog import Backlog
from rho_fsm.ledger._book import Book, is_suspended
from rho_fsm.ledger._calls import Booking
from rho_fsm.ledger._database import Database
from rho_fsm.ledger._inbox import ListedCall
from rho_fsm.ledger._sqlite import MEMORY, SQLite
from rho_fsm.rules.binding import as_labels
from rho_fsm.rules.engine import Ending
from rho_fsm.rules.rule import Label, spelt

if TYPE_CHECKING:
    from rho_fsm.base.postgres import Pool

Source: TypeAlias = Union[str, os.PathLike[str], "Pool"]

_scheme = re.compile(r"\s*([A-Za-z][\w+.-]+)://").match
_is_keywords = re.compile(r"\s*(host|hostaddr|port|dbname|user|password|service)\s*=").match
_in_use: "weakref.WeakValueDictionary[object, Ledger]" = weakref.WeakValueDictionary()


class Ledger:
    """The calls of all the sessions that use it. Any thread may call its methods.

    `source` is the path of a SQLite file, or a PostgreSQL URL or pool. Nothing is opened or created
    until it is needed. A call whose verdict depends on a running call waits for that one, until it
    has run for `patience`.
    """

    def __init__(self, source: Source, *, patience: timedelta = timedelta(seconds=30)) -> None:
        if not isinstance(patience, timedelta) or patience < timedelta(0):
            raise ConfigError(f"patience= takes a timedelta, 0 or more, not {patience!r}")
        self.patience = patience
        self.book = Book(_database_for(source))  # For drivers, as is the backlog.
        self.backlog = Backlog(self.book.settle)
        self._place = _place_of(source) or object()

    def __repr__(self) -> str:
        return f"<Ledger {self.book.database.name}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ledger) and other._place == self._place

    def __hash__(self) -> int:
        return hash(self._place)

    def waiting(self, role: str | None = None, **labels: Label) -> list[ListedCall]:
        """The calls that wait, oldest first: all, or those that need `role` and have the labels."""
        if not isinstance(role, str | None):
            raise ConfigError(f"role= takes a text, not {role!r}")
        query = _inbox.unexpired(times.now())
        [rows] = self.book.database.run("read", lambda transaction: transaction.read(query))
        calls = (_inbox.read(text) for (text,) in rows)
        return with_labels((call for call in calls if role is None or role in call.roles), labels)

    def unresolved(self, **labels: Label) -> list[ListedCall]:
        """The calls that have started and whose outcome is not known, oldest first."""
        queries = _calls.where("is_open = 1"), _inbox.OF_SESSIONS_WITH_OPEN_CALLS
        booked, rows = self.book.database.run("read", lambda t: t.read(*queries))
        waiting = defaultdict[str, list[ListedCall]](list)
        for call in (_inbox.read(text) for (text,) in rows):
            waiting[call.session_id].append(call)
        bookings = map(_calls.read, sorted(booked))
        unknown = (each for each in bookings if each.outcome == "unknown")
        calls = (_listed(b) for b in unknown if not is_suspended(b, waiting[b.session_id]))
        return with_labels(calls, labels)

    def resolve(self, session_id: str, call_id: str, happened: bool) -> None:
        """Record whether an unresolved call took effect. Its session's next run takes that up.

        A call that was thought to have had no effect can still be found to have had one.
        """
        if not isinstance(happened, bool):
            raise ConfigError(f"happened= takes True or False, not {happened!r}")
        ending = Ending("took_effect" if happened else "no_effect", times.now())
        self.book.resolve(str(session_id), str(call_id), ending)

    def unlist(self, session_id: str) -> None:
        """Take a deleted session's calls out of `waiting`."""
        self.book.list_waiting(str(session_id), [])

    def prune(self, *, before: datetime) -> int:
        """Forget the settled calls that ended before this time. Returns how many there were."""
        if not isinstance(before, datetime) or before.tzinfo is None:
            raise ConfigError(
                "before= takes a datetime with a time zone, such as "
                f"datetime.now(UTC) - timedelta(days=400), not {before!r}"
            )
        return _upkeep.prune(self.book.database, min(times.to_milliseconds(before), times.now()))

    def rewrite(self, change: Callable[[_upkeep.RecordedCall], object]) -> int:
        """Let `change` alter each recorded call in place. Returns how many it altered."""
        if not callable(change):
            raise ConfigError(f"rewrite takes a function of a call, not {change!r}")
        return _upkeep.rewrite(self.book.database, change)

    async def waiting_async(self, role: str | None = None, **labels: Label) -> list[ListedCall]:
        return await asyncio.to_thread(lambda: self.waiting(role, **labels))

    async def unresolved_async(self, **labels: Label) -> list[ListedCall]:
        return await asyncio.to_thread(lambda: self.unresolved(**labels))

    async def resolve_async(self, session_id: str, call_id: str, happened: bool) -> None:
        await asyncio.to_thread(self.resolve, session_id, call_id, happened)

    def close(self) -> None:
        """Close the connections that it opened. It opens new ones if it is used again."""
        self.backlog.clear()
        self.book.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def as_ledger(given: Ledger | Source) -> Ledger:
    """Agents that name one place share one ledger, and so its connections."""
    if isinstance(given, Ledger):
        return given
    if given == MEMORY:
        raise ConfigError(
            f"each agent would get a ledger of its own: make one Ledger({MEMORY!r}), and pass it"
        )
    ledger = Ledger(given)
    return _in_use.setdefault(ledger._place, ledger)


def is_file(source: Source) -> bool:
    if isinstance(source, str):
        return not (_scheme(source) or _is_keywords(source))
    return isinstance(source, os.PathLike)


def _place_of(source: Source) -> object:
    if isinstance(source, str | os.PathLike) and is_file(source):
        return None if source == MEMORY else os.path.abspath(os.path.expanduser(source))
    return source


def _database_for(source: Source) -> Database:
    wanted = "a ledger takes the path of a SQLite file, or a PostgreSQL URL or pool"
    if isinstance(source, str | os.PathLike) and is_file(source):
        if not os.fspath(source).strip():
            raise ConfigError(f"{wanted}, not an empty text")
        return SQLite(source)
    if isinstance(source, str):
        if (url := _scheme(source)) and url[1] not in ("postgresql", "postgres"):
            raise ConfigError(f"{wanted}. A URL begins with postgresql://, not {url[1]}://")
        source = source.strip()
    elif not hasattr(source, "getconn"):
        raise ConfigError(f"{wanted}, not {type(source).__name__}")
    try:
        from rho_fsm.ledger._postgres import PostgreSQL
    except ImportError as error:
        raise MissingExtraError("postgres") from error
    return PostgreSQL(source)  # type: ignore[arg-type]


def _listed(booking: Booking) -> ListedCall:
    call = booking.call
    return ListedCall(
        call.id,
        call.name,
        call.arguments,
        needs="result",
        since=times.to_datetime(booking.started),
        parent=call.id.partition("/")[0] if booking.via else None,
        via=booking.via,
        session_id=booking.session_id,
        labels=booking.labels,
        may_be_running=booking.ending is None or booking.ending.abandoned,
    )


def with_labels(calls: Iterable[ListedCall], labels: Mapping[str, Label]) -> list[ListedCall]:
    """As in a rule's key, 7 and "7" are one value."""
    wanted = [(name, spelt(value)) for name, value in as_labels(labels).items()]
    found = [c for c in calls if all(spelt(c.labels.get(name)) == each for name, each in wanted)]
    return sorted(found, key=lambda call: times.to_milliseconds(call.since) if call.since else 0)
