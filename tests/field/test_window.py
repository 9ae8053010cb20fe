"""Whatever a tool or a summariser gives, the next request fits, and the session goes on."""

import pytest

from rho_fsm import Policy, RunError
from rho_fsm.messages import Text
from rho_fsm.model import ProviderError, Reply
from rho_fsm.testing import call, monitored
from tests.runtime.rig import only, scripted

CUT_OFF = Reply([Text("Half a summ")], truncated=True)


@pytest.mark.parametrize("letter", ["x", "語"])
@pytest.mark.parametrize(("window", "count"), [(8_000, 1), (16_000, 2), (128_000, 11)])
def test_results_larger_than_the_window_are_clipped_to_fit_and_the_model_is_told(
    window, count, letter
):
    def fetch(size: int) -> str:
        return letter * size

    def server(request):
        if sum(len(message.text.encode()) for message in request.messages) / 3.5 > window:
            return ProviderError("too long", "overflow")
        return "Read."

    calls = [call("fetch", size=50_000)] * count + [call("fetch", size=300)]
    agent, provider = scripted(
        calls, default=server, tools=[fetch], policy=Policy(context_window=window)
    )
    with monitored(agent):
        assert agent.run_sync("Fetch").text == "Read."
    *large, small = [m.text for m in provider.requests[-1].messages if m.role == "toolResult"]
    assert len(large) == count and all("clipped to fit" in text for text in large)
    assert small == letter * 300


def with_history(*script, **policy):
    agent, provider = scripted("a" * 900, "b" * 900, *script, policy=Policy(**policy))
    agent.run_sync("q" * 900)
    agent.run_sync("r" * 900)
    return agent, provider


def test_a_summary_that_is_cut_off_is_asked_for_again_shorter():
    agent, provider = with_history(CUT_OFF, "Whole.", "Ok.", context_window=1200)
    with monitored(agent) as events:
        agent.run_sync("s" * 900)
    first, second = (int(r.messages[0].text.split()[-2]) for r in provider.requests[2:4])
    assert (only(events, "compaction")[0].entry.summary, second < first) == ("Whole.", True)


def test_a_second_cut_off_summary_fails_a_compaction_that_could_wait():
    agent, _ = with_history(CUT_OFF, CUT_OFF, context_window=1200)
    with pytest.raises(RunError, match="cut off"):
        agent.run_sync("s" * 900)
    assert "compaction" not in [entry.type for entry in agent.entries]


def test_a_second_cut_off_summary_is_kept_after_an_overflow():
    agent, _ = with_history(ProviderError("too long", "overflow"), CUT_OFF, CUT_OFF, "Ok.")
    with monitored(agent) as events:
        assert agent.run_sync("s").text == "Ok."
    assert "cut off here" in only(events, "compaction")[0].entry.summary
