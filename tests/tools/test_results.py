"""A result reaches the model as its data, or as an error that names its type."""

import collections
import io
import ipaddress
import itertools
import json
import sqlite3
import types
import weakref
from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePosixPath

import pytest

from rho_fsm.errors import ToolError
from rho_fsm.tools import ToolOutput, tool
from rho_fsm.tools._results import ResultError
from tests.tools.calling import call


def given(make):
    return json.loads(call(tool(lambda: make(), name="give")).text)


@dataclass
class Report:
    rows: object


async def counting():
    yield 1
    yield 2


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: (n * n for n in range(3)), [0, 1, 4]),
        (lambda: Report(map(str, [1])), {"rows": ["1"]}),
        (lambda: {"a": 1}.items(), [["a", 1]]),
        (lambda: types.MappingProxyType({"a": range(2)}), {"a": [0, 1]}),
        (lambda: collections.deque([1]), [1]),
        (lambda: io.StringIO("a\nb"), ["a\n", "b"]),
        (lambda: ToolOutput(iter([1])), [1]),
        (counting, [1, 2]),
        (lambda: [PurePosixPath("a/b"), ipaddress.ip_network("10.0.0.0/8")], ["a/b", "10.0.0.0/8"]),
        (lambda: types.SimpleNamespace(a=1), "namespace(a=1)"),
    ],
)
def test_iterators_and_collections_give_their_items(make, data):
    assert given(make) == data


@pytest.mark.parametrize("fetch", [sqlite3.Cursor.fetchall, iter])
def test_rows_keep_every_column_and_are_read_on_the_tools_thread(fetch):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as shared:

        def query():
            database = sqlite3.connect(":memory:") if fetch is iter else shared
            database.row_factory = sqlite3.Row
            cursor = database.execute("select 1 as id, 2 as id, 'a' as name")
            weakref.finalize(cursor, database.close)
            return fetch(cursor)

        assert given(query) == [{"id": 1, "id (2)": 2, "name": "a"}]


def test_numpy_values_keep_their_types_and_all_their_items():
    numpy = pytest.importorskip("numpy")
    scalars = {numpy.int64(1): numpy.False_, "x": numpy.float32(0.5), "y": numpy.float64("nan")}
    assert given(lambda: scalars) == {"1": False, "x": 0.5, "y": None}
    assert given(lambda: numpy.arange(2000).reshape(2, -1))[1] == list(range(1000, 2000))
    assert given(lambda: numpy.array(["2025-01-02"], "datetime64[ns]"))[0].startswith("2025-01-02")


def test_a_data_frame_gives_every_row_and_its_labels():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"n": range(70), "kind": ["a", "b"] * 35})
    assert given(lambda: frame) == [{"n": n, "kind": "ab"[n % 2]} for n in range(70)]
    assert given(lambda: frame.n) == list(range(70))
    assert given(lambda: frame.groupby("kind").min()) == [
        {"kind": "a", "n": 0},
        {"kind": "b", "n": 1},
    ]
    assert given(frame.kind.value_counts) == {"a": 35, "b": 35}
    gaps = pandas.DataFrame(
        {"at": pandas.to_datetime(["2025-01-02", None]), "n": pandas.array([None, 1], "Int64")}
    )
    assert given(lambda: gaps) == [{"at": "2025-01-02T00:00:00", "n": None}, {"at": None, "n": 1}]


class Opaque: ...


class Response:
    def __repr__(self):
        return "<Response [200]>"


def failing():
    yield 1
    raise ToolError("too late")


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Opaque, "Opaque has no JSON form"),
        (lambda: Report([Response()]), "Response has no JSON form"),
        (lambda: {"next": failing}, "function has no JSON form"),
        (itertools.count, "itertools.count has more than 100000 items"),
        (failing, "too late"),
        (circular, "nested more than"),
    ],
)
def test_a_result_without_data_raises_since_the_tool_did_run(make, message):
    with pytest.raises(ResultError, match=f"the tool ran, but.*{message}"):
        given(make)
