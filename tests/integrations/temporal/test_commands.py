"""`rho-fsm worker`, `rho-fsm run --temporal`, and the page that describes them."""

import asyncio
import json
import re
import subprocess
import sys

import pytest

pytest.importorskip("temporalio")

from click.testing import CliRunner

from rho_fsm.cli import main
from rho_fsm.errors import ConfigError
from rho_fsm.integrations.temporal import UnavailableError
from rho_fsm.testing import ScriptedProvider, assert_valid
from tests.integrations.temporal.rig import in_loop, record, scripted
from tests.support.temporal import ROOT, free_ports

APP = """
from rho_fsm import Agent
from rho_fsm.testing import ScriptedProvider
def make(): return Agent("any", provider=ScriptedProvider())
def nothing(): pass
def broken(): raise KeyError("SETTING")
"""


@pytest.fixture
def app(tmp_path, monkeypatch):
    (tmp_path / "an_app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("an_app", "MODULE:FACTORY"),
        ("an_app.py:make", "leave out the .py"),
        ("an_app:absent", "no function 'absent'"),
        ("an_app:nothing", "must return an Agent, not NoneType"),
        ("an_app:broken", "KeyError: 'SETTING'"),
        ("an_app:make", "cannot reach the Temporal server at 127.0.0.1"),
    ],
)
def test_a_worker_that_cannot_start_says_why(app, factory, message):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    options = ["--temporal", address, "--postgres", f"postgresql://{address}/none"]
    done = CliRunner().invoke(main, ["worker", factory, *options])
    assert done.exit_code == 2 and message in done.stderr


def test_without_the_extra_the_error_says_how_to_install_it():
    code = "import sys; sys.modules['temporalio'] = None; from rho_fsm.cli import main; main()"
    command = [sys.executable, "-c", code, "run", "Hi", "--temporal", "127.0.0.1:1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "'temporal' extra" in done.stderr


def run(site, *arguments):
    place = ["--temporal", site.address, "--task-queue", site.queue]
    command = [sys.executable, "-m", "rho_fsm", "run", *arguments, *place]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.mark.slow
def test_run_pauses_and_resumes_on_a_worker_from_the_current_folder(site):
    with site.processes(1, "served:make", cwd=ROOT / "tests/integrations/temporal"):
        paused = run(site, "deploy", "--json")
        [session] = re.findall(r"^session: (.+)", paused.stderr, re.MULTILINE)
        resumed = run(site, "--resume", "--yes", "--session", session)
    assert paused.returncode == 3, paused.stderr
    assert_valid(map(json.loads, paused.stdout.splitlines()))
    assert (resumed.returncode, resumed.stdout) == (0, "It said: deployed\n"), resumed.stderr


@pytest.mark.slow
def test_a_worker_with_a_wrong_password_does_not_show_it(site, app):
    url = re.sub(r"rho:[^@]*@", "rho:hunter2@", site.url)
    options = ["--temporal", site.address, "--postgres", url]
    done = CliRunner().invoke(main, ["worker", "an_app:make", *options])
    assert done.exit_code == 2 and "authentication failed" in done.stderr
    assert "hunter2" not in done.output


@pytest.mark.slow
@in_loop
async def test_with_no_worker_a_client_says_so_and_leaves_no_run_behind(site):
    with pytest.raises(UnavailableError, match=f"no worker answered .*{site.queue}"):
        async with site.connect(timeout=2):
            pass
    worker = site.serve(scripted(default="Hi."))
    await worker.__aenter__()
    async with site.connect() as agent:
        await worker.__aexit__(None, None, None)
        agent._follower.link.patience = 2
        with pytest.raises(UnavailableError, match="no worker answered"):
            await agent.run("Never sent")
        agent._follower.link.patience = 30
        async with site.serve(scripted(default="Hi.")):
            await agent.run("Hello")
    assert [entry.message.text for entry in site.stored(agent.session_id)] == ["Hello", "Hi."]
    site.queue = "another"
    with pytest.raises(ConfigError, match="is served on the task queue"):
        async with site.connect(agent.session_id):
            pass


@pytest.mark.slow
@in_loop
async def test_100_sessions_at_once_share_two_workers(site):
    async def one():
        async with site.connect(timeout=120) as agent:
            events = record(agent)
            await connected.wait()
            result = await agent.run("whoami")
        assert_valid(events)
        assert result.text == f"It said: rho-fsm-{agent.session_id}"

    connected = asyncio.Barrier(100)
    with site.processes(2) as workers:
        await asyncio.gather(*[one() for _ in range(100)])
    ran_on = list(map(int, (site.folder / "whoami").read_text().split()))
    assert len(ran_on) == 100 and set(ran_on) == set(workers)


@pytest.mark.slow
def test_the_page_on_temporal_runs(site, monkeypatch, capsys):
    provider = ScriptedProvider(default="Scripted.")
    monkeypatch.setattr("rho_fsm.providers._registry.resolve", lambda name: (provider, name))
    monkeypatch.setenv("TEMPORAL_ADDRESS", site.address)
    monkeypatch.setenv("DATABASE_URL", site.url)
    monkeypatch.chdir(site.folder)
    page, namespace = (ROOT / "docs/temporal.md").read_text(), {"__name__": "page"}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, namespace)
    assert capsys.readouterr().out.count("Scripted.") == 2
