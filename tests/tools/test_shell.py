import asyncio
import sys
from pathlib import Path

import pytest

from rho_fsm.errors import UnknownOutcomeError
from rho_fsm.tools import ToolContext, _shell, workspace_tools
from tests.tools.calling import acall, call, posix_only, until

pytestmark = posix_only


@pytest.fixture
def bash(tmp_path):
    return workspace_tools(tmp_path, ["bash"])[0]


def test_output_and_status_come_back(bash, tmp_path):
    assert call(bash, command="pwd -P; cat").text == f"{tmp_path.resolve()}\n"
    with pytest.raises(UnknownOutcomeError) as failed:
        call(bash, command=r"printf 'a\xff' >&2; exit 3")
    assert str(failed.value) == "a\ufffd\n[Exit status 3.]"
    assert "cannot run" in call(bash, command="a\0").text


@pytest.mark.parametrize(
    ("env", "seen"), [((), ""), (["DATABASE_URL", "UNSET"], "db"), ({"GITHUB_TOKEN": "own"}, "own")]
)
def test_only_listed_variables_are_inherited(tmp_path, monkeypatch, env, seen):
    for name, value in {"GITHUB_TOKEN": "secret", "DATABASE_URL": "db", "TZ": "UTC"}.items():
        monkeypatch.setenv(name, value)
    (bash,) = workspace_tools(tmp_path, ["bash"], env=env)
    assert call(bash, command="echo $TZ:$GITHUB_TOKEN$DATABASE_URL").text == f"UTC:{seen}\n"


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
    with pytest.raises(UnknownOutcomeError, match=r"Timed out after 0\.2 seconds"):
        call(bash, context, command="yes", timeout=0.2)
    assert len("".join(updates)) < 2_000_000


def test_a_killed_command_has_an_unknown_outcome_and_keeps_its_output(bash):
    with pytest.raises(UnknownOutcomeError, match=r"(?s)paid.*Ended by signal 9"):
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
            with pytest.raises(UnknownOutcomeError, match="Stopped"):
                await task
        else:
            assert not (await task).is_error
        pids = (tmp_path / "pids").read_text().split()
        assert len(pids) == 3
        await until(lambda: not any(map(is_running, pids)))
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())


def test_a_call_that_is_freed_long_after_its_shell_ended_kills_nothing(tmp_path, monkeypatch):
    """An ordeal's crash leaves such calls, and the shell's id may have been used again."""
    killed = []
    monkeypatch.setattr(_shell, "_kill_all", lambda *target: killed.append(target))

    async def main():
        running = _shell.run_command(tmp_path, "true", 30, {}, ToolContext(deps=None))
        running.send(None)
        await running.cr_frame.f_locals["exited"]
        running.cr_frame.f_locals["streaming"].cancel()
        await asyncio.sleep(0)
        running.close()

    asyncio.run(main())
    assert killed == []
