"""Fixtures for a real llama.cpp server, on the model that RHO_TEST_GGUF names.

Import `gguf_file` and `llama` into a conftest.py. Run as a script, this file is the server.
"""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

CONTEXT_TOKENS = 2048


@dataclass
class Llama:
    address: str
    key: str

    def base_url(self, api="chat"):
        return self.address if api == "anthropic" else f"{self.address}/v1"

    def provider(self, api="chat"):
        """At temperature 0, so that a small model does the same thing each time."""
        from tests.support.server import adapter

        options = {"api_key": self.key, "extra_body": {"temperature": 0}}
        return adapter(api)(base_url=self.base_url(api), **options)


@pytest.fixture(scope="session")
def gguf_file():
    if not (path := os.environ.get("RHO_TEST_GGUF")):
        pytest.skip("RHO_TEST_GGUF is unset: python -m tests.support.build_gguf makes the file")
    pytest.importorskip("xllamacpp")
    return os.path.abspath(path)


@pytest.fixture(scope="session")
def llama(gguf_file):
    with serving(gguf_file, CONTEXT_TOKENS) as server:
        yield server


@contextmanager
def serving(path, context_tokens):
    key = secrets.token_hex()
    command = [sys.executable, "-P", __file__, path, key, str(context_tokens)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            address = process.stdout.readline().decode().strip()
            assert address.startswith("http://127.0.0.1:"), "llama.cpp did not start"
            yield Llama(address, key)
        finally:
            process.kill()


def serve_until_stdin_closes(path, key, context_tokens):
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = path
    params.api_keys = [key]
    params.hostnames = ["127.0.0.1"]
    params.n_ctx = int(context_tokens)
    # Its threads spin while they wait for each other, which crawls on a busy machine.
    threads = max(1, (os.cpu_count() or 1) // 2)
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    params.ui = False
    params.offline = True
    params.verbosity = 0
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    serve_until_stdin_closes(*sys.argv[1:])
