"""The examples in the README and the manual run, and its tables match the code."""

import inspect
import re
import shlex
import sys
import types
from pathlib import Path
from typing import get_args

import attrs
import pytest
from click.testing import CliRunner

from rho_fsm import Agent, Policy, Price, Result, ToolContext, entries, messages
from rho_fsm.cli import main
from rho_fsm.errors import MissingExtraError
from rho_fsm.formats.codec import EVENT_TYPES
from rho_fsm.model import Delta, Reply
from rho_fsm.testing import ScriptedProvider, call
from rho_fsm.verify import INVARIANTS, ExploredTool, Scenario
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

    monkeypatch.setattr("rho_fsm.providers._registry.resolve", resolve)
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
    monkeypatch.syspath_prepend(ROOT / "docs/examples")
    for number, block in enumerate(blocks(page, "python"), 1):
        (source := Path(f"block_{number}.py").absolute()).write_text(block, "utf-8")
        try:  # From a file, since a proof reads a condition's source.
            exec(compile(block, source, "exec"), vars(module))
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


def section(page, heading):
    """The text under a second-level heading."""
    return (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def first_cells(text):
    """The names in the first column of the text's tables."""
    cells = "".join(re.findall(r"^\| [^|]*", text, re.MULTILINE))
    return set(re.findall(r"`(?:await )?(\w+)", cells))


@pytest.mark.parametrize("kind", EVENT_TYPES)
def test_each_event_is_listed_with_its_fields(kind):
    (row,) = re.findall(rf"^\| `{kind}` \|.*", section("events.md", "Fields"), re.MULTILINE)
    for field in attrs.fields(EVENT_TYPES[kind]):
        assert f"`{field.name}`" in row


@pytest.mark.parametrize("kind", [Policy, Scenario])
def test_the_reference_gives_each_field_with_its_default(kind):
    table = section("reference.md", kind.__name__)
    for field in (each for each in attrs.fields(kind) if not each.name.startswith("_")):
        default = field.default
        if isinstance(default, attrs.Factory):
            default = default.factory()
        cell = " " if default is attrs.NOTHING else f" `{default!r}` "
        assert f"| `{field.name}` |{cell}|" in table


@pytest.mark.parametrize(
    ("kind", "page", "heading"),
    [(Result, "reference.md", "Result"), (ToolContext, "tools.md", "Context")],
)
def test_the_fields_that_a_program_reads_are_listed(kind, page, heading):
    assert first_cells(section(page, heading)) == set(attrs.fields_dict(kind))


def test_the_reference_lists_each_member_and_argument_of_an_agent():
    members = {name for name in dir(Agent) if not name.startswith("_")}
    arguments = set(inspect.signature(Agent).parameters)
    assert members | arguments <= first_cells(section("reference.md", "Agent"))


@pytest.mark.parametrize(
    "kind",
    [
        *(Agent, Price, Delta, Reply, ExploredTool),
        *get_args(entries.Entry),
        *get_args(messages.Message),
        *get_args(messages.AssistantBlock),
        *(messages.Image, messages.File, messages.Usage),
    ],
)
def test_the_reference_gives_each_constructor_in_the_order_of_its_parameters(kind):
    text = (ROOT / "docs/reference.md").read_text()
    written = re.search(rf"(?:^|\| `|An `){kind.__name__}\((.*?)\)(?:`|$)", text, re.M | re.S)
    names = re.findall(r"(?:^|,\s+)(\w+)", written[1])
    assert names == list(inspect.signature(kind).parameters)


def test_each_invariant_and_each_option_of_run_is_listed():
    safety = (ROOT / "docs/safety.md").read_text()
    terminal = (ROOT / "docs/terminal.md").read_text()
    assert all(f"| `{name}` |" in safety for name in INVARIANTS)
    for option in main.get_command(None, "run").params[1:]:
        assert f"`{option.opts[0]}" in terminal
