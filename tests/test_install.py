"""The package as users get it, outside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import Server

ROOT = Path(__file__).parents[1]
EXTRAS = {"mcp", "opentelemetry", "genai_prices", "xllamacpp", "psycopg", "temporalio", "pydantic"}


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_importing_it_loads_no_extra_and_httpx_only_for_an_adapter():
    def loaded_by(code):
        return set(output(sys.executable, "-c", f"import sys; {code}; print(*sys.modules)").split())

    loaded = loaded_by("from rho_fsm import *; from rho_fsm.providers import OpenAIChat")
    assert not loaded & {*EXTRAS, "hypothesis", "rho_fsm.cli"}
    loaded = loaded_by("from rho_fsm import *; from rho_fsm.providers import Reply")
    assert not loaded & {"httpx", "click"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_when_installed(source, tmp_path):
    output(sys.executable, "-m", "venv", tmp_path / "env")
    pip, rho = tmp_path / "env/bin/pip", tmp_path / "env/bin/rho-fsm"
    if source == "wheel":
        output(pip, "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT)
    output(pip, "install", "-q", *(list(tmp_path.glob("*.whl")) or [f"git+{ROOT.as_uri()}"]))

    names = {package["name"] for package in json.loads(output(pip, "list", "--format=json"))}
    assert len(names - {"pip", "setuptools"}) <= 26
    assert not names & {"rich", "Pygments"}  # httpx would import them in every program.
    assert list(tmp_path.glob("env/lib/*/site-packages/rho_fsm/py.typed"))
    assert "invariants hold" in output(rho, "demo", cwd=tmp_path)
    with Server("Hello.", "Again.") as server:
        run = [rho, "run", "hi", "--base-url", server.base_url(), "--session", "s.jsonl"]
        assert output(*run, cwd=tmp_path) == "Hello.\n"
        (tmp_path / "trace").write_text(output(*run, "--json", cwd=tmp_path))
    output(rho, "view", "trace", "-o", "page.html", cwd=tmp_path)

    for arguments, extra in [
        (["--mcp", "server"], "mcp"),
        (["--model", "local:a/b/c.gguf"], "local"),
    ]:
        command = [rho, "run", "hi", "--model", "ollama:x", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert (done.returncode, f"[{extra}]" in done.stderr) == (2, True)
