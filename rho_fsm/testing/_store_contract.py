"""What every session store must do, as tests that run under pytest or unittest."""

import abc
import contextlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from attrs import evolve

from rho_fsm.entries import (
    CompactionEntry,
    CustomEntry,
    EffortChangeEntry,
    Entry,
    MessageEntry,
    ModelChangeEntry,
    NoticeEntry,
)
from rho_fsm.errors import SessionError, SessionLockedError
from rho_fsm.formats import pi
from rho_fsm.messages import (
    AssistantMessage,
    Image,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from rho_fsm.sessions import SessionStore

_TIME = 1_767_323_045_678


class StoreContract(abc.ABC):
    """Subclass this as `TestSomething` and define `new_store` and `reopen`."""

    @abc.abstractmethod
    def new_store(self) -> SessionStore:
        """Return a store for a new, empty session."""

    @abc.abstractmethod
    def reopen(self, store: SessionStore) -> SessionStore:
        """Return another handle on the session of `store`, as a second process would open it."""

    def test_a_new_session_is_empty_and_has_its_own_uuid(self) -> None:
        store = self.new_store()
        _assert_entries(store, [])
        _require(str(uuid.UUID(store.session_id)) == store.session_id, "the id is not a UUID")
        _require(store.session_id != self.new_store().session_id, "two sessions share an id")
        _require(isinstance(store.remote, bool), "remote is not a bool")

    def test_entries_and_id_outlast_the_handle(self) -> None:
        store, entries = self.new_store(), _chain(12)
        session_id = store.session_id
        _write(store, entries[:1])
        _write(store, entries[1:])
        for handle in (store, self.reopen(store)):
            _assert_entries(handle, entries)
            _require(handle.session_id == session_id, "the session's id changed")

    def test_order_is_that_of_appending_not_of_ids_or_times(self) -> None:
        store = self.new_store()
        entries = [CustomEntry(name, None, _TIME - n, "note") for n, name in enumerate("cab")]
        _write(store, entries)
        _assert_entries(self.reopen(store), entries)

    def test_every_kind_of_entry_comes_back_equal(self) -> None:
        store, entries = self.new_store(), _every_kind()
        _write(store, entries)
        _assert_entries(self.reopen(store), entries)

    def test_any_text_comes_back_exactly(self) -> None:
        store = self.new_store()
        entries = _chain(2, "\0 \\u0000 \r\n \u2028\u2029\x85 \ufeff \U0001f600 '\"%s" * 5_000)
        _write(store, entries)
        _assert_entries(self.reopen(store), entries)

    def test_unknown_types_and_fields_are_kept(self) -> None:
        store = self.new_store()
        place = {"parentId": None, "timestamp": pi.iso(_TIME)}
        lines = [
            {"type": "from_the_future", "id": "a", **place, "shape": [1, {"x": None}]},
            {"type": "custom", "id": "b", **place, "customType": "note", "extra": 1.5},
        ]
        _write(store, [pi.read_entry(line) for line in lines])
        found = [pi.write_entry(entry) for entry in self.reopen(store).load()]
        _require(found == lines, f"fields were lost or changed: {found}")

    def test_an_append_is_visible_before_the_unlock(self) -> None:
        store, entries = self.new_store(), _chain(3)
        with _writing(store):
            for count in (1, 2, 3):
                store.append(entries[count - 1 : count])
                _assert_entries(self.reopen(store), entries[:count])
                _assert_entries(store, entries[:count])

    def test_handles_take_turns_and_see_each_others_entries(self) -> None:
        first, entries = self.new_store(), _chain(6)
        _write(first, entries[:1])
        second = self.reopen(first)
        for count in range(1, len(entries)):
            handle = second if count % 2 else first
            _assert_entries(handle, entries[:count])
            _write(handle, entries[count : count + 1])

    def test_a_second_writer_is_refused_until_the_unlock(self) -> None:
        store = self.new_store()
        other = self.reopen(store)
        with _writing(store):
            _assert_raises(other.lock, SessionLockedError, "a second lock on a new session")
            store.append(_chain(1))
            _assert_raises(other.lock, SessionLockedError, "a second lock")
        _write(other, _chain(2)[1:])

    def test_an_append_needs_the_lock(self) -> None:
        store, entries = self.new_store(), _chain(2)
        _write(store, entries[:1])
        _assert_raises(
            lambda: store.append(entries[1:]), SessionError, "an append without the lock"
        )
        _assert_entries(self.reopen(store), entries[:1])

    def test_an_unlock_without_the_lock_is_harmless(self) -> None:
        store = self.new_store()
        store.unlock()
        other = self.reopen(store)
        with _writing(store):
            if other is not store:
                other.unlock()
            _assert_raises(other.lock, SessionLockedError, "a lock after a stranger's unlock")
        store.unlock()

    def test_an_append_that_repeats_an_id_stores_nothing(self) -> None:
        store, entries = self.new_store(), _chain(3)
        with _writing(store):
            store.append(entries[:1])
            batch = [*entries[1:], entries[0]]
            _assert_raises(lambda: store.append(batch), SessionError, "a repeated id")
            _assert_entries(store, entries[:1])
            _assert_entries(self.reopen(store), entries[:1])
            store.append(entries[1:])
        _assert_entries(self.reopen(store), entries)

    def test_an_empty_append_changes_nothing(self) -> None:
        store = self.new_store()
        _write(store, [])
        _assert_entries(self.reopen(store), [])

    def test_sessions_share_neither_entries_nor_locks(self) -> None:
        one, two = self.new_store(), self.new_store()
        with _writing(one), _writing(two):
            one.append(_chain(1, "one"))
            two.append(_chain(2, "two"))
        _assert_entries(self.reopen(one), _chain(1, "one"))
        _assert_entries(self.reopen(two), _chain(2, "two"))

    def test_each_call_may_come_from_another_thread(self) -> None:
        store, entries = self.new_store(), _chain(2)
        calls: list[Callable[[], object]] = [
            store.lock,
            store.load,
            lambda: store.append(entries[:1]),
            store.unlock,
        ]
        with contextlib.ExitStack() as threads:
            for call in calls:
                threads.enter_context(ThreadPoolExecutor(1)).submit(call).result()
        _write(self.reopen(store), entries[1:])
        _assert_entries(store, entries)


def _require(condition: bool, failure: str) -> None:
    if not condition:  # Not `assert`, which `python -O` removes.
        raise AssertionError(failure)


def _assert_entries(store: SessionStore, expected: Sequence[Entry]) -> None:
    found = list(store.load())
    ids, expected_ids = [entry.id for entry in found], [entry.id for entry in expected]
    _require(ids == expected_ids, f"load() gave the ids {ids}, not {expected_ids}")
    for got, wanted in zip(found, expected, strict=True):
        _require(got == wanted, f"load() gave {got!r:.400}, not {wanted!r:.400}")


def _assert_raises(call: Callable[[], object], error: type[Exception], what: str) -> None:
    try:
        call()
    except error:
        return
    raise AssertionError(f"{what} did not raise {error.__name__}")


@contextlib.contextmanager
def _writing(store: SessionStore) -> Iterator[None]:
    store.lock()
    try:
        store.load()
        yield
    finally:
        store.unlock()


def _write(store: SessionStore, entries: Sequence[Entry]) -> None:
    with _writing(store):
        store.append(entries)


def _linked(entries: Sequence[Entry]) -> list[Entry]:
    return [
        evolve(entry, id=f"{n + 1:08x}", parent_id=f"{n:08x}" if n else None)
        for n, entry in enumerate(entries)
    ]


def _chain(count: int, text: str = "hello") -> list[Entry]:
    return _linked([MessageEntry("", None, _TIME, UserMessage((Text(text),)))] * count)


def _every_kind() -> list[Entry]:
    place = ("", None, _TIME)
    usage = Usage(1, 2, 3, 4, 0.75, (0.25, 0.5, 0.0, 0.0))
    blocks = (Thinking("hm", "signed"), Text("Adding."), ToolCall("c1", "add", {"a": [1, None]}))
    reply = AssistantMessage(blocks, "toolUse", usage, "api", "vendor", "model", None, "hash")
    return _linked(
        [
            MessageEntry(*place, UserMessage((Text("Add."), Image("R0lGOA==", "image/gif")))),
            MessageEntry(*place, reply),
            CustomEntry(*place, "note", {"id": "c1"}),
            MessageEntry(*place, ToolResultMessage("c1", "add", (Text("no"),), True, {"n": 1})),
            NoticeEntry(*place, (Text("A file changed."),)),
            ModelChangeEntry(*place, "vendor", "other"),
            EffortChangeEntry(*place, "high"),
            CompactionEntry(*place, "So far.", "00000002", 1234, usage),
        ]
    )
