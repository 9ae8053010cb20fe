"""A provider's credentials stay in the worker."""

import httpx
import pytest

pytest.importorskip("temporalio")

from rho_fsm import Agent, Policy
from rho_fsm.providers import Azure
from tests.integrations.temporal.rig import as_bytes, in_loop
from tests.providers.cloud_rig import AzureCredential, Transport

pytestmark = pytest.mark.slow


@in_loop
async def test_a_token_that_the_server_echoes_stays_out_of_the_history(site):
    transport = Transport(lambda sent: httpx.Response(500, text=sent.headers["authorization"]))
    provider = Azure(
        base_url="https://a.test", credentials=AzureCredential(), client=transport.client
    )
    served = Agent("gpt-5.5", provider=provider, policy=Policy(retry_base=0))
    async with site.remote(served) as agent:
        assert (await agent.run("Hello")).text == "ok"
    history = b"".join(map(as_bytes, await site.histories(agent.session_id)))
    assert b"Bearer [redacted]" in history and b"s3cret" not in history
