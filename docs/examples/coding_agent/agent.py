"""The coding agent: its rules, what we claim of it, its tools and its helper."""

import os
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

from rho_fsm import Agent, ToolOutput, rules, tool
from rho_fsm.errors import UnknownOutcomeError
from rho_fsm.ledger import Ledger
from rho_fsm.providers import Provider
from rho_fsm.sessions import SessionStore
from rho_fsm.tools import Tool, to_tool, workspace_tools

SYSTEM = """You fix bugs in this repository. Have the researcher read the issue, change the code
under src/, run the tests, and push. Deploy only if you are asked to."""

READERS = ["read_issue", "read_page"]  # They bring in text that a stranger may have written.
# `bash` and `run_tests` run code that the model wrote, and that code can reach the network.
SENDERS = ["push", "deploy", "comment", "bash", "run_tests"]

# The agent enforces these, whatever the model asks for. They hold for the researcher too.
RULES = [
    rules.requires("edit", after="read", same="path", name="Edit only what was read."),
    # A rule sees the path with `..` and links resolved, relative to the checkout.
    rules.only_if(
        ["write", "edit"], lambda path: path.startswith("src/"), name="Write only under src/."
    ),
    rules.requires(
        "push", after="run_tests", since=["write", "edit", "bash"], name="Push only tested code."
    ),
    rules.never(
        SENDERS, after_reading=READERS, otherwise="ask", name="After outside text, ask to send."
    ),
    rules.at_most(
        3, "deploy", within=timedelta(hours=1), scope="shared", name="Three deploys an hour."
    ),
]

# Nothing enforces these. `verify` proves that they follow from the rules.
CLAIMS = [
    rules.requires("edit", after=["read", "write"], same="path"),
    rules.only_if("write", lambda path: path.startswith("src/")),
    rules.requires("push", after="run_tests", since="edit"),
    rules.never("comment", after="read_issue", otherwise="ask"),
    rules.at_most(6, "deploy", within=timedelta(minutes=30), scope="shared"),
]


def checkout_tools(root: Path, test_command: str) -> list[Tool]:
    """The tools that work on one Git checkout, which no other session may share."""

    # The tests are the model's code too, so they get none of this process's keys.
    keyless = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}

    def run(*command: str, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            cwd=root,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=600,
            check=False,
        )

    @tool(exclusive=True)
    def run_tests() -> ToolOutput:
        """Run the project's tests."""
        done = run("sh", "-c", test_command, env=keyless)
        # An error takes no effect, so only a pass satisfies the rule about pushing.
        return ToolOutput(done.stdout or "[No output.]", is_error=done.returncode != 0)

    @tool(exclusive=True)
    def push(message: str) -> str:
        """Commit the changes with this message, and push the branch."""
        commit = ["commit", "--all", "--allow-empty", f"--message={message}"]
        for words in (["add", "src"], commit, ["push", "origin", "HEAD"]):
            if (done := run("git", *words)).returncode:
                raise UnknownOutcomeError(done.stdout)
        return "Pushed."

    read, write, edit, bash = workspace_tools(root, ["read", "write", "edit", "bash"])
    # The rules take the place of an approval for each change. Each command still needs one.
    changes = [tool(each, needs_approval=False) for each in (write, edit)]
    return [read, *changes, bash, to_tool(run_tests), to_tool(push)]


def make_agent(
    tools: Sequence[Tool],
    ledger: Ledger,
    model: str = "stand-in",
    provider: Provider | None = None,
    session: SessionStore | None = None,
) -> Agent[str]:
    """`tools` are a checkout's and the forge's. Those that read outside text go to the helper."""
    researcher = Agent(
        model,
        provider=provider,
        system="Read the issues and pages that you are asked about, and sum them up.",
        tools=[each for each in tools if each.name in READERS],
    )
    research = researcher.as_tool("research", "Have issues or the wiki read.", nested=True)
    return Agent(
        model,
        provider=provider,
        system=SYSTEM,
        tools=[*(each for each in tools if each.name not in READERS), research],
        rules=RULES,
        ledger=ledger,
        session=session,
    )


@asynccontextmanager
async def open_agent(provider: Provider | None = None) -> AsyncIterator[Agent[str]]:
    """The agent for the current folder, for as long as the forge's server runs."""
    from rho_fsm.integrations.mcp import mcp_tools

    # The ledger is outside the checkout, so that the sessions of every checkout share it.
    home = Path(os.environ.get("CODING_AGENT_HOME", Path.home() / ".coding_agent"))
    home.mkdir(parents=True, exist_ok=True)
    model = os.environ.get("RHO_MODEL", "anthropic:claude-sonnet-5-5")
    local = checkout_tools(Path.cwd(), os.environ.get("TEST_COMMAND", "pytest -q"))
    server = [sys.executable, Path(__file__).with_name("forge.py"), home / "forge.log"]
    with Ledger(home / "ledger") as ledger:
        async with mcp_tools(server) as served:
            yield make_agent([*local, *served], ledger, model, provider)
