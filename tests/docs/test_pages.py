"""The examples in the README and the manual run, and its tables match the code."""

import json
import re
import shlex
import sys
import types
from pathlib import Path

import attrs
import pytest
from click.testing import CliRunner

from rho_fsm import Policy
from rho_fsm.cli import main
from rho_fsm.codec import EVENT_TYPES
from rho_fsm.errors import MissingExtraError
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.verify import INVARIANTS
from tests.support.postgres import postgres_url  # noqa: F401

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW = {"postgres.md", "testing.md"}
RUN_ELSEWHERE = {"temporal.md"}  # With a Temporal server, by that driver's tests.
LONG_RUNNING = {"verify", "serve", "worker"}
SAMPLES = {"string": "Lima", "integer": 7}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def stand_in_model(request):
    """Calls the last tool if it can fill in its arguments, and then answers."""
    if request.tools and request.messages[-1].role == "user":
        tool = request.tools[-1]
        fields = [
            (name, tool.parameters["properties"][name].get("type"))
            for name in tool.parameters.get("required", ())
        ]
        if all(kind in SAMPLES for _, kind in fields) and tool.name != "weather":
            return call(tool.name, **{name: SAMPLES[kind] for name, kind in fields})
    return "A short answer."


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    def resolve(model):
        return ScriptedProvider(default=stand_in_model), model.partition(":")[2]

    monkeypatch.setattr("rho_fsm.providers.resolve", resolve)
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    monkeypatch.chdir(tmp_path)


def pages_with(language):
    chosen = [page for page in PAGES if blocks(page, language) and page.name not in RUN_ELSEWHERE]
    slow = [pytest.mark.slow]
    return [pytest.param(page, id=page.name, marks=slow * (page.name in SLOW)) for page in chosen]


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, request, monkeypatch):
    if page.name == "postgres.md":
        monkeypatch.setenv("DATABASE_URL", request.getfixturevalue("postgres_url"))
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    for number, block in enumerate(blocks(page, "python"), 1):
        try:
            exec(compile(block, f"{page.name}, block {number}", "exec"), vars(module))
        except MissingExtraError as error:
            pytest.skip(str(error))
        except ModuleNotFoundError as error:
            if error.name != "fastapi":  # No extra but `dev` has it.
                raise
            pytest.skip(str(error))


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_run_or_if_they_would_go_on_for_long_parse(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        piped = None
        for part in line.split(" | ") if line.startswith("rho-fsm ") else ():
            command, _, target = part.partition(" > ")
            name, *arguments = shlex.split(command, comments=True)[1:]
            if name in LONG_RUNNING:
                main.get_command(None, name).make_context(name, arguments)
                continue
            done = CliRunner().invoke(main, [name, *arguments], piped, catch_exceptions=False)
            if "Graphviz" in done.stderr:
                pytest.skip(done.stderr)
            assert done.exit_code == 0, f"{part}\n{done.stderr}"
            piped = done.stdout
            if target:
                Path(shlex.split(target)[0]).write_text(piped)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_listed_under_its_module():
    sections = (ROOT / "docs/names.md").read_text().split("\n## ")
    pinned = json.loads((ROOT / "tests/stored/public.json").read_text())
    for module in (name for name in pinned if pinned[name] and name != "rho-fsm"):
        about = "".join(each for each in sections if f"`{module}`" in each.partition("\n")[0])
        names = {name for name in pinned[module] if "." not in name}
        assert names <= set(re.findall(r"`(\w+)", about)), module


def test_the_tables_are_complete():
    def text(name):
        return (ROOT / "docs" / name).read_text()

    assert all(f"`{kind}`" in text("events.md") for kind in EVENT_TYPES)
    assert all(f"| `{name}` |" in text("guarantees.md") for name in INVARIANTS)
    for field in attrs.fields(Policy):
        assert f"| `{field.name}` | `{field.default!r}` |" in text("reference.md")
    for option in main.get_command(None, "run").params[1:]:
        assert f"`{option.opts[0]}" in text("terminal.md")
