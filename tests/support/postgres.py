"""Throwaway servers on loopback. For PostgreSQL, import `postgres_url` in a conftest.py."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import urllib.parse
from pathlib import Path

import pytest

PASSWORD = "throwaway-secret"


def _programs():
    on_path = shutil.which("initdb")
    if on_path:
        return Path(on_path).parent
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(debian, key=lambda path: float(path.parents[1].name), default=None)
    if newest is None:
        pytest.skip("PostgreSQL is not installed: no initdb on PATH or in /usr/lib/postgresql")
    return newest.parent


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _user():
    return "nobody" if os.geteuid() == 0 else None  # The servers refuse to run as root.


@contextlib.contextmanager
def _folder():
    # Not pytest's own temp folder, which no other user may enter.
    with tempfile.TemporaryDirectory(prefix="rho-postgres-") as folder:
        if _user():
            shutil.chown(folder, _user())
        yield Path(folder)


def _at_port(url, port):
    parts = urllib.parse.urlsplit(url)
    return parts._replace(netloc=f"rho:{PASSWORD}@127.0.0.1:{port}").geturl()


def sql(url, statement):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


class Postgres:
    def __init__(self, folder):
        self._folder, self._programs, self._port = folder, _programs(), _free_port()
        self.url = f"postgresql://rho:{PASSWORD}@127.0.0.1:{self._port}/postgres"
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        login = ["-U", "rho", "--pwfile=password", "--auth=scram-sha-256"]
        self._run("initdb", *login, "--encoding=UTF8", "--no-locale", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -c unix_socket_directories="
        self._run("pg_ctl", "start", "--wait", "-l", "log", "-o", options)

    def stop(self, mode="immediate"):
        """By default as in a crash."""
        self._run("pg_ctl", "stop", "--wait", "-m", mode)

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", "data", *arguments]
        done = subprocess.run(
            command, cwd=self._folder, user=_user(), capture_output=True, text=True
        )
        if done.returncode:
            log = self._folder / "log"
            pytest.fail(f"{program}: {done.stderr}{log.read_text() if log.exists() else ''}")


@contextlib.contextmanager
def running_postgres():
    """A server with default limits."""
    pytest.importorskip("psycopg")
    _programs()
    with _folder() as folder:
        server = Postgres(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres_url():
    """The URL of a server that lasts for the test run."""
    with running_postgres() as server:
        yield server.url


@contextlib.contextmanager
def pgbouncer(url, mode):
    """Gives the URL of the same database through PgBouncer."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip("PgBouncer is not installed")
    port = _free_port()
    with _folder() as folder:
        (folder / "users").write_text(f'"rho" "{PASSWORD}"\n')
        (folder / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={urllib.parse.urlsplit(url).port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = users\npool_mode = {mode}\n"
        )
        with subprocess.Popen([program, "-q", "ini"], cwd=folder, user=_user()) as child:
            try:
                while not _listens(port):
                    assert child.poll() is None, "PgBouncer did not start"
                    time.sleep(0.02)
                yield _at_port(url, port)
            finally:
                child.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Relay:
    """A network between a client and the server, which fails on request. Connect to `url`.

    `fault` strikes the next message that holds `trigger`: "request" cuts the connection before
    the server has it, "answer" cuts it when the server has answered, and "silence" drops it and
    all that follows without closing anything.
    """

    def __init__(self, url):
        self.fault, self.trigger = None, b"INSERT INTO rho_fsm_lines"
        self._server = ("127.0.0.1", urllib.parse.urlsplit(url).port)
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.url = _at_port(url, self._sockets[0].getsockname()[1])
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for each in self._sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = (
                    self._sockets[0].accept()[0],
                    socket.create_connection(self._server),
                )
                self._sockets += [client, server]
                struck = []
                for ends in ((client, server, struck, True), (server, client, struck, False)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, struck, to_server):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if to_server and self.fault and self.trigger in data:
                    struck.append(self.fault)
                    self.fault = None
                if struck == ["request" if to_server else "answer"]:
                    break
                if struck != ["silence"]:
                    sink.sendall(data)
        for each in (source, sink):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
