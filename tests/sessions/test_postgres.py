import json
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

psycopg = pytest.importorskip("psycopg")
psycopg_pool = pytest.importorskip("psycopg_pool")

from rho_fsm.errors import ConfigError, SessionError  # noqa: E402
from rho_fsm.sessions import FileStore, _lines, fork, postgres  # noqa: E402
from rho_fsm.sessions.postgres import PostgresStore  # noqa: E402
from rho_fsm.testing._store_contract import StoreContract  # noqa: E402
from tests.sessions.samples import HEADER, ROOT, jsonl, record, said, texts, write  # noqa: E402
from tests.support.postgres import pgbouncer, sql  # noqa: E402

pytestmark = pytest.mark.slow


class TestWithUrl(StoreContract):
    @pytest.fixture(autouse=True)
    def _source(self, postgres_url):
        self.source = postgres_url

    def new_store(self):
        return PostgresStore(self.source)

    def reopen(self, store):
        return PostgresStore(self.source, store.session_id)


class TestWithPool(TestWithUrl):
    @pytest.fixture(autouse=True, params=[psycopg.ClientCursor, psycopg.RawCursor])
    def _source(self, postgres_url, request):
        settings = {"row_factory": psycopg.rows.dict_row, "cursor_factory": request.param}
        with psycopg_pool.ConnectionPool(postgres_url, kwargs=settings, open=True) as self.source:
            yield
            with self.source.connection() as connection:
                assert not connection.autocommit
                shown = connection.execute("SHOW statement_timeout").fetchone()
                assert shown == {"statement_timeout": "0"}
        assert sql(postgres_url, "SELECT * FROM pg_locks WHERE locktype = 'advisory'") == []


class TestThroughPgBouncer(TestWithUrl):
    @pytest.fixture(autouse=True, params=["session", "transaction"])
    def _source(self, postgres_url, request):
        with pgbouncer(postgres_url, request.param) as self.source:
            yield
            assert sql(self.source, "SHOW statement_timeout") == [("0",)]
            assert sql(postgres_url, "SELECT * FROM pg_locks WHERE locktype = 'advisory'") == []

    def reopen(self, store):  # Another URL has other connections, as another process would.
        return PostgresStore(f"{self.source}?application_name=other", store.session_id)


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


def test_a_row_that_the_server_refuses_takes_the_batch_with_it(url):
    store = write(PostgresStore(url), said(1))
    sql(url, "ALTER TABLE rho_fsm_lines ADD CHECK (position < 3)")
    with pytest.raises(SessionError, match="check constraint"):
        write(store, said(2), said(3))
    assert texts(store) == texts(PostgresStore(url, store.session_id)) == ["m1"]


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


@pytest.mark.parametrize(("limit", "size"), [("_PAGE_ROWS", 3), ("_PAGE_BYTES", 100)])
def test_a_long_session_is_read_whole_in_pages(url, monkeypatch, limit, size):
    monkeypatch.setattr(postgres, limit, size)
    store = write(PostgresStore(url), *map(said, range(1, 9)))
    assert PostgresStore(url, store.session_id).load() == store.load()
    assert len(store.load()) == 8
    sql(url, "DELETE FROM rho_fsm_lines WHERE position BETWEEN 2 AND 7")
    with pytest.raises(SessionError, match="position 2: the row is missing"):
        PostgresStore(url, store.session_id).load()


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
    async_pool = psycopg_pool.AsyncConnectionPool(postgres_url, open=False)
    for arguments in [(None,), ("",), (async_pool,), (postgres_url, "my-session")]:
        with pytest.raises(ConfigError):
            PostgresStore(*arguments)
    with pytest.raises(ConfigError, match="timeout"):
        PostgresStore(postgres_url, timeout=0)


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['psycopg'] = None; import rho_fsm.sessions.postgres"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtraError: this needs the 'postgres' extra" in done.stderr
