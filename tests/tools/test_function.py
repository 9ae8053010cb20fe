import asyncio
import contextvars
import datetime
import enum
import functools
import gc
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import attrs
import msgspec
import pytest

from rho_fsm.errors import ConfigError
from rho_fsm.tools import ToolContext, ToolOutput, tool
from rho_fsm.tools._function import to_tool
from tests.tools.calling import acall, call, until


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int
    y: int = 0


@attrs.define
class Line:
    points: list[Point]


class Style(TypedDict):
    colour: Colour


def draw(
    line: Line,
    style: Style,
    to: Path,
    mode: Literal["a", "b"] = "a",
    width: Annotated[int, msgspec.Meta(ge=1), "In pixels."] = 1,
):
    """Draw a line."""
    return repr((line, style, to.name, mode, width))


DRAWING = {"line": {"points": [{"x": 1}]}, "style": {"colour": "red"}, "to": "a/b"}


def test_the_schema_follows_the_hints():
    spec = to_tool(draw).spec
    assert (spec.name, spec.description) == ("draw", "Draw a line.")
    assert spec.parameters["type"] == "object"
    assert spec.parameters["required"] == ["line", "style", "to"]
    assert spec.parameters["properties"]["width"] == {
        "type": "integer",
        "minimum": 1,
        "description": "In pixels.",
        "default": 1,
    }
    assert set(spec.parameters["$defs"]) == {"Line", "Point", "Style", "Colour"}


def test_arguments_arrive_as_their_types():
    expected = (Line([Point(1)]), {"colour": Colour.RED}, "b", "a", 1)
    assert call(draw, **DRAWING).text == repr(expected)


def test_every_problem_is_told_with_its_path():
    problem = to_tool(draw).validate(
        {"line": {"points": [{"x": "one"}]}, "to": 3, "width": 0, "depth": 1}
    )
    assert problem.split("; ") == [
        "missing required argument `style`",
        "unknown argument `depth` (this tool takes: line, style, to, mode, width)",
        "`line.points[0].x`: Expected `int`, got `str`",
        "`to`: Expected `str`, got `int`",
        "`width`: Expected `int` >= 1",
    ]


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    a: The first.\n\nReturns:\n    The sum.",
        "Parameters\n----------\na : int\n    The first.\n\nReturns\n-------\nint\n    The sum.",
        ":param a: The first.\n:returns: The sum.",
    ],
)
def test_descriptions_come_from_each_style_of_docstring(section):
    def add(a: int): ...

    add.__doc__ = f"Add.\n\nWith care.\n\n{section}"
    spec = to_tool(add).spec
    assert spec.description == "Add.\n\nWith care.\n\nReturns: The sum."
    assert spec.parameters["properties"]["a"]["description"] == "The first."


def test_classes_of_one_name_keep_their_own_schemas():
    other = make_dataclass("Point", [("z", str)])

    def both(a: Point, b: other): ...

    schema = to_tool(both).spec.parameters
    a, b = (schema["$defs"][item["$ref"].split("/")[-1]] for item in schema["properties"].values())
    assert (a["required"], b["required"]) == (["x"], ["z"])


def test_pydantic_models_and_fields_are_checked_by_pydantic():
    import pydantic  # Not at the top: another test checks that this module's tools do not load it.

    class Tag(pydantic.BaseModel):
        label: str = pydantic.Field(min_length=2)

    class Item(pydantic.BaseModel):
        tag: Tag

    @dataclass
    class Box:
        item: Item

    def pack(items: list[Item], box: Box, count: Annotated[int, pydantic.Field(gt=0)] = 1):
        return [items[0].tag, box.item.tag.label]

    good, bad = {"tag": {"label": "ok"}}, {"tag": {"label": ""}}
    assert call(pack, items=[good], box={"item": good}).text == '[{"label":"ok"},"ok"]'
    problem = to_tool(pack).validate({"items": [bad], "box": {"item": bad}, "count": 0})
    for part in ("`items[0].tag.label`: String", "`box.item.tag.label`: String", "`count`: "):
        assert part in problem
    assert set(to_tool(pack).spec.parameters["$defs"]) == {"Tag", "Item"}


class Counter:
    """Count up."""

    def __call__(self, by: int):
        return by + 1

    @tool(needs_approval=True)
    async def add(self, by: int, /, key: str = ""):
        return f"{by}{key}"


def test_methods_partials_and_callable_objects_are_tools():
    assert call(Counter(), by=1).text == "2"
    assert to_tool(Counter()).spec.description == "Count up."
    assert call(Counter().add, by=1).text == "1"
    assert call(tool(Counter(), name="up"), by=2).text == "3"


@pytest.mark.parametrize("decorate", [lambda fn: fn, tool(timeout=1)])
def test_a_partial_keeps_its_options_and_hides_what_it_fixed(decorate):
    fixed = decorate(functools.partial(Counter().add, key="secret"))
    made = to_tool(fixed)
    assert (made.name, made.needs_approval) == ("add", True)
    assert "secret" not in repr(made.spec)
    assert "unknown argument `key`" in made.validate({"by": 1, "key": "x"})
    assert call(fixed, by=1).text == "1secret"


def test_options_leave_the_function_callable_and_the_original_unmarked():
    def add(a: int):
        return a + 1

    marked = tool(name="plus", description="More.", exclusive=True, idempotent=True, timeout=2)(add)
    made = to_tool(marked)
    assert marked(1) == 2
    assert (made.name, made.spec.description, made.timeout) == ("plus", "More.", 2)
    assert (made.exclusive, made.idempotent, made.needs_approval) == (True, True, False)
    assert (to_tool(add).name, to_tool(add).exclusive) == ("add", False)


def test_a_sync_decorator_on_an_async_function_is_awaited():
    async def inner(a: int):
        return a

    assert call(functools.wraps(inner)(lambda **values: inner(**values)), a=4).text == "4"


@pytest.mark.parametrize(
    "hint", [ToolContext, ToolContext[int], ToolContext | None, "ToolContext[NotImported]"]
)
def test_the_context_is_given_and_not_shown(hint):
    def who(ctx: hint):
        return ctx.deps

    assert to_tool(who).spec.parameters["properties"] == {}
    assert call(who, ToolContext(deps=7)).text == "7"


def test_hints_in_strings_may_name_local_types():
    def factory():
        @dataclass
        class Gone:
            n: int

        @tool
        def first(value: "list[Gone]") -> "NotImported":  # noqa: F821
            return value[0].n

        return first

    @dataclass
    class Here:
        n: int

    def second(value: "Here"):
        return value.n

    assert call(factory(), value=[{"n": 1}]).text == "1"
    assert call(second, value={"n": 2}).text == "2"


def untyped(a): ...
def starred(*a: int): ...
def opaque(a: threading.Thread): ...
def unresolved(a: "Missing"): ...  # noqa: F821
def generator():
    yield


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: untyped, "'a' of tool 'untyped' has no type hint"),
        (lambda: starred, "name each parameter"),
        (lambda: opaque, "Thread has no JSON form"),
        (lambda: unresolved, "Missing.*module level"),
        (lambda: generator, "is a generator"),
        (lambda: tool(generator), "is a generator"),
        (lambda: lambda: 1, "<lambda>.*name="),
        (lambda: "draw", "must be a function"),
        (lambda: tool(draw, name="a b"), "tool name 'a b'"),
        (lambda: tool(draw, exclusive=bool), "True or False"),
        (lambda: tool(draw, timeout=0), "seconds above 0"),
        (lambda: tool(draw, timeout="5"), "seconds above 0"),
        (lambda: tool(draw, timeout=float("nan")), "seconds above 0"),
        (lambda: tool(draw, need_approval=True), "no option 'need_approval'"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_with_the_cause(make, message):
    with pytest.raises(ConfigError, match=message):
        to_tool(make())


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ('say "é"', 'say "é"'),
        (None, "null"),
        ({"at": Point(1), 2: datetime.date(2020, 1, 2)}, '{"at":{"x":1,"y":0},"2":"2020-01-02"}'),
        (["caf\udce9"], '["caf\ufffd"]'),
        (ToolOutput([1]), "[1]"),
    ],
)
def test_results_become_text(value, text):
    assert call(tool(lambda: value, name="give")).text == text


def test_a_tool_gets_its_own_copy_of_the_arguments():
    def spoil(data: Any):
        data["list"].clear()

    data = {"list": [1]}
    call(spoil, data=data)
    assert data == {"list": [1]}


def test_a_description_is_reused_and_does_not_keep_its_function_alive():
    def add(a: int): ...

    assert to_tool(add).spec.parameters is to_tool(add).spec.parameters
    assert to_tool(Counter().add).spec.parameters is to_tool(Counter().add).spec.parameters
    reference = weakref.ref(add)
    del add
    gc.collect()
    assert reference() is None


def test_sync_tools_run_side_by_side_with_the_callers_context():
    variable, barrier = contextvars.ContextVar("variable"), threading.Barrier(40)

    def meet():
        barrier.wait(30)
        return variable.get()

    async def one(number):
        variable.set(number)
        return int((await acall(meet)).text)

    async def main():
        return await asyncio.gather(*map(one, range(40)))

    assert asyncio.run(main()) == list(range(40))


@pytest.mark.parametrize("error", [StopIteration, SystemExit, asyncio.CancelledError])
def test_a_sync_tool_cannot_hang_or_end_the_loop_by_raising(error):
    def fail():
        raise error

    with pytest.raises(RuntimeError, match=error.__name__):
        call(fail)


def test_an_async_tool_cannot_exit_the_process():
    async def leave():
        sys.exit(3)

    with pytest.raises(RuntimeError, match="SystemExit: 3"):
        call(leave)


def test_a_result_after_cancellation_is_dropped_quietly(caplog):
    started, release, threads = threading.Event(), threading.Event(), []

    def slow():
        threads.append(threading.current_thread())
        started.set()
        release.wait(30)
        raise ValueError("late")

    async def main():
        task = asyncio.create_task(acall(slow))
        await until(started.is_set)
        task.cancel()
        await asyncio.wait([task])
        release.set()
        await until(lambda: not threads[0].is_alive())
        await asyncio.sleep(0)

    asyncio.run(main())
    assert not caplog.records


def test_a_stuck_tool_does_not_block_exit_and_no_optional_library_loads():
    program = """
import asyncio, sys, threading
from rho_fsm.tools import ToolContext
from rho_fsm.tools._function import to_tool
def stuck(a: list[int]):
    "Wait."
    threading.Event().wait()
async def main():
    asyncio.ensure_future(to_tool(stuck).invoke({"a": []}, ToolContext(deps=None)))
    await asyncio.sleep(0)
asyncio.run(main())
print({"pydantic", "docstring_parser", "mcp"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"set()\n", b"")


def test_every_array_declares_its_items():
    def take(anything: list, pair: tuple[int, str] | None): ...

    properties = to_tool(take).spec.parameters["properties"]
    assert properties["anything"] == {"type": "array", "items": {}}
    assert properties["pair"]["anyOf"][0]["items"] == {}
    assert "length 2" in to_tool(take).validate({"anything": [], "pair": [1, "a", 3]})
