import os
import random
import shutil
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from rho_fsm.errors import ConfigError
from rho_fsm.tools import _files, _lines, workspace_tools
from rho_fsm.tools._workspace import preview_change
from tests.tools.calling import call, posix_only

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root" / "f"


@pytest.fixture
def use(file):
    def use(name, path="f", **arguments):
        return call(*workspace_tools(file.parent, [name]), path=path, **arguments)

    return use


@posix_only
def test_the_tools_that_change_things_are_exclusive_and_need_approval(tmp_path):
    tools = workspace_tools(tmp_path)
    assert [t.name for t in tools if t.exclusive and t.needs_approval] == ["write", "edit", "bash"]
    assert [t.name for t in tools if t.idempotent] == ["read", "todo"]


def test_a_bad_name_or_root_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="no workspace tool 'grep'"):
        workspace_tools(tmp_path, ["grep"])
    with pytest.raises(ConfigError, match="not a folder"):
        workspace_tools(tmp_path / "missing")


@pytest.mark.parametrize("data", [b"a\nb\n", BOM + b"a\r\nb\r\n", b"a\rb\r", b"a\r\nb\n"])
def test_a_file_reads_the_same_however_it_was_saved(file, use, data):
    file.write_bytes(data)
    assert use("read").text == "a\nb\n"


def test_a_long_file_is_read_in_pages(file, use):
    file.write_text("a\nb\u2028b\nc\nd", encoding="utf-8")
    assert (
        use("read", offset=2, limit=1).text == "b\u2028b\n\n[More follows: read on with offset=3.]"
    )
    assert use("read", offset=3, limit=2).text == "c\nd"
    assert "has 4 lines" in use("read", offset=5).text


def test_a_huge_line_is_cut_without_being_held_in_memory(file, use):
    file.write_bytes(b"x" * 20_000_000 + b"\nnext")
    tracemalloc.start()
    first, second = use("read"), use("read", offset=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first.text.endswith("cut at 40000 characters.]\n[More follows: read on with offset=2.]")
    assert second.text == "next"
    assert peak < 5_000_000


def test_an_image_is_read_as_an_image(file, use):
    file.write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    assert use("read").images[0].mime_type == "image/png"
    file.write_bytes(b"GIF89a is a format")
    assert use("read").text == "GIF89a is a format"


@pytest.mark.parametrize("data", [b"a\0", "a é".encode("latin-1"), "a".encode("utf-16")])
def test_what_is_not_utf8_text_is_refused_and_left_alone(file, use, data):
    file.write_bytes(data)
    for output in (use("read"), use("edit", old="a", new="b")):
        assert output.is_error
        assert "not UTF-8 text (line 1)" in output.text
    assert file.read_bytes() == data


CALLS = [("read", {}), ("write", {"content": "x"}), ("edit", {"old": "s", "new": "x"})]


@pytest.mark.parametrize(("name", "arguments"), CALLS)
@posix_only
def test_paths_stay_inside_the_workspace(file, use, tmp_path, name, arguments):
    outside = tmp_path / "root-other"
    outside.write_text("s")
    links = {"link": outside, "up": tmp_path, "dangling": tmp_path / "new", "loop": "loop"}
    for link, target in links.items():
        file.with_name(link).symlink_to(target)
    paths = ["../root-other", str(outside), "link", "up/root-other", "dangling"]
    for path in [*paths, "loop/../up/root-other"]:
        assert "outside the workspace" in use(name, path, **arguments).text
    assert outside.read_text() == "s"
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("name", "arguments"), CALLS)
@posix_only
def test_a_pipe_is_not_opened(file, use, name, arguments):
    os.mkfifo(file)
    assert "a pipe" in use(name, **arguments).text


@pytest.mark.parametrize(("name", "arguments"), CALLS)
def test_a_path_that_is_not_that_of_a_file_in_the_workspace_changes_nothing(
    file, use, name, arguments
):
    file.write_text("s")
    file.with_name("folder").mkdir()
    for path in ("folder", ".", "", "dir/", "dir/.", "dir/sub/..", "f/", "dir" + os.sep):
        assert "a folder" in use(name, path, **arguments).text
    assert "NUL" in use(name, "a\0", **arguments).text
    assert "home folder" in use(name, "~/notes", **arguments).text
    assert "outside the workspace" in use(name, "../other", **arguments).text
    assert (file.read_text(), sorted(os.listdir(file.parent))) == ("s", ["f", "folder"])


def test_write_makes_folders_and_gives_the_diff_that_was_previewed(file, use):
    shown = preview_change(file.parent, "write", {"path": "a/b", "content": "x\n"})
    assert not file.with_name("a").exists()
    assert use("write", "a/b", content="x\n").details == {"diff": shown, "path": "a/b"}
    assert shown == "--- a/a/b\n+++ b/a/b\n@@ -0,0 +1 @@\n+x\n"
    assert (file.parent / "a/b").read_bytes() == b"x\n"


def test_a_preview_shows_the_command_or_the_failure(file):
    assert preview_change(file.parent, "bash", {"command": "ls"}) == "ls"
    assert "would fail: f: No such" in preview_change(
        file.parent, "edit", {"path": "f", **CALLS[2][1]}
    )
    assert preview_change(file.parent, "write", {"table": "t"}) == "table: 't'"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("write", {"content": "a\nb\nc\nX\nY\ne"}), ("edit", {"old": "b\nc\nd", "new": "b\nc\nX\nY"})],
)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (BOM + b"a\r\nb\r\nc\r\nd\r\ne", BOM + b"a\r\nb\r\nc\r\nX\r\nY\r\ne"),
        (b"a\rb\rc\rd\re", b"a\rb\rc\rX\rY\re"),
        (b"a\nb\r\nc\nd\ne", b"a\nb\r\nc\nX\nY\ne"),
    ],
)
def test_a_change_keeps_line_ends_and_bom(file, use, name, arguments, before, after):
    file.write_bytes(before)
    use(name, **arguments)
    assert file.read_bytes() == after


@posix_only
@pytest.mark.parametrize(("name", "arguments"), CALLS[1:])
def test_a_change_keeps_mode_and_links(file, use, name, arguments):
    file.write_text("s")
    file.chmod(0o750)
    os.utime(file, (0, 0))
    file.with_name("link").symlink_to("f")
    assert use(name, "link", **arguments).details["path"] == "f"
    assert file.read_text() == "x"
    assert file.stat().st_mode & 0o777 == 0o750
    assert file.stat().st_mtime > 0
    assert file.with_name("link").is_symlink()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("z", "y", "is not in"),
        ("aa", "y", "more than once"),
        ("", "y", "empty"),
        ("b", "b", "same"),
    ],
)
def test_an_unclear_edit_changes_nothing(file, use, old, new, message):
    file.write_text("aaab")
    output = use("edit", old=old, new=new)
    assert output.is_error
    assert message in output.text
    assert file.read_text() == "aaab"


def test_replace_all_takes_its_texts_literally(file, use):
    file.write_bytes(b"a.\r\nab\na.\r\n")
    use("edit", old="a.", new=r"\1", replace_all=True)
    assert file.read_bytes() == b"\\1\r\nab\n\\1\r\n"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(file, use, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    file.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert use("write", content="new").text == "f: No space left on device"
    assert use("write", "a/b/c", content="new").is_error
    assert (file.read_text(), os.listdir(file.parent)) == ("old", ["f"])


def test_a_file_past_the_limit_is_refused(file, use):
    file.touch()
    os.truncate(file, _files.CHANGED_FILE_BYTES + 1)
    assert "too large" in use("edit", old="a", new="b").text


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("edit", {"old": "mid", "new": "MID"}),
        ("edit", {"old": "far\n", "new": "FAR\n", "replace_all": True}),
        ("write", {"content": "short\n"}),
    ],
)
def test_a_change_to_a_file_of_short_lines_takes_a_small_multiple_of_its_size(
    file, use, name, arguments, end
):
    lines = ["far", *["ab"] * 150_000, "mid", *["ab"] * 150_000, "far", ""]
    size = file.write_bytes(end.join(lines).encode())
    tracemalloc.start()
    output = use(name, **arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not output.is_error
    assert name == "write" or len(output.details["diff"]) < 200
    assert peak < 12 * size


@pytest.mark.parametrize("count", [300, _lines.COMPARED_LINES + 300])
def test_a_write_keeps_each_unchanged_line_of_a_file_with_mixed_ends(file, use, count):
    lines = [f"{n}\r\n" if n % 3 == 0 else f"{n}\n" for n in range(count)]
    file.write_bytes("".join(lines).encode())
    lines[100] = lines[-100] = "new\n"
    use("write", content="".join(lines).replace("\r", ""))
    assert file.read_bytes() == "".join(lines).encode()


def test_a_change_too_large_to_compare_is_previewed_by_its_arguments(file):
    file.write_text("a\n" * (_lines.COMPARED_LINES + 1))
    arguments = {"path": "f", "old": "a", "new": "b", "replace_all": True}
    assert "old: 'a'\nnew: 'b'" in preview_change(file.parent, "edit", arguments)


def test_edits_from_several_agents_all_land(file, use):
    file.write_text("".join(f"<{n}>" for n in range(8)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: use("edit", old=f"<{n}>", new="x"), range(8)))
    assert file.read_text() == "x" * 8


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("around", ["", "same\n" * 70], ids=["short", "long"])
def test_diffs_apply_as_patches(file, monkeypatch, around):
    monkeypatch.setattr(_lines, "_BLOCK_CHARS", 4)
    draw = random.Random(1)
    for _ in range(15):
        before = "".join(draw.choices("ab\n\n", k=80))
        after = (
            "".join(c if draw.random() < 0.95 else draw.choice(["", "x\n"]) for c in before) + "z"
        )
        before, after = around + before + around, around + after + around
        file.write_bytes(before.encode())
        diff = _lines.unified_diff(before, after, "f")
        subprocess.run(["git", "apply"], input=diff.encode(), cwd=file.parent, check=True)
        assert file.read_text() == after
