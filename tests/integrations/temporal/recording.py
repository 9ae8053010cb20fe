"""Records a session for test_replay.py: its activities, both timers and a continue-as-new."""

import asyncio
import gzip
import sys
import uuid

from rho_fsm import Policy, ToolContext, rules, tool
from rho_fsm.integrations.temporal import _wire
from rho_fsm.model import ProviderError
from rho_fsm.testing import call
from tests.integrations.temporal.rig import Site, scripted, until
from tests.integrations.temporal.test_replay import FOLDER, replay

ANONYMOUS = ("identity", "normalName", "binaryChecksum", "buildId")


@tool(needs_approval=True, idempotent=True)
def deploy() -> str:
    """Deploy."""
    return "deployed"


async def work(context: ToolContext) -> str:
    """Work until stopped."""
    context.update("working")
    await until(lambda: context.stopping)
    return "wound up"


def scrubbed(data):
    """Without the names that a worker makes from its process and host."""
    if isinstance(data, list):
        return [scrubbed(item) for item in data]
    if not isinstance(data, dict):
        return data
    if data.get("kind") == "TASK_QUEUE_KIND_STICKY":
        return {"name": "sticky", "kind": data["kind"]}
    return {key: scrubbed(value) for key, value in data.items() if key not in ANONYMOUS}


async def main(address, url, name):
    site = Site(address, url, f"recorded-{uuid.uuid4().hex[:8]}", FOLDER)
    served = scripted(
        ["Half a ", 0.3, ProviderError("busy", "transient")],
        [call("deploy"), call("deploy")],
        ProviderError("too long", "overflow"),
        "A summary.",
        *[call("deploy")] * 24,
        call("work"),
        tools=[deploy, work],
        policy=Policy(retry_base=0.01),
        rules=[rules.at_most(1, "work")],
        check_input=str.strip,
    )
    async with site.remote(served) as agent:
        await agent.load()
        await agent.set_model("another")
        paused = await agent.run("Deploy")
        await agent.set_system("Be brief.")
        await agent.notify("A notice.")
        agent.subscribe(lambda _, e: e.type == "tool_approval_request" and agent.approve(e.id))
        agent.subscribe(lambda _, e: e.type == "tool_execution_update" and agent.stop())
        result = await agent.resume({each.id: True for each in paused.pending})
    histories = [each.to_json_dict() for each in await site.histories(agent.session_id)]
    assert result.reason == "stopped" and len(histories) > 1
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"{name}.json.gz").open("xb") as file:
        file.write(gzip.compress(_wire.encode(scrubbed(histories)).encode(), mtime=0))
    feed = "".join(f"{line}\n" for line in await replay(name))
    (FOLDER / f"{name}.feed.gz").write_bytes(gzip.compress(feed.encode(), mtime=0))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
