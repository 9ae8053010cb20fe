"""Real connections: clients that leave, threads that are busy, and several servers."""

import asyncio
import contextlib
import uuid

import httpx
import pytest

from rho_fsm import Agent
from rho_fsm.messages import Text
from rho_fsm.model import Delta, Reply
from rho_fsm.sessions import FileStore
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.verify import check_trace
from rho_fsm.web import ag_ui, vercel
from tests.support.postgres import postgres_url  # noqa: F401
from tests.web.support import chat_input, events_in, run_input, serving, ui_user, user

pytestmark = pytest.mark.slow
fastapi = pytest.importorskip("fastapi")


def new_client():
    return httpx.AsyncClient(
        limits=httpx.Limits(max_connections=None), timeout=120, trust_env=False
    )


async def until(holds):
    async with asyncio.timeout(60):
        while not await holds():
            await asyncio.sleep(0.05)


@pytest.mark.parametrize(("count", "middleware"), [(200, False), (20, True)])
def test_clients_that_leave_in_mid_reply_leave_nothing_behind(tmp_path, count, middleware):
    streaming, everyone = set(), asyncio.Event()

    class Model:
        """Every first reply stops half way until all are there. A leaver's never ends."""

        name = api = "scripted"

        async def stream(self, request):
            yield Delta("text", "Half ")
            if (prompt := request.messages[-1].text) != "again":
                streaming.add(prompt)
                if len(streaming) == count:
                    everyone.set()
                await everyone.wait()
                yield Delta("text", "NOW")
                await asyncio.sleep(600 if int(prompt) % 2 else 0)
            yield Reply((Text("Half NOW done"),))

    def make_agent(request, thread_id):
        return Agent("m", provider=Model(), session=tmp_path / thread_id)

    app = fastapi.FastAPI()
    app.mount("/agent", ag_ui(make_agent))
    app.mount("/chat", vercel(make_agent))
    if middleware:  # It passes a disconnection on in its own way.
        app.middleware("http")(lambda request, call_next: call_next(request))

    @app.get("/tasks")
    async def tasks():
        return len(asyncio.all_tasks())

    def request(url, number, text):
        if number % 4 < 2:
            return "POST", f"{url}/agent/", run_input(user(text, text), thread=str(number))
        return "POST", f"{url}/chat/", chat_input(ui_user(text, text), thread=str(number))

    async def talk(client, url, number, text, leaves):
        *target, body = request(url, number, text)
        async with client.stream(*target, json=body) as response:
            assert response.status_code == 200
            lines = []
            async with contextlib.aclosing(response.aiter_lines()) as arriving:
                async for line in arriving:
                    if leaves and "NOW" in line:
                        return
                    lines.append(line)
        assert events_in("\n".join(lines))[-1]["type"] in ("RUN_FINISHED", "finish")

    async def main(url, server):
        async with new_client() as client:
            at_rest = (await client.get(f"{url}/tasks")).json()

            async def rests():
                return (await client.get(f"{url}/tasks")).json() == at_rest

            await asyncio.gather(*(talk(client, url, n, str(n), n % 2) for n in range(count)))
            await until(rests)
            await asyncio.gather(*(talk(client, url, n, "again", False) for n in range(count)))

        async def closed():
            return not server.server_state.connections and not server.server_state.tasks

        await until(closed)

    with serving(app) as (url, server):
        asyncio.run(main(url, server))
    for number in range(count):
        store = FileStore(tmp_path / str(number))
        store.lock()
        replies = [e.message for e in store.load() if e.type == "message"][1::2]
        store.unlock()
        assert [r.stop_reason for r in replies] == ["aborted" if number % 2 else "stop", "stop"]
        assert check_trace(store).ok


def test_two_servers_over_postgresql_run_a_request_once(postgres_url):  # noqa: F811
    from rho_fsm.sessions.postgres import PostgresStore

    model, thread = ScriptedProvider([["Slowly", 600], "Quickly."]), str(uuid.uuid4())

    async def make_agent(request, thread_id):
        return Agent("m", provider=model, session=PostgresStore(postgres_url, thread_id))

    first = run_input(user("One"), thread=thread)
    second = run_input(user("Two", "u2"), thread=thread, tools=[{"name": "a", "description": ""}])

    async def main(one, other):
        async with new_client() as client:
            async with client.stream("POST", one, json=first):
                for url in (one, other):
                    async with client.stream("POST", url, json=first) as following:
                        assert following.status_code == 200
                    assert (await client.post(url, json=second)).status_code == 409
                while not model.requests:
                    await asyncio.sleep(0.01)

            await client.post(other, json=first)  # It follows the run until that has stopped.
            answers = await asyncio.gather(*(client.post(u, json=second) for u in [one, other] * 4))
            assert {answer.status_code for answer in answers} - {409} == {200}
            assert all("Quickly." in answer.text for answer in answers if answer.is_success)

    with serving(ag_ui(make_agent)) as (one, _), serving(ag_ui(make_agent)) as (other, _):
        asyncio.run(main(one, other))
    assert len(model.requests) == 2


def test_a_run_that_a_server_left_as_it_shut_down_goes_on_in_the_next(postgres_url):  # noqa: F811
    from rho_fsm.sessions.postgres import PostgresStore

    paid, thread = [], str(uuid.uuid4())
    model = ScriptedProvider([["Paying.", 0.5, call("pay")], "Done."])

    def pay() -> str:
        paid.append(1)
        return "Paid."

    def make_agent(request, thread_id):
        store = PostgresStore(postgres_url, thread_id)
        return Agent("m", provider=model, tools=[pay], session=store)

    with (
        serving(ag_ui(make_agent)) as (later, _),
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        with (
            serving(ag_ui(make_agent)) as (url, _),
            client.stream("POST", url, json=run_input(user("Pay"), thread=thread)) as response,
        ):
            next(line for line in response.iter_lines() if "Paying." in line)
        assert paid == []
        events = events_in(client.post(later, json=run_input(thread=thread)).text)
    assert (events[-1]["outcome"]["type"], paid, len(model.requests)) == ("success", [1], 2)
