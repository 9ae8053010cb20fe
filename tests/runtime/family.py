"""A parent, a child and a grandchild, for a real process to take one step further.

Run as `python -m tests.runtime.family FOLDER [CALL_ID]`. The file `deeds` notes all that runs.
"""

import os
import sys
from pathlib import Path

from rho_fsm import Agent, Approve, ToolContext, tool
from rho_fsm.testing import ScriptedProvider, call, monitored


def note(folder, deed):
    with (folder / "deeds").open("a") as file:
        file.write(deed + "\n")


async def prepare(who: str, context: ToolContext[Path]) -> None:
    note(context.deps, f"{who} prepares")


@tool(needs_approval=True)
async def pay(amount: int, context: ToolContext[Path]) -> str:
    note(context.deps, f"pay {amount}")
    if os.environ.get("DIE_WHILE_PAYING"):
        os._exit(9)
    return f"paid {amount}"


def member(who, folder, then, tools, **settings):
    def answer(request):
        note(folder, f"{who} thinks")
        steps = [call("prepare", who=who), then, request.messages[-1].text.splitlines()[-1:]]
        return steps[sum(message.role == "assistant" for message in request.messages)]

    provider = ScriptedProvider(default=answer)
    return Agent("m", provider=provider, tools=[prepare, *tools], **settings)


def family(folder):
    down = call("down", task="Pay.")
    grandchild = member("grandchild", folder, call("pay", amount=100), [pay])
    child = member("child", folder, down, [grandchild.as_tool("down", "", nested=True)])
    tools = [child.as_tool("down", "", nested=True)]
    return member("parent", folder, down, tools, deps=folder, session=folder / "session.jsonl")


if __name__ == "__main__":
    agent, answers = family(Path(sys.argv[1])), sys.argv[2:]
    with monitored(agent):
        if agent.entries:
            result = agent.resume_sync(dict.fromkeys(answers, Approve({"amount": 40})))
        else:
            result = agent.run_sync("Pay.")
    print(*[call.id for call in result.pending] or [result.text])
