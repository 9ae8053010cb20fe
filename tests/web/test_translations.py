"""The translations alone, which need no extra."""

import subprocess
import sys

import pytest

from rho_fsm import Agent, Policy
from rho_fsm.errors import ConfigError
from rho_fsm.messages import Thinking, ToolCall
from rho_fsm.model import Delta, ProviderError, Reply
from rho_fsm.testing import ScriptedProvider, call, run_on_virtual_time
from rho_fsm.web import to_ag_ui, to_vercel
from tests.web.support import of_type, violations

RETRIED = [[Thinking("Hm"), "Wrong", ProviderError("lost", kind="transient")], "Right"]


def events_of(agent, text="Hi"):
    async def read():
        return [event async for event in agent.stream(text, wait_for_approval=False)]

    return run_on_virtual_time(read())


def scripted(script, **settings):
    return Agent("m", provider=ScriptedProvider(script), **settings)


def test_a_snapshot_takes_back_an_attempt_and_keeps_the_history_that_it_was_given():
    agent = scripted(["First", *RETRIED])
    events_of(agent, "One")
    history = agent.entries
    stream = to_ag_ui(events_of(agent, "Two"), history=history)
    shown = [m["content"] for m in of_type(stream, "MESSAGES_SNAPSHOT")[-1]["messages"]]
    assert (shown, violations(stream)) == (["One", "First", "Two", ""], [])


def test_version_7_resets_the_step_and_version_6_never_sees_the_attempt():
    events = events_of(scripted(RETRIED))
    said = [c.get("delta", c["type"]) for c in to_vercel(events) if "id" not in c or "delta" in c]
    assert said == [
        "start",
        "start-step",
        "Hm",
        "Wrong",
        "reset-step",
        "Right",
        "finish-step",
        "finish",
    ]
    assert [c["delta"] for c in to_vercel(events, sdk_version=6) if "delta" in c] == ["Right"]
    with pytest.raises(ConfigError, match="6 or 7"):
        to_vercel(events, sdk_version=5)


def test_arguments_that_streamed_wrongly_are_replaced_by_the_real_ones():
    class Model:
        name = api = "scripted"

        async def stream(self, request):
            yield Delta("other", '{"value": 1}', 0, "final_result")
            yield Reply((ToolCall("c", "final_result", {"value": 2}),))

    agent = Agent("m", provider=Model(), output=int, policy=Policy(stream_tool_calls=True))
    stream = to_ag_ui(events_of(agent))
    told = [event.get("delta", "snapshot") for event in stream if {"delta", "messages"} & {*event}]
    assert (told, violations(stream)) == (['{"value": 1}', "snapshot", '{"value":2}'], [])


def test_a_limit_is_named():
    agent = scripted([call("missing")], policy=Policy(max_iterations=1))
    assert to_ag_ui(events_of(agent))[-1]["code"] == "max_iterations"


@pytest.mark.slow
def test_without_the_extra_only_the_applications_are_refused():
    code = "import sys; sys.modules['starlette'] = sys.modules['ag_ui'] = None; "
    code += "from rho_fsm import web; print(web.to_ag_ui([])); web.vercel(print)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout.strip(), "rho-fsm[web]" in done.stderr) == ("[]", True)
