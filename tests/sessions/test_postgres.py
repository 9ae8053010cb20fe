import json
import socket
import subprocess
import sys
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

psycopg = pytest.importorskip("psycopg")
psycopg_pool = pytest.importorskip("psycopg_pool")

from rho_fsm.errors import ConfigError, SessionError, SessionLockedError  # noqa: E402
from rho_fsm.sessions import FileStore, _lines, fork, postgres  # noqa: E402
from rho_fsm.sessions.postgres import PostgresStore  # noqa: E402
from rho_fsm.testing._store_contract import StoreContract  # noqa: E402
from tests.sessions.samples import HEADER, ROOT, jsonl, process, record, said, texts, write  # noqa: E402

pytestmark = pytest.mark.slow

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def cut_connections(url):
    sql(url, f"SELECT pg_terminate_backend(pid, 30000) {OTHERS}")


@pytest.fixture
def url(postgres_url):
    """A database of the test's own."""
    name = f"test_{uuid.uuid4().hex}"
    sql(postgres_url, f"CREATE DATABASE {name}")
    return f"{postgres_url.rpartition('/')[0]}/{name}"


class TestWithUrl(StoreContract):
    @pytest.fixture(autouse=True)
    def _source(self, postgres_url):
        self.source = postgres_url

    def new_store(self):
        return PostgresStore(self.source)

    def reopen(self, store):
        return PostgresStore(self.source, store.session_id)


class TestWithPool(TestWithUrl):
    @pytest.fixture(autouse=True)
    def _source(self, postgres_url):
        settings = {"row_factory": psycopg.rows.dict_row}
        with psycopg_pool.ConnectionPool(postgres_url, kwargs=settings, open=True) as self.source:
            yield
            with self.source.connection() as connection:
                assert not connection.autocommit
        assert sql(postgres_url, "SELECT * FROM pg_locks WHERE locktype = 'advisory'") == []


def test_reading_creates_no_tables(url):
    assert PostgresStore(url).load() == ()
    assert sql(url, "SELECT * FROM pg_tables WHERE tablename LIKE 'rho%'") == []


def test_first_users_may_meet(url):
    together = threading.Barrier(16)

    def first_use(_):
        together.wait()
        return texts(write(PostgresStore(url), said(1)))

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(first_use, range(16))) == [["m1"]] * 16
    assert sql(url, "SELECT * FROM rho_fsm_schema") == [(1,)]


def test_tables_that_a_release_wrote_open_whole_and_continue(url):
    stored = ROOT / "tests/stored"
    file = FileStore(stored / "session-3.jsonl")
    entries, lines = file.load(), file.path.read_bytes().splitlines()
    with psycopg.connect(url) as connection:
        connection.execute((stored / "postgres-1.sql").read_text())
        for row in enumerate(lines):
            insert = "INSERT INTO rho_fsm_lines VALUES (%s, %s, %s)"
            connection.execute(insert, (file.session_id, *row))
    write(PostgresStore(url, file.session_id), more := said(1, parent=entries[-1].id))
    assert list(PostgresStore(url, file.session_id).load()) == [*entries, more]


def test_a_newer_schema_is_refused(url):
    store = write(PostgresStore(url), said(1))
    sql(url, "INSERT INTO rho_fsm_schema VALUES (2)")
    for call in (store.load, store.lock):
        with pytest.raises(SessionError, match=r"version 2.*Upgrade"):
            call()


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_writer_that_lost_its_connection_is_fenced_out(url, loads_first):
    stale = write(PostgresStore(url), said(1))
    stale.lock()
    stale.load()
    cut_connections(url)
    write(PostgresStore(url, stale.session_id), said(2, "successor"))
    if loads_first:
        assert texts(stale) == ["m1", "successor"]
    for _ in range(2):
        with pytest.raises(SessionError, match="lost"):
            stale.append([said(3, "stale", parent="1")])
    stale.unlock()
    assert texts(write(stale, said(3))) == ["m1", "successor", "m3"]


def test_a_commit_whose_answer_is_lost_shows_in_the_next_load(url, monkeypatch):
    store, query = write(PostgresStore(url), said(1)), postgres.query

    def lose_the_answer(connection, statement, *values):
        rows = query(connection, statement, *values)
        if "INSERT" in statement:
            cut_connections(url)
            query(connection, "SELECT 1")
        return rows

    monkeypatch.setattr(postgres, "query", lose_the_answer)
    with pytest.raises(SessionError, match="next load shows"):
        write(store, said(2), said(3))
    assert texts(store) == ["m1", "m2", "m3"]


def test_a_row_that_the_server_refuses_takes_the_batch_with_it(url):
    store = write(PostgresStore(url), said(1))
    sql(url, "ALTER TABLE rho_fsm_lines ADD CHECK (position < 3)")
    with pytest.raises(SessionError, match="check constraint"):
        write(store, said(2), said(3))
    assert texts(store) == texts(PostgresStore(url, store.session_id)) == ["m1"]


HOLDER = """
import sys
from rho_fsm.sessions.postgres import PostgresStore
store = PostgresStore(*sys.argv[1:])
store.lock()
print("ready")
sys.stdin.read()
"""


def test_a_killed_writer_frees_the_lock(url):
    store = PostgresStore(url)
    with process(HOLDER, url, store.session_id), pytest.raises(SessionLockedError):
        store.lock()
    while sql(url, f"SELECT pid {OTHERS}"):
        pass
    assert texts(write(store, said(1))) == ["m1"]


def test_only_new_rows_are_decoded(url, monkeypatch):
    reader = write(PostgresStore(url), said(1), said(2))
    write(PostgresStore(url, reader.session_id), said(3))
    decoded, decode = [], _lines.decode
    monkeypatch.setattr(_lines, "decode", lambda line: decoded.append(line) or decode(line))
    assert texts(reader) == ["m1", "m2", "m3"]
    assert len(decoded) == 1


def test_deleted_rows_are_noticed(url):
    store = write(PostgresStore(url), said(1), said(2), said(3))
    sql(url, "DELETE FROM rho_fsm_lines WHERE position = 3")
    assert texts(store) == ["m1", "m2"]
    sql(url, "DELETE FROM rho_fsm_lines WHERE position = 1")
    with pytest.raises(SessionError, match="position 1: the row is missing"):
        PostgresStore(url, store.session_id).load()
    sql(url, "DELETE FROM rho_fsm_lines")
    assert texts(store) == []


def test_a_file_goes_in_and_comes_out_the_same(url, path):
    records = [record(1, "a\0b"), record(2), record(3, parentId="1", type="hologram")]
    path.write_bytes(jsonl(HEADER | {"parentSession": "/old.jsonl"}, *records))
    assert PostgresStore.import_jsonl(url, path).session_id == HEADER["id"]
    with pytest.raises(SessionError, match="already has entries"):
        PostgresStore.import_jsonl(url, path)
    copy = path.with_name("copy.jsonl")
    PostgresStore(url, HEADER["id"]).export_jsonl(copy)
    assert copy.read_bytes() == path.read_bytes()
    with pytest.raises(SessionError, match="no session"):
        PostgresStore(url).export_jsonl(path.with_name("none.jsonl"))


def test_forks_cross_between_files_and_the_database(url, path):
    stored = fork(write(FileStore(path), said(1), said(2)), PostgresStore(url))
    copy = path.with_name("copy.jsonl")
    assert texts(fork(stored, copy, at="1")) == ["m1"]
    assert "parentSession" not in json.loads(copy.read_bytes().splitlines()[0])


def test_a_hundred_sessions_share_a_small_pool(url):
    def five_writes(_):
        store = PostgresStore(pool)
        for number in range(1, 6):
            write(store, said(number))
        return len(PostgresStore(pool, store.session_id).load())

    pool = psycopg_pool.ConnectionPool(url, min_size=5, open=True, timeout=120)
    with pool, ThreadPoolExecutor(100) as threads:
        assert list(threads.map(five_writes, range(100))) == [5] * 100


def test_only_a_locked_session_holds_a_connection(url):
    stores = [write(PostgresStore(url), said(1)) for _ in range(110)]

    def lock_all():
        for store in stores:
            store.lock()

    try:
        with pytest.raises(SessionError, match="too many clients"):
            lock_all()
    finally:
        for store in stores:
            store.unlock()


def shown(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "silent"])
def test_an_unreachable_server_is_an_error_without_the_password(listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        store = PostgresStore(f"postgresql://me:hunter2@127.0.0.1:{server.getsockname()[1]}/db")
        with pytest.raises(SessionError, match="timeout" if listens else "refused") as caught:
            store.load()
    assert "hunter2" not in shown(caught.value) + repr(store)


def test_a_wrong_password_is_not_shown(postgres_url):
    store = PostgresStore(psycopg.conninfo.make_conninfo(postgres_url, password="hunter2"))
    with pytest.raises(SessionError, match="authentication failed") as caught:
        store.lock()
    assert "hunter2" not in shown(caught.value)


@pytest.mark.parametrize("password", ["a@hunter2", "a/hunter2", "hunter2%zz"])
def test_a_url_that_would_spill_its_password_is_refused(password):
    with pytest.raises(ConfigError, match="percent-encoded") as caught:
        PostgresStore(f"postgresql://me:{password}@127.0.0.1/db")
    assert "hunter2" not in shown(caught.value)


def test_bad_arguments_are_refused_at_once(postgres_url):
    for arguments in [(None,), ("",), (postgres_url, "my-session")]:
        with pytest.raises(ConfigError):
            PostgresStore(*arguments)


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['psycopg'] = None; import rho_fsm.sessions.postgres"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtraError: this needs the 'postgres' extra" in done.stderr
