import shutil
import subprocess
import sys

import pytest

from rho_fsm.sessions import FileStore
from tests.field.rig import scene
from tests.runtime.rig import ends
from tests.support.server import Call, Say

pytestmark = pytest.mark.slow
ROOM = 64 * 1024


def fill_up_and_recover(path, size, make_room):
    ran = []

    async def read() -> str:
        ran.append(True)
        return "x" * size

    def model(request):
        return "Done" if "Again" in str(request.body) else Say(calls=[Call("read")] * 3)

    with scene(default=model, tools=[read], session=path) as s:
        failed = s.run()
        assert "could not be stored" in failed.error
        assert failed.entries == list(FileStore(path).load()) != []
        make_room()
        calls = len(ran)
        assert s.run("Again").text == "Done"
    assert (ends(s.events), len(ran)) == (["error", "done"], calls)
    assert s.agent.entries == list(FileStore(path).load())


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", f"size={4 * ROOM}", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parametrize("size", [0, 300, 1000, 5000, 40_000])
def test_a_disk_that_fills_ends_the_run_and_the_next_works_once_there_is_room(small_disk, size):
    (ballast := small_disk / "ballast").write_bytes(bytes(3 * ROOM))
    fill_up_and_recover(small_disk / "chat.jsonl", size, ballast.unlink)


def under_a_file_size_limit(path):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, before[1]))
    fill_up_and_recover(path, 5000, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, before))


def test_a_limit_on_file_size_does_the_same(tmp_path):
    program = f"import sys, {__name__} as test; test.under_a_file_size_limit(sys.argv[1])"
    command = [sys.executable, "-c", program, tmp_path / "chat.jsonl"]
    child = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert child.returncode == 0, child.stderr
