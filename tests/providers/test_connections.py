import asyncio
import gc
import socket
import ssl
import subprocess
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from shutil import which

import httpx
import pytest

from rho_fsm import Agent
from rho_fsm.providers import OpenAIChat, _pool
from tests.providers.rig import ask, collect, every_api, request, user
from tests.support.server import Drop, Fail, Say, Server

pytestmark = pytest.mark.filterwarnings(
    "error::ResourceWarning", "error::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture(autouse=True, scope="module")
def no_garbage_of_other_tests():
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        gc.collect()


@pytest.fixture(params=["own", "httpx", "aiohttp", "own aiohttp"])
def make_client(request):
    if request.param == "own aiohttp":
        pytest.importorskip("httpx_aiohttp")
        return lambda: "aiohttp"
    if request.param == "aiohttp":
        aiohttp_client = pytest.importorskip("httpx_aiohttp").HttpxAiohttpClient
        return lambda: aiohttp_client(verify=False)
    return lambda: httpx.AsyncClient(verify=False) if request.param == "httpx" else None


def run_with(make_client, server, work, api="chat"):
    async def main():
        client = make_client()
        try:
            return await work(server.provider(api, client=client))
        finally:
            if isinstance(client, httpx.AsyncClient):
                await client.aclose()

    return asyncio.run(main())


def in_turn(count):
    async def work(provider):
        return [await collect(provider) for _ in range(count)]

    return work


async def assert_nothing_left(server):
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await asyncio.to_thread(server.wait_until_quiet)


@every_api
def test_one_connection_serves_replies_and_failures_in_turn(api, make_client):
    with Server("a", Fail(429), "b") as server:
        outcomes = run_with(make_client, server, in_turn(3), api)
    assert [outcome.said("text") for outcome in outcomes] == ["a", "", "b"]
    assert server.connections == 1


@pytest.mark.parametrize("reads", [False, True])
def test_a_client_may_have_hooks_that_read_the_body_or_raise(reads):
    async def hook(response):
        if reads:
            await response.aread()
        response.raise_for_status()

    def make_client():
        return httpx.AsyncClient(verify=False, event_hooks={"response": [hook]})

    with Server("a", Fail(401), Fail(400, "prompt is too long")) as server:
        first, *failed = run_with(make_client, server, in_turn(3))
    assert first.said("text") == "a"
    assert [each.error.kind for each in failed] == ["fatal", "overflow" if reads else "fatal"]


def test_a_reused_connection_that_closes_gets_one_resend(make_client):
    with Server("a", Drop(), "b", Drop(), Drop()) as server:
        _, second, third = run_with(make_client, server, in_turn(3))
    assert (second.said("text"), third.error.kind, len(server.requests)) == ("b", "transient", 5)


def test_a_large_body_arrives_whole_when_it_is_sent_again(make_client):
    warnings.filterwarnings("ignore", "Sending a large body directly")  # aiohttp's own advice.
    text = "".join(f"{n:é<8}" for n in range(400_000))

    async def work(provider):
        return [await collect(provider, request(user(each))) for each in ("hi", text)]

    with Server("a", Drop(), "b") as server:
        _, second = run_with(make_client, server, work)
    assert (second.error, second.said("text")) == (None, "b")
    for sent in server.requests[1:]:
        assert sent.body["messages"][-1]["content"] == text
        assert "transfer-encoding" not in sent.headers


def test_a_new_connection_that_closes_gets_none(make_client):
    with Server(Drop(), "a") as server:
        (outcome,) = run_with(make_client, server, in_turn(1))
    assert (outcome.error.kind, len(server.requests)) == ("transient", 1)


def test_a_cut_stream_is_transient_and_the_next_starts_afresh(make_client):
    with Server(Say(["Hel", "lo"], cut=2), "Hello") as server:
        first, second = run_with(make_client, server, in_turn(2))
    assert (first.error.kind, second.said("text")) == ("transient", "Hello")


def test_a_refused_connection_is_transient():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        provider = OpenAIChat(base_url=f"http://127.0.0.1:{unlistening.getsockname()[1]}")
        assert ask(provider).error.kind == "transient"


@every_api
def test_a_body_kept_open_does_not_hold_up_the_reply(api):
    async def work(provider):
        assert (await collect(provider)).reply
        await assert_nothing_left(server)

    with Server(Say("a", keep_open=True)) as server:
        asyncio.run(work(server.provider(api)))


def test_a_clients_read_timeout_does_not_cut_a_slow_model():
    with Server(Say("a", gap=0.03)) as server:
        (outcome,) = run_with(
            lambda: httpx.AsyncClient(timeout=0.001, verify=False), server, in_turn(1)
        )
    assert outcome.reply


def test_leaving_a_stream_early_leaves_nothing(make_client):
    async def work(provider):
        stream = provider.stream(request())
        await anext(stream)
        await stream.aclose()
        for _ in range(5):  # A dropped generator would get a task on a later pass of the loop.
            assert asyncio.all_tasks() == {asyncio.current_task()}
            await asyncio.sleep(0)
        await assert_nothing_left(server)

    with Server(Say(["a", "b"], stall=3, pings=True)) as server:
        run_with(make_client, server, work)


async def cancel_at_each_pass(server, provider, cancels):
    """Returns once a cancellation has come after the first delta."""
    deltas, passes = [], 0

    async def read():
        async for delta in provider.stream(request()):
            deltas.append(delta)

    while not deltas:
        task = asyncio.create_task(read())
        passes += 1
        for _ in range(passes):
            await asyncio.sleep(0)
            await asyncio.to_thread(int) if passes > 40 else None  # Lets a slow server catch up.
        for _ in range(cancels):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task], timeout=10)
        assert task.cancelled(), passes
    await assert_nothing_left(server)


@pytest.mark.parametrize("cancels", [1, 2, 5])
def test_cancelling_at_any_point_leaves_nothing(cancels):
    with Server(default=Say("a", stall=2)) as server:
        asyncio.run(cancel_at_each_pass(server, server.provider(), cancels))
        gc.collect()


@pytest.fixture
def tls(tmp_path):
    if not which("openssl"):
        pytest.skip("openssl is not installed")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
        "-out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    yield context
    _pool._tls.cache_clear()


def test_https_checks_the_certificate_and_survives_a_cancelled_handshake(
    tls, tmp_path, monkeypatch
):
    with Server("ok", default=Say("a", stall=2), tls=tls) as server:
        error = ask(server.provider()).error
        assert (error.kind, "CERTIFICATE_VERIFY_FAILED" in str(error)) == ("fatal", True)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        _pool._tls.cache_clear()
        assert ask(server.provider()).said("text") == "ok"
        asyncio.run(cancel_at_each_pass(server, server.provider(), 1))
        gc.collect()


def test_a_loops_end_closes_its_connections_even_of_a_dropped_provider():
    async def use_and_drop():
        assert (await collect(server.provider())).reply

    with Server(default="a") as server:
        for _ in range(2):
            asyncio.run(use_and_drop())
            server.wait_until_quiet()
        gc.collect()


def test_one_provider_serves_a_crowd_on_several_loops_at_once():
    release = threading.Event()

    async def crowd():
        return await asyncio.gather(*[collect(provider) for _ in range(10)])

    with (
        Server(default=Say("a", stall=1, until=release)) as server,
        ThreadPoolExecutor() as threads,
    ):
        provider = server.provider()
        crowds = [threads.submit(asyncio.run, crowd()) for _ in range(3)]
        try:
            server.wait_for(lambda: len(server.requests) == 30)
        finally:
            release.set()
        assert all(outcome.reply for each in crowds for outcome in each.result())
        server.wait_until_quiet()


def test_closing_frees_connections_and_leaves_the_provider_usable(make_client):
    async def work(provider):
        await collect(provider)
        await provider.aclose()
        assert (await collect(provider)).reply

    with Server(default="a") as server:
        run_with(make_client, server, work)
    assert server.connections == (1 if isinstance(make_client(), httpx.AsyncClient) else 2)


def test_proxy_variables_are_honoured(monkeypatch):
    with Server("proxied") as proxy, Server("direct") as origin:
        monkeypatch.setenv("http_proxy", proxy.address)
        monkeypatch.setenv("no_proxy", "other.test")
        assert ask(origin.provider()).said("text") == "proxied"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert ask(origin.provider()).said("text") == "direct"


def test_a_login_in_the_address_is_sent():
    with Server("in") as server:
        base_url = server.base_url().replace("//", "//me:secret@")
        Agent("m", provider=OpenAIChat(base_url=base_url)).run_sync("Hi")
    assert server.requests[0].headers["authorization"] == "Basic bWU6c2VjcmV0"
