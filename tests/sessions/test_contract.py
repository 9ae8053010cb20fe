import uuid

import pytest
from attrs import evolve

from rho_fsm.entries import MessageEntry
from rho_fsm.errors import SessionError
from rho_fsm.messages import Text, UserMessage
from rho_fsm.sessions import FileStore, MemoryStore
from rho_fsm.testing._store_contract import StoreContract
from tests.sessions.samples import said


class TestMemoryStore(StoreContract):
    kind = MemoryStore

    def new_store(self):
        return self.kind()

    def reopen(self, store):
        return store

    def test_first_entries_must_form_a_tree(self):
        assert MemoryStore(iter([said(1), said(2)])).load() == (said(1), said(2))
        with pytest.raises(SessionError, match="names no earlier entry"):
            MemoryStore([said(2)])


class TestFileStore(StoreContract):
    @pytest.fixture(autouse=True)
    def _folder(self, tmp_path):
        self.folder = tmp_path

    def new_store(self):
        return FileStore(self.folder / f"{uuid.uuid4()}.jsonl")

    def reopen(self, store):
        return FileStore(store.path)


class LetsAnyoneLock(MemoryStore):
    def lock(self):
        self._locked = True


class KeepsItsLock(MemoryStore):
    def unlock(self):
        pass


class AppendsOneByOne(MemoryStore):
    def append(self, entries):
        for entry in entries:
            super().append([entry])


class SortsById(MemoryStore):
    def load(self):
        return sorted(super().load(), key=lambda entry: entry.id)


class DropsUnknownFields(MemoryStore):
    def load(self):
        return [evolve(entry) for entry in super().load()]


class StripsNul(MemoryStore):
    def append(self, entries):
        super().append([self.stripped(entry) for entry in entries])

    def stripped(self, entry):
        if not isinstance(entry, MessageEntry) or "\0" not in entry.message.text:
            return entry
        return evolve(entry, message=UserMessage((Text(entry.message.text.replace("\0", "")),)))


class ShowsWritesOnlyAtUnlock(MemoryStore):
    shown = ()

    def load(self):
        return self.shown

    def unlock(self):
        self.shown = super().load()
        super().unlock()


@pytest.mark.parametrize(
    ("broken", "check"),
    [
        (LetsAnyoneLock, "test_a_second_writer_is_refused_until_the_unlock"),
        (KeepsItsLock, "test_an_append_needs_the_lock"),
        (AppendsOneByOne, "test_an_append_that_repeats_an_id_stores_nothing"),
        (SortsById, "test_order_is_that_of_appending_not_of_ids_or_times"),
        (DropsUnknownFields, "test_unknown_types_and_fields_are_kept"),
        (StripsNul, "test_any_text_comes_back_exactly"),
        (ShowsWritesOnlyAtUnlock, "test_an_append_is_visible_before_the_unlock"),
    ],
)
def test_the_contract_fails_a_broken_store(broken, check):
    suite = TestMemoryStore()
    suite.kind = broken
    with pytest.raises(AssertionError):
        getattr(suite, check)()
