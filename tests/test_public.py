"""What releases promise: the public names, and that what users stored still opens.

The files in stored/ were written by a release. Add to them; never write them again.
"""

import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from rho_fsm import Agent, to_json
from rho_fsm.cli import main
from rho_fsm.errors import MissingExtraError
from rho_fsm.sessions import FileStore
from rho_fsm.testing import ScriptedProvider, monitored, run_on_virtual_time

HERE = Path(__file__).parent
STORED = HERE / "stored"
PACKAGE = HERE.parent / "rho_fsm"
PINNED = json.loads((STORED / "public.json").read_text())


def public_modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(HERE.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            yield ".".join(parts)


def surface_of(module):
    """Each public name, with the parameters of what can be called, methods included."""
    own = re.findall(r"^(?:class |def |async def )?(\w+)[(: ]", inspect.getsource(module), re.M)
    own = [name for name in own if name in vars(module)]
    surface = {}
    for name in getattr(module, "__all__", [n for n in own if not n.startswith("_")]):
        surface[name] = parameters_of(value := getattr(module, name))
        for base in getattr(value, "__mro__", ()):
            if base.__module__.startswith("rho_fsm"):
                for member, item in vars(base).items():
                    is_verb = inspect.isfunction(item) or isinstance(item, property | classmethod)
                    if is_verb and not member.startswith(("_", "test_")):
                        surface[f"{name}.{member}"] = parameters_of(getattr(value, member))
    return surface


def parameters_of(value):
    if hasattr(value, "__struct_fields__"):
        return " ".join(value.__struct_fields__)
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isroutine(function) or not str(getattr(function, "__module__", "")).startswith(
        "rho_fsm"
    ):
        return ""
    return " ".join(name for name in inspect.signature(function).parameters if name != "self")


def commands():
    context = click.Context(main)
    found = {name: main.get_command(context, name) for name in main.list_commands(context)}
    return {name: " ".join(o for p in each.params for o in p.opts) for name, each in found.items()}


def test_every_public_module_is_pinned():
    assert {*public_modules(), "rho-fsm"} == set(PINNED)


@pytest.mark.parametrize("name", PINNED)
def test_public_names_and_parameters_are_as_pinned(name):
    try:
        surface = commands() if name == "rho-fsm" else surface_of(importlib.import_module(name))
    except MissingExtraError as error:
        pytest.skip(str(error))
    assert surface == PINNED[name]


def test_the_typed_usage_file_leaves_out_no_exported_name():
    words = set(re.findall(r"\w+", (HERE / "typed_usage.py").read_text()))
    exporting = [name for name in PINNED if (PACKAGE.parent / name.replace(".", "/")).is_dir()]
    exported = {n for name in exporting for n in PINNED[name] if "." not in n}
    assert exported - words <= {"main", "EventStream"}  # The command, and what `stream` returns.


@pytest.mark.slow
def test_the_typed_usage_file_passes_strict_mypy():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--strict", HERE / "typed_usage.py"]
    done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_stored_session_opens_whole_and_resumes(tmp_path):
    path = shutil.copy(STORED / "session-3.jsonl", tmp_path)
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()[1:]]
    assert [to_json(entry) for entry in FileStore(path).load()] == lines

    def delete(path: str) -> str:
        return "deleted"

    agent = Agent("m", provider=(model := ScriptedProvider(["done"])), tools=[delete], session=path)
    with monitored(agent):
        run_on_virtual_time(agent.resume())
    assert [message.text for message in model.requests[0].messages[-2:]] == ["5", "deleted"]


def test_a_stored_journal_replays_byte_for_byte():
    done = CliRunner().invoke(main, ["replay", str(STORED / "journal-1.jsonl")])
    assert done.stdout_bytes == (STORED / "journal-1.events.jsonl").read_bytes()
