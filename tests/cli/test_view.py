import os
import shutil

import pytest
from click.testing import CliRunner

from rho_fsm import draw
from rho_fsm.cli import main
from tests.verify.traces import PI

TRACE = PI["pi-aborted"]


def view(*arguments, input=None):
    return CliRunner().invoke(main, ["view", *map(str, arguments)], input=input)


def test_it_writes_one_page_and_needs_no_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert view(TRACE, "-o", page := tmp_path / "page.html").exit_code == 0
    assert list(tmp_path.iterdir()) == [page]
    assert page.read_text("utf-8") == draw.page(TRACE, title=TRACE.name)


@pytest.mark.posix
def test_it_reads_standard_input_and_replaces_a_page_with_a_private_one(tmp_path):
    (page := tmp_path / "page.html").write_text("old")
    page.chmod(0o644)
    assert view("-", "-o", page, input=TRACE.read_bytes()).exit_code == 0
    assert page.read_text().startswith("<!doctype html>")
    assert page.stat().st_mode & 0o777 == 0o600


@pytest.mark.posix
def test_only_what_is_drawn_from_a_recording_is_private(tmp_path):
    def mode_of(*arguments):
        output = tmp_path / str(len(list(tmp_path.iterdir())))
        assert CliRunner().invoke(main, [*map(str, arguments), "-o", str(output)]).exit_code == 0
        return output.stat().st_mode & 0o777

    (tmp_path / "usual").touch()
    assert mode_of("diagram") == (tmp_path / "usual").stat().st_mode & 0o777
    assert mode_of("view", TRACE) == mode_of("diagram", "--trace", TRACE) == 0o600
    assert mode_of("diagram", "--trace", TRACE, "--aggregate") == 0o600


@pytest.mark.parametrize("link", [os.link, pytest.param(os.symlink, marks=pytest.mark.posix)])
def test_the_trace_is_never_overwritten_under_any_name(link, tmp_path):
    trace = shutil.copy(TRACE, tmp_path / "trace.jsonl")
    link(trace, alias := tmp_path / "page.html")
    assert view(trace, "-o", alias).exit_code == view(trace, "-o", trace).exit_code == 2
    assert trace.read_bytes() == TRACE.read_bytes()


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b"\r\n"])
def test_a_session_is_never_overwritten(start, tmp_path):
    (session := tmp_path / "chat.jsonl").write_bytes(text := start + b'{"type":"session"}\n')
    assert (view(TRACE, "-o", session).exit_code, session.read_bytes()) == (2, text)


def test_a_torn_last_line_needs_partial():
    torn = TRACE.read_bytes()[:-20]
    refused, shown = view("-", "-o-", input=torn), view("-", "-o-", "--partial", input=torn)
    assert refused.exit_code == 2 and "pass --partial" in refused.stderr
    assert shown.exit_code == 0 and "Line 32, the last, is incomplete" in shown.stdout


def test_a_failure_leaves_the_old_page(tmp_path):
    (page := tmp_path / "page.html").write_text("old")
    result = view("-", "-o", page, input=TRACE.read_bytes() + b"oops\n")
    assert result.exit_code == 2 and "line 33" in result.stderr
    assert page.read_text("utf-8") == "old"


def test_a_missing_folder_is_named(tmp_path):
    result = view(TRACE, "-o", page := tmp_path / "missing" / "page.html")
    assert result.exit_code == 2 and f"cannot write {page}" in result.stderr
