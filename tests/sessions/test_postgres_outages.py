"""One writer and a true log, whatever happens to processes, connections and the server."""

import contextlib
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

psycopg = pytest.importorskip("psycopg")
psycopg_pool = pytest.importorskip("psycopg_pool")

from rho_fsm.errors import SessionError, SessionLockedError  # noqa: E402
from rho_fsm.sessions import _pg_connection  # noqa: E402
from rho_fsm.sessions.postgres import PostgresStore  # noqa: E402
from tests.sessions.samples import SESSION_ID, process, said, texts, write  # noqa: E402
from tests.support.postgres import Relay, pgbouncer, running_postgres, sql  # noqa: E402

pytestmark = pytest.mark.slow

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


def cut_connections(url):
    sql(url, f"SELECT pg_terminate_backend(pid, 30000) {OTHERS}")


def elsewhere(url, session_id):
    """Another URL has other connections, as another process would."""
    return PostgresStore(f"{url}?application_name=other", session_id)


def writer(source, **settings):
    store = write(PostgresStore(source, **settings), said(1))
    store.lock()
    store.load()
    return store


def lock_when_free(store):
    """The server takes a moment to see that a connection has closed."""
    for _ in range(100):
        with contextlib.suppress(SessionLockedError):
            return store.lock()
        time.sleep(0.02)
    store.lock()


@contextlib.contextmanager
def table_locked(url):
    with psycopg.connect(url) as connection:
        connection.execute("LOCK TABLE rho_fsm_lines")
        yield


@pytest.fixture
def relay(url):
    with contextlib.closing(Relay(url)) as relay:
        yield relay


@pytest.fixture(params=["direct", "transaction"])
def address(url, request):
    """The database, directly or through PgBouncer."""
    if request.param == "direct":
        yield url
    else:
        with pgbouncer(url, request.param) as pooled:
            yield pooled


def test_a_writer_on_the_first_release_and_one_of_ours_exclude_each_other(url):
    take = "SELECT pg_try_advisory_lock(-7940859668318676011)"  # As it locks SESSION_ID.
    store = PostgresStore(url, SESSION_ID)
    with psycopg.connect(url, autocommit=True) as old:
        store.lock()
        assert old.execute(take).fetchone() == (False,)
        store.unlock()
        assert old.execute(take).fetchone() == (True,)
        with pytest.raises(SessionLockedError):
            store.lock()


HOLDER = """
import multiprocessing, os, sys
from psycopg_pool import ConnectionPool
from rho_fsm.sessions.postgres import PostgresStore

source, session_id, pooled, forks = sys.argv[1:]
if pooled == "pool":
    source = ConnectionPool(source, min_size=2, open=True)
    source.wait()
store, stdin = PostgresStore(source, session_id), os.dup(0)

def fork():
    child = multiprocessing.get_context("fork").Process(target=os.read, args=(stdin, 1))
    child.start()

if forks == "before":
    fork()
store.lock()
if forks == "after":
    fork()
store.load()
print("ready")
sys.stdin.read()
"""


@pytest.mark.parametrize("pooled", ["url", "pool"])
@pytest.mark.parametrize("forks", ["never", "before", "after"])
def test_a_killed_writer_frees_the_lock_though_its_forked_child_lives(address, pooled, forks):
    store = PostgresStore(address)
    with process(HOLDER, address, store.session_id, pooled, forks) as holder:
        with pytest.raises(SessionLockedError):
            store.lock()
        holder.kill()
        holder.wait()
        lock_when_free(store)
        store.unlock()


def test_a_locked_store_that_is_dropped_frees_its_lock_and_no_other(url):
    with psycopg_pool.ConnectionPool(url, min_size=1, open=True) as pool:
        kept, dropped = writer(pool), writer(pool)
        successor = elsewhere(url, dropped.session_id)
        del dropped
        gc.collect()
        lock_when_free(successor)
        with pytest.raises(SessionLockedError):
            elsewhere(url, kept.session_id).lock()
        kept.unlock()
        successor.unlock()


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_writer_that_was_overtaken_is_fenced_out(url, loads_first):
    stale = writer(url)
    cut_connections(url)
    write(elsewhere(url, stale.session_id), said(2, "successor"))
    if loads_first:
        assert texts(stale) == ["m1", "successor"]
    for _ in range(2):
        with pytest.raises(SessionError, match="lost"):
            stale.append([said(3, "stale", parent="1")])
    stale.unlock()
    assert texts(write(stale, said(3))) == ["m1", "successor", "m3"]


def test_a_writer_cannot_write_while_its_successor_has_the_lock(url):
    stale = writer(url, timeout=1)
    cut_connections(url)
    (successor := elsewhere(url, stale.session_id)).lock()
    with pytest.raises(SessionError, match="another connection holds it"):
        stale.append([said(2, "stale")])
    stale.unlock()
    successor.append([said(2)])
    successor.unlock()
    assert texts(stale) == ["m1", "m2"]


def test_a_writer_leaves_no_gap_in_a_log_that_a_failover_cut_short(url):
    store = writer(url)
    store.append([said(2)])
    cut_connections(url)
    sql(url, "DELETE FROM rho_fsm_lines WHERE position = 2")
    with pytest.raises(SessionError, match="has changed"):
        store.append([said(3)])
    assert texts(store) == ["m1"]


def test_a_writer_that_nobody_overtook_takes_its_lock_again(url, address):
    store = writer(address)
    cut_connections(url)
    store.append([said(2)])
    with pytest.raises(SessionLockedError):
        elsewhere(address, store.session_id).lock()
    store.unlock()
    assert texts(elsewhere(url, store.session_id)) == ["m1", "m2"]


@pytest.mark.parametrize("lost", ["request", "answer"])
@pytest.mark.parametrize("first_write", [False, True])
def test_a_write_whose_request_or_answer_is_lost_is_stored_once(url, relay, lost, first_write):
    store = PostgresStore(relay.url)
    entries = [said(1), said(2), said(3)]
    if not first_write:
        write(store, entries.pop(0))
    relay.fault = lost
    write(store, *entries)
    assert relay.fault is None
    assert texts(store) == texts(elsewhere(url, store.session_id)) == ["m1", "m2", "m3"]


@pytest.mark.parametrize(("lost", "stored"), [("request", ["m1"]), ("answer", ["m1", "m2"])])
def test_load_tells_what_became_of_a_write_that_failed(url, postgres_url, relay, lost, stored):
    store = writer(relay.url, timeout=1)
    allow = f"ALTER DATABASE {url.rpartition('/')[2]} ALLOW_CONNECTIONS"
    sql(postgres_url, f"{allow} false")
    relay.fault = lost
    with pytest.raises(SessionError, match="next load shows"):
        store.append([said(2)])
    with pytest.raises(SessionError, match="not currently accepting"):
        store.load()
    sql(postgres_url, f"{allow} true")
    assert texts(store) == stored
    store.append([said(len(stored) + 1, "next")])
    store.unlock()
    assert texts(elsewhere(url, store.session_id)) == [*stored, "next"]


def test_a_server_that_stops_answering_is_given_up_on(relay, monkeypatch):
    monkeypatch.setattr(_pg_connection, "GRACE_SECONDS", 0.5)
    store = writer(relay.url, timeout=1)
    relay.fault = "silence"
    with pytest.raises(SessionError, match="no answer within the timeout of 1 s"):
        store.append([said(2)])
    assert texts(store) == ["m1"]
    store.unlock()


def test_a_locked_table_fails_every_waiting_write_and_costs_no_lock(url, address):
    stores = [writer(address, timeout=1) for _ in range(30)]

    def fail_to_write(store):
        with pytest.raises(SessionError, match="timeout"):
            store.append([said(2)])

    with table_locked(url), ThreadPoolExecutor(30) as threads:
        list(threads.map(fail_to_write, stores))
        for store in stores:
            assert texts(store) == ["m1"]
            with pytest.raises(SessionLockedError):
                elsewhere(url, store.session_id).lock()
    for store in stores:
        store.append([said(2, "again")])
        store.unlock()
        assert texts(store) == ["m1", "again"]


def test_a_pooler_in_statement_mode_is_refused_by_name(url):
    with pgbouncer(url, "statement") as pooled, pytest.raises(SessionError, match="PgBouncer"):
        PostgresStore(pooled).lock()


@pytest.mark.parametrize("mode", ["direct", "transaction"])
def test_the_servers_idle_timeouts_do_not_take_a_lock_away(url, mode):
    for name in ("idle_session_timeout", "idle_in_transaction_session_timeout"):
        sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {name} = 500")
    with contextlib.ExitStack() as stack:
        address = url if mode == "direct" else stack.enter_context(pgbouncer(url, mode))
        pool = stack.enter_context(psycopg_pool.ConnectionPool(address, min_size=6, open=True))
        store = writer(pool)
        time.sleep(1)
        with pytest.raises(SessionLockedError):
            elsewhere(url, store.session_id).lock()
        store.unlock()
        assert texts(write(PostgresStore(pool), said(1))) == ["m1"]


def test_a_restart_fails_neither_a_writer_nor_a_pool_of_dead_connections():
    with (
        running_postgres() as server,
        psycopg_pool.ConnectionPool(server.url, min_size=20, open=True) as pool,
    ):
        pool.wait()
        store = writer(server.url)
        server.stop("fast")
        (starting := threading.Timer(0.5, server.start)).start()
        store.append([said(2)])
        starting.join()
        store.unlock()
        assert texts(write(PostgresStore(pool, store.session_id), said(3))) == ["m1", "m2", "m3"]


def test_nothing_stays_open_once_no_session_is_locked(url):
    threads_before = threading.active_count()
    stores = [writer(url) for _ in range(40)]
    assert len(sql(url, f"SELECT pid {OTHERS}")) >= 1
    for store in stores:
        store.unlock()
    while sql(url, f"SELECT pid {OTHERS}") or threading.active_count() > threads_before:
        time.sleep(0.02)
