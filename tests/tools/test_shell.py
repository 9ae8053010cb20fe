import asyncio
import sys
from pathlib import Path

import pytest

from rho_fsm.tools import ToolContext, workspace_tools
from rho_fsm.tools._shell import CommandKilledError
from tests.tools.calling import acall, call, posix_only, until

pytestmark = posix_only


@pytest.fixture
def bash(tmp_path):
    return workspace_tools(tmp_path, ["bash"])[0]


def test_output_and_status_come_back(bash, tmp_path):
    assert call(bash, command="pwd -P; cat").text == f"{tmp_path.resolve()}\n"
    failed = call(bash, command=r"printf 'a\xff' >&2; exit 3")
    assert (failed.text, failed.is_error) == ("a\ufffd\n[Exit status 3.]", True)
    assert "cannot run" in call(bash, command="a\0").text


def test_provider_keys_are_not_inherited(bash, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setenv("OTHER", "kept")
    assert call(bash, command="echo $OPENAI_API_KEY$OTHER").text == "kept\n"


def test_all_output_is_streamed_and_its_ends_are_kept(bash):
    updates = []
    context = ToolContext(deps=None, update=updates.append)
    output = call(bash, context, command="echo first; yes é | head -n 200000; echo last")
    assert "".join(updates) == "first\n" + "é\n" * 200_000 + "last\n"
    assert output.text.startswith("first\n")
    assert output.text.endswith("last\n")
    assert "360011 characters left out" in output.text


def test_a_stalled_reader_holds_back_output_but_not_the_time_limit(bash):
    updates = []
    context = ToolContext(deps=None, update=updates.append, caught_up=asyncio.Event().wait)
    with pytest.raises(CommandKilledError, match=r"Timed out after 0\.2 seconds"):
        call(bash, context, command="yes", timeout=0.2)
    assert len("".join(updates)) < 2_000_000


def test_a_killed_command_has_an_unknown_outcome_and_keeps_its_output(bash):
    with pytest.raises(CommandKilledError, match=r"(?s)outcome unknown.paid.*Ended by signal 9"):
        call(bash, command="echo paid; kill -9 $$")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


CHILDREN = """
trap '' TERM
child='echo $$ >> pids; exec sleep 60'
sh -c "$child" &
setsid sh -c "$child" &
env -i timeout 60 sh -c "$child" &
until [ "$(cat pids 2>&- | wc -l)" = 3 ]; do sleep 0.01; done
echo ready
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", ["exit", "stop", "cancel"])
def test_no_process_is_left_behind(bash, tmp_path, ending):
    async def main():
        updates = []
        context = ToolContext(deps=None, update=updates.append)
        command = CHILDREN + ("" if ending == "exit" else "wait")
        task = asyncio.create_task(acall(bash, context, command=command))
        await until(lambda: updates)
        if ending == "cancel":
            task.cancel()
            await asyncio.wait([task])
        elif ending == "stop":
            context.stopping = True
            with pytest.raises(CommandKilledError, match="Stopped"):
                await task
        else:
            assert not (await task).is_error
        pids = (tmp_path / "pids").read_text().split()
        assert len(pids) == 3
        await until(lambda: not any(map(is_running, pids)))
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())
