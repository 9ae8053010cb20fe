"""A throwaway Temporal server, and worker processes. Import `temporal_address` in a conftest.py."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# By default the server hands out tasks 20 times a second, which is most of a turn's cost.
QUICK = ("history.transferProcessorMaxPollRPS=1000",)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(listener).getsockname()[1] for listener in listeners]


@contextlib.contextmanager
def temporal_server(settings=QUICK):
    """The address of a development server on loopback, with Temporal's default limits."""
    program = shutil.which("temporal")
    if program is None:
        pytest.skip(
            "Temporal is not installed: no `temporal` on PATH (conda-forge: temporalio-cli)"
        )
    port, metrics = map(str, free_ports(2))
    address = f"127.0.0.1:{port}"
    start = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port]
    start += [f"--dynamic-config-value={setting}" for setting in settings]
    probe = [program, "workflow", "count", "--address", address]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*start, "--metrics-port", metrics], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while subprocess.run(probe, capture_output=True).returncode:
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"the Temporal server did not start: {log.read()}")
                time.sleep(0.2)
            yield address
        finally:
            server.kill()
            server.wait()


@contextlib.asynccontextmanager
async def gate_before(address):
    """Another address for the server, and an event without which nothing passes to or from it."""
    is_open = asyncio.Event()
    is_open.set()

    async def carry(source, sink):
        with contextlib.closing(sink), contextlib.suppress(OSError):
            while data := await source.read(2**16):
                await is_open.wait()
                sink.write(data)

    async def accept(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    with contextlib.closing(await asyncio.start_server(accept, "127.0.0.1", 0)) as gate:
        yield f"127.0.0.1:{gate.sockets[0].getsockname()[1]}", is_open


@pytest.fixture(scope="session")
def temporal_address():
    pytest.importorskip("temporalio")
    with temporal_server() as address:
        yield address


@contextlib.contextmanager
def worker_processes(count, factory, address, url, task_queue, folder, cwd=ROOT, flags=()):
    """`rho-fsm worker` processes, by id, once they serve. Each writes a log in `folder`."""
    command = [sys.executable, "-m", "rho_fsm", "worker", factory, "--temporal", address]
    command += ["--postgres", url, "--task-queue", task_queue, *flags]
    logs = [Path(folder, f"{task_queue}-{time.monotonic_ns()}-{n}.log") for n in range(count)]
    workers = []
    try:
        for path in logs:
            with path.open("w") as log:
                env = os.environ | {"RHO_TEST_FOLDER": str(folder)}
                workers.append(subprocess.Popen(command, cwd=cwd, env=env, stderr=log))
        for worker, path in zip(workers, logs, strict=True):
            while "serving" not in path.read_text():
                assert worker.poll() is None, path.read_text()
                time.sleep(0.05)
        yield {worker.pid: worker for worker in workers}
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
