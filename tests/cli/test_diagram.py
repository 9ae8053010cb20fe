import shutil

import pytest
from click.testing import CliRunner

from rho_fsm import draw
from rho_fsm.cli import main
from tests.verify.traces import PI, SESSION


def diagram(*arguments):
    return CliRunner().invoke(main, ["diagram", *map(str, arguments)])


def test_the_format_is_the_one_given_or_the_suffixs_or_mermaid(tmp_path):
    assert diagram().stdout == draw.lifecycle("mermaid")
    diagram("-o", tmp_path / "a.DOT")
    diagram("-o", tmp_path / "b.svg", "--format", "dot")
    assert {path.read_text() for path in tmp_path.iterdir()} == {draw.lifecycle("dot")}
    refused = diagram("-o", tmp_path / "c.pdf")
    assert refused.exit_code == 2 and "--format" in refused.stderr


@pytest.mark.posix
@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_a_trace_is_drawn_in_every_format():
    starts = {"mermaid": b"sequenceDiagram", "dot": b"digraph", "svg": b"<?xml", "png": b"\x89PNG"}
    for name, start in starts.items():
        assert diagram("--trace", PI["pi-aborted"], "--format", name).stdout_bytes.startswith(start)


@pytest.mark.parametrize("name", ["old.svg", "old.png"])
def test_without_graphviz_it_says_how_to_install_it_and_keeps_the_file(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (old := tmp_path / name).write_text("old")
    result = diagram("-o", old)
    assert result.exit_code == 2 and "apt install graphviz" in result.stderr
    assert old.read_text() == "old"


def test_the_trace_is_never_overwritten(tmp_path):
    trace = shutil.copy(PI["pi-aborted"], tmp_path / "trace")
    result = diagram("--trace", trace, "-o", trace)
    assert result.exit_code == 2 and "the trace itself" in result.stderr
    assert trace.read_bytes() == PI["pi-aborted"].read_bytes()


def test_a_run_needs_a_trace():
    assert "need --trace" in diagram("--run", 2).stderr
    assert "need --trace" in diagram("--aggregate").stderr
    assert "no --run" in diagram("--trace", PI["pi-aborted"], "--aggregate", "--run", 1).stderr


@pytest.mark.posix
@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("subject", [("--trace", PI["pi-two-tools"], "--aggregate"), ("--calls",)])
def test_the_other_pictures_are_drawn_in_every_format(subject):
    starts = {"mermaid": b"flowchart", "dot": b"digraph", "svg": b"<?xml", "png": b"\x89PNG"}
    for name, start in starts.items():
        assert diagram(*subject, "--format", name).stdout_bytes.startswith(start)


def test_a_session_is_drawn_with_what_it_cannot_tell():
    drawn = diagram("--trace", SESSION, "--run", 2).stdout
    assert "from a session#58; no retries" in drawn and "User->>Agent: Tidy up." in drawn
    assert "keeps no durations" in diagram("--trace", SESSION, "--aggregate").stdout
