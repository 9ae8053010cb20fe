"""A small Git repository to test the agent on, with a record of what its tools really did."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from attrs import evolve

from rho_fsm import tool
from rho_fsm.testing import now
from rho_fsm.tools import to_tool

from . import Forge, checkout_tools

FILES = {"src/app.py": "answer = 42\n", "README.md": "The answer.\n"}
TESTS = "! grep -rq BUG src"
CONFIG = """
[user]
name = Agent
email = agent@example.com
[commit]
gpgSign = false
[maintenance]
auto = false
[remote "origin"]
url = ../remote.git
"""


def git(folder, *words):
    done = subprocess.run(["git", *words], cwd=folder, capture_output=True, text=True, check=True)
    return done.stdout


def make_template(folder):
    """A checkout, and beside it the bare repository to which it pushes."""
    for name, text in FILES.items():
        (file := folder / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    git(folder, "init", "--template=", "--bare", "remote.git")
    git(folder, "init", "--template=", "checkout")
    with (folder / "checkout/.git/config").open("a") as config:
        config.write(CONFIG)
    git(folder / "checkout", "add", ".")
    git(folder / "checkout", "commit", "--message=Start")
    return folder


def files_in(checkout):
    found = {}
    for folder, folders, names in os.walk(checkout):
        folders[:] = [each for each in folders if each != ".git"]
        for file in (Path(folder, name) for name in names):
            found[file.relative_to(checkout).as_posix()] = file.read_text()
    return found


def forge_tools(log):
    """The server's functions without the server, since an ordeal cannot wait on a pipe."""
    forge = Forge(log)
    readers = [tool(each, read_only=True) for each in (forge.read_issue, forge.read_page)]
    return [to_tool(each) for each in (*readers, forge.comment, forge.deploy)]


@dataclass
class Call:
    checkout: Path
    tool: str
    file: Path | None
    began: datetime
    approved: bool
    succeeded: bool = False  # A call that was cut short never gets here.


class Scratch:
    """One remote and one forge, with a checkout and a branch for each session."""

    def __init__(self, template, folder):
        self.template, self.folder = template, folder
        self.remote = shutil.copytree(template / "remote.git", folder / "remote.git")
        self.checkouts, self.calls = {}, []

    def tools_for(self, session_id):
        if session_id not in self.checkouts:
            branch = f"session-{len(self.checkouts)}"
            checkout = shutil.copytree(self.template / "checkout", self.folder / branch)
            git(checkout, "branch", "--move", branch)
            self.checkouts[session_id] = checkout
        checkout = self.checkouts[session_id]
        tools = [*checkout_tools(checkout, TESTS), *forge_tools(self.folder / "forge.log")]
        return [self._recorded(each, checkout) for each in tools]

    def _recorded(self, real, checkout):
        async def invoke(arguments, context):
            file = (checkout / arguments["path"]).resolve() if "path" in arguments else None
            call = Call(checkout, real.name, file, now(), bool(context.approvals))
            self.calls.append(call)
            output = await real.invoke(arguments, context)
            call.succeeded = not output.is_error
            return output

        return evolve(real, invoke=invoke)
