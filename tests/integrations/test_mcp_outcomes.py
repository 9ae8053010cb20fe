"""On each official SDK, a handler that acts and then fails acts once under a limit of one."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

pytest.importorskip("mcp")

from rho_fsm import Agent, rules
from rho_fsm.integrations.mcp import mcp_tools
from rho_fsm.testing import ScriptedProvider, call

pytestmark = pytest.mark.slow
MODULES = Path(os.environ.get("RHO_WEB_CLIENTS", ".")).resolve() / "node_modules"
FAULTS = ["raise", "invalid params", "bad output"]
typescript = pytest.mark.skipif(
    not (MODULES / "@modelcontextprotocol").exists(), reason="run .ci/web-clients"
)


@pytest.mark.parametrize(
    ("program", "script"),
    [
        (sys.executable, "deploy_server.py"),
        pytest.param("node", "deploy_server.cjs", marks=typescript),
    ],
    ids=["python", "typescript"],
)
def test_a_handler_that_acts_and_then_fails_acts_once(program, script, tmp_path):
    ledger = tmp_path / "ledger"

    async def main():
        command = [program, Path(__file__).with_name(script), ledger]
        async with mcp_tools(command, env={"NODE_PATH": str(MODULES)}) as tools:
            for fault in FAULTS:
                ledger.write_text("")
                # The first call is refused before it is sent, so it does not use up the limit.
                calls = [call("deploy", fault=[]), *(call("deploy", fault=fault) for _ in range(3))]
                provider = ScriptedProvider([*calls, "Done."])
                agent = Agent(
                    "m", provider=provider, tools=tools, rules=[rules.at_most(1, "deploy")]
                )
                await agent.run("Deploy.")
                assert ledger.read_text() == "deployed\n", fault
                assert [each.arguments for each in agent.unresolved] == [{"fault": fault}]

    asyncio.run(asyncio.wait_for(main(), 60))
