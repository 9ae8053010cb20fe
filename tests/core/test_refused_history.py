"""When a provider refuses a history, a plainer form is found, whatever the refusal says."""

import pytest

from rho_fsm import Agent, RunError, rules
from rho_fsm.messages import HostedCall, Text, Thinking, ToolCall
from rho_fsm.model import ProviderError, Reply
from rho_fsm.sessions import MemoryStore
from rho_fsm.testing import monitored, run_on_virtual_time


class Fussy:
    """Gives `replies` in turn, and refuses any request with a block that it `dislikes`."""

    def __init__(self, dislikes, *replies):
        self.status = 400
        self.dislikes, self.replies, self.requests = dislikes, list(replies), []

    async def stream(self, request):
        self.requests.append(request)
        if any(self.dislikes(block) for each in request.messages for block in each.content):
            raise ProviderError("no", status=self.status)
        yield self.replies.pop(0) if self.replies else Reply([Text("Done.")])


def add(a: int) -> int:
    return a + 1


def run(model, text, store=None, **settings):
    agent = Agent("m", provider=model, tools=[add], session=store, **settings)
    with monitored(agent):
        run_on_virtual_time(agent.run(text))
    return agent


ADDS = Reply([Thinking("Hm.", "signed"), ToolCall("c", "add", {"a": 1})])


@pytest.mark.parametrize(("kind", "requests"), [(Thinking, 3), (ToolCall, 4)])
def test_the_form_that_was_accepted_is_kept_in_later_processes(kind, requests):
    model = Fussy(lambda block: isinstance(block, kind), ADDS)
    store = run(model, "Add.").store
    assert len(model.requests) == requests and "2" in model.requests[-1].messages[-1].text
    run(model, "Again.", store)
    assert len(model.requests) == requests + 1
    assert store.load()[1].message.content == ADDS.content


def test_a_prompt_that_is_filtered_does_not_spoil_the_next():
    model = Fussy(lambda block: block == Text("Bad."))
    store = run(model, "Hello.").store
    with pytest.raises(RunError):
        run(model, "Bad.", store)
    run(model, "Good.", store)
    texts = [each.text for each in model.requests[-1].messages]
    assert (texts[0], "Left out" in texts[2], texts[3]) == ("Hello.", True, "Good.")


def test_a_request_that_is_refused_in_every_form_fails_after_a_few_tries():
    model = Fussy(lambda block: len(model.requests) > 1, ADDS)
    with pytest.raises(RunError):
        run(model, "Add.")
    assert len(model.requests) == 4


def test_rules_know_of_a_call_that_the_vendor_ran_and_a_paused_turn_goes_on():
    def web_search() -> None: ...

    searched = Reply([HostedCall("s", "web_search", {"query": "x"}, "A page.")], unfinished=True)
    model = Fussy(lambda block: False, searched, ADDS)
    rule = rules.never(add, after_reading=web_search)
    agent = Agent("m", provider=model, tools=[add, web_search], rules=[rule])
    assert agent.run_sync("Go.").entries[-2].message.cause == "refused"


def test_a_prompt_that_the_model_refused_does_not_spoil_the_next():
    model, store = Fussy(lambda block: block == Text("Rude.")), MemoryStore()
    model.status = 200
    with pytest.raises(RunError):
        run(model, "Rude.", store)
    assert len(model.requests) == 1
    assert run(model, "Polite.", store).entries[-1].message.text == "Done."
