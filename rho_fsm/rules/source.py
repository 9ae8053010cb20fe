"""Reading a user's function: its source, and the arguments and facts that it takes."""

import ast
import functools
import hashlib
import inspect
import linecache
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from types import CodeType
from typing import Any, Literal, TypeAlias

from rho_fsm.errors import ConfigError
from rho_fsm.rules.rule import Fact, Function, Parameter

Definition: TypeAlias = ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef

_SCALARS = (str, int, float, bool)
_QUICK_BUILTINS = ("len", "abs")
_QUICK_TEXT_METHODS = ("startswith", "endswith", "lower", "upper", "strip")
_MAY_LAST_OR_CHANGE = (
    *(ast.While, ast.For, ast.comprehension, ast.With, ast.Import, ast.ImportFrom),
    *(ast.Pow, ast.LShift, ast.AugAssign),
)


def read_function(
    run: Callable[..., Any], gives: Literal["condition", "amount", "limit"]
) -> Function:
    """Its `id` is set once its rule has a name."""
    if isinstance(run, Fact) or not callable(run):
        raise ConfigError(f"a rule's {gives} is a function, not {run!r}")
    try:
        declared = list(inspect.signature(run).parameters.values())
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the parameters of the {gives} {run!r} cannot be read") from error
    parameters = []
    for each in declared:
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise ConfigError(
                f"a rule's {gives} gets each value by its name, so it cannot have the parameter "
                f"`{each}` or a `/`: name the arguments that it needs"
            )
        fact = each.default if isinstance(each.default, Fact) else None
        parameters.append(Parameter(each.name, fact, not fact and each.default is not each.empty))
    text = _in_one_line(run, [each.name for each in parameters])
    digest = hashlib.sha256(ascii((text, _body(run), _constants(run))).encode()).hexdigest()[:16]
    reads_deps = any(each.fact and each.fact.kind == "deps" for each in parameters)
    return Function(
        id="",
        gives=gives,
        parameters=tuple(parameters),
        text=text,
        digest=digest,
        quick=not reads_deps and _only_computes(run),
        run=run,
    )


def definition_of(run: Callable[..., Any]) -> Definition | None:
    """The syntax tree of the function itself, if its file is at hand and still has it."""
    code = getattr(run, "__code__", None)
    if not isinstance(code, CodeType):
        return None
    text = "".join(linecache.getlines(code.co_filename, getattr(run, "__globals__", None)))
    found = [
        node
        for node in _definitions(text).get(code.co_firstlineno, ())
        if getattr(node, "name", "<lambda>") == code.co_name and _spans(node, code)
    ]
    # An outer lambda spans the code of an inner one too.
    return min(found, key=lambda node: len(ast.dump(node)), default=None)


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """The functions of a file, by the line that Python counts as their first."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    by_line: dict[int, list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            first = next(iter(getattr(node, "decorator_list", ())), node)
            by_line.setdefault(first.lineno, []).append(node)
    return by_line


def _spans(node: Definition, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return True
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    places = [
        ((line, column), (last_line, last_column))
        for line, last_line, column, last_column in code.co_positions()
        if last_column
    ]
    return any(start <= first and last <= end for first, last in places)


def _in_one_line(run: Callable[..., Any], names: list[str]) -> str:
    match definition_of(run):
        case ast.Lambda(body=value) | ast.FunctionDef(body=[ast.Return(ast.expr() as value)]):
            return ast.unparse(value)
        case ast.FunctionDef(body=[ast.Expr(ast.Constant()), ast.Return(ast.expr() as value)]):
            return ast.unparse(value)
    name = getattr(run, "__name__", "<lambda>")
    # Constants tell apart the lambdas of an interactive session, which keeps no source.
    constants = getattr(getattr(run, "__code__", None), "co_consts", ())
    shown = [repr(each) for each in constants if isinstance(each, _SCALARS)]
    if name == "<lambda>":
        return f"a function of {', '.join([*names, *shown]) or 'nothing'}"
    return f"{name}({', '.join(names)})"


def _only_computes(run: Callable[..., Any]) -> bool:
    definition = definition_of(run)
    if not isinstance(definition, ast.Lambda | ast.FunctionDef):
        return False
    code = run.__code__
    shadowed = {*code.co_varnames, *code.co_freevars}

    def is_plain(callee: ast.expr) -> bool:
        if isinstance(callee, ast.Name):
            name = callee.id
            return name in _QUICK_BUILTINS and name not in shadowed and name not in run.__globals__
        return isinstance(callee, ast.Attribute) and callee.attr in _QUICK_TEXT_METHODS

    body = definition.body if isinstance(definition.body, list) else [definition.body]
    return not any(
        isinstance(node, _MAY_LAST_OR_CHANGE)
        or (isinstance(node, ast.Call) and not is_plain(node.func))
        or (isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load))
        for part in body
        for node in ast.walk(part)
    )


def _body(run: Callable[..., Any]) -> str:
    definition = definition_of(run)
    return ast.unparse(definition.body) if definition else ""  # type: ignore[arg-type]


def are_confusable(one: Function, other: Function) -> bool:
    """Whether they have one digest, although they have taken different values with them."""
    if one.digest != other.digest or one.run is None or other.run is None or one.run is other.run:
        return False
    return _captured(one.run) != _captured(other.run)


def _constants(run: Callable[..., Any]) -> list[object]:
    """The plain values that tell apart the functions made from one piece of source."""
    return list(filter(_is_constant, _captured(run)))


def _captured(run: Callable[..., Any]) -> list[object]:
    values = [*(getattr(run, "__defaults__", None) or ())]
    values += (getattr(run, "__kwdefaults__", None) or {}).values()
    for cell in getattr(run, "__closure__", None) or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # Not yet assigned.
            continue
    return values


def _is_constant(value: object) -> bool:
    """Whether it cannot change, and is written the same in every process."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, (*_SCALARS, Decimal, Fraction))
