"""A session belongs to one thread."""

import shutil
from pathlib import Path

import pytest

from rho_fsm import Agent, sessions
from rho_fsm.errors import RefusedError
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import call
from tests.web.site import Site
from tests.web.support import run_input


def is_refused(response):
    return response.status_code == 500 and "session=" in response.json()["detail"]


def test_an_agent_without_a_session_is_refused(client):
    site = Site()
    site.make_agent = lambda *_: Agent("m", provider=site.model)
    assert is_refused(site.post(client.say("Pay")))
    assert site.model.requests == []


def test_one_agent_serves_one_thread_even_if_its_session_is_swapped(client):
    site = Site("One.", "Two.")
    agent = site.make_agent(None, "t")
    site.make_agent = lambda *_: agent
    site.events(client.say("Mine"))
    assert is_refused(site.post(client.say("Theirs", "u2", thread="other")))
    agent.configure(session=MemoryStore())
    assert is_refused(site.post(client.say("Theirs", "u2", thread="other")))


def test_a_stored_session_is_neither_read_nor_written_by_another_thread(client, tmp_path):
    site = Site("One.")
    site.store = tmp_path / "shared.jsonl"  # Each request opens it anew, as another process would.
    site.events(client.say("Mine"))
    stored = site.store.read_bytes()
    for body in (client.say("Theirs", "u2", thread="other"), run_input(thread="other")):
        assert is_refused(site.post(body))
    assert site.store.read_bytes() == stored


def test_a_session_from_elsewhere_goes_to_the_first_thread_that_writes(client):
    site = Site(call("pay", cents=99), "Done.")
    [waiting] = site.make_agent(None, "t").run_sync("Pay").pending
    site.events(client.approve(waiting.id, {"cents": 99}))
    assert site.paid == [99]
    assert is_refused(site.post(run_input(thread="other")))


def test_a_session_from_before_threads_were_recorded_goes_on(client, tmp_path):
    site = Site("Done.")
    site.store = shutil.copy(Path(__file__).parents[1] / "stored" / "web-1.jsonl", tmp_path)
    [id] = client.waiting(site.events(client.say("Pay")))  # Still known as a repeat.
    site.events(client.approve(id, {"cents": 99}))
    assert (site.paid, site.context[0]) == ([99], "Pay")
    assert is_refused(site.post(run_input(thread="other")))


def test_a_fork_can_go_to_another_thread(client):
    site = Site("One.", "Two.")
    site.events(client.say("Hi"))
    site.store = sessions.fork(site.store)
    site.events(client.say("More", "u2", thread="other"))
    assert site.context == ["Hi", "One.", "More"]
    assert is_refused(site.post(run_input(thread="t")))


@pytest.mark.parametrize("thread", ["../x", "/tmp/x", "..", "a\\b", "C:x", "a\0b"])
def test_a_thread_id_that_could_name_another_folder_never_reaches_make_agent(client, thread):
    site = Site()
    site.make_agent = lambda *_: pytest.fail("make_agent was called")
    assert site.post(client.say("Hi", thread=thread)).status_code == 422


def test_a_hosted_agent_cannot_be_moved_to_another_session():
    agent = Site().make_agent(None, "t")
    own = agent.store
    with agent.hosted(MemoryStore()):
        for move in (
            lambda: agent.configure(session=MemoryStore()),
            lambda: setattr(agent, "store", MemoryStore()),
            agent.hosted(MemoryStore()).__enter__,
        ):
            with pytest.raises(RefusedError):
                move()
    assert agent.store is own
