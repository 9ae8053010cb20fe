"""`--agent` with an async context manager, and the previews of an agent's own workspace tools."""

from contextlib import asynccontextmanager

import anyio
import pytest

from rho_fsm import Agent, rules, tool
from rho_fsm.cli._approval import question
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.tools import workspace_tools
from tests.cli.test_run import _in_an_empty_folder, rho  # noqa: F401

STEPS = []


def pay() -> str:
    return STEPS[-1]


@asynccontextmanager
async def opened():
    is_open = rules.only_if(pay, lambda steps=rules.DEPS: steps[-1] == "entered")
    model = ScriptedProvider([call("pay"), lambda request: request.messages[-1].text])
    async with anyio.create_task_group():  # It must be left by the task that entered it.
        STEPS.append("entered")
        try:
            yield Agent("any", provider=model, tools=[pay], rules=[is_open], deps=STEPS)
        finally:
            STEPS.append("left")


@asynccontextmanager
async def failing():
    raise OSError("no server")
    yield


async def undecorated():
    yield


@pytest.mark.parametrize(
    "command",
    [
        ["run", "Pay."],
        ["chat"],
        ["diagram"],
        ["sample", "--count", "1"],
        pytest.param(["verify"], marks=pytest.mark.slow),
    ],
    ids=lambda command: command[0],
)
def test_a_command_enters_it_and_leaves_it(command):
    STEPS.clear()
    done = rho(*command, "--agent", f"{__name__}:opened", input="Pay.\n")
    assert (done.exit_code, STEPS) == (0, ["entered", "left"]), done.output


def test_it_is_open_while_tools_run_and_while_an_audit_reads_its_deps():
    assert (
        rho("run", "Pay.", "--agent", f"{__name__}:opened", "--session", "s").stdout == "entered\n"
    )
    assert rho("check", "s", "--agent", f"{__name__}:opened").exit_code == 0


@pytest.mark.parametrize("command", [["run", "Pay."], ["diagram"]])
@pytest.mark.parametrize(
    ("name", "told"), [("failing", "no server"), ("undecorated", "asynccontextmanager")]
)
def test_one_that_cannot_be_entered_is_explained(command, name, told):
    done = rho(*command, "--agent", f"{__name__}:{name}")
    assert done.exit_code == 2 and told in done.stderr


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_approval_shows_the_diff_in_the_tools_own_workspace(tmp_path, is_nested):
    (root := tmp_path / "elsewhere").mkdir()
    (root / "a.txt").write_text("old\n")
    change = tool(workspace_tools(root, ["edit"])[0], name="change")
    model = ScriptedProvider([call("change", path="a.txt", old="old", new="new")])
    agent = Agent("any", provider=model, tools=[change])
    if is_nested:
        helper = agent.as_tool("helper", "Helps.", nested=True)
        agent = Agent("any", provider=ScriptedProvider([call("helper", task="a")]), tools=[helper])
    (waiting,) = agent.run_sync("Go").pending
    assert {"  | -old", "  | +new"} <= {note.text for note in question(waiting, agent)}
