"""States, inputs and effects to and from JSON data, for journals and remote drivers."""

from collections.abc import Callable
from typing import Any, get_args, get_origin, get_type_hints

import cattrs
import msgspec
from attrs import evolve
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override
from cattrs.strategies import configure_tagged_union

from rho_fsm.base.trail import Trail
from rho_fsm.core import inputs
from rho_fsm.core._state import State
from rho_fsm.core._stored import UPGRADES
from rho_fsm.core.calls._call_state import Calls, CallState
from rho_fsm.core.effects import Effect
from rho_fsm.errors import FormatError
from rho_fsm.formats.codec import explain, make_converter
from rho_fsm.messages import File, Image, ToolOutput
from rho_fsm.rules import amounts
from rho_fsm.rules.keyed import Registers
from rho_fsm.rules.registers import Mark, Register, Step
from rho_fsm.rules.rule import Function, Label


def dump(value: Any) -> Any:
    """A `State`, an input or an effect as JSON data. Inputs and effects carry a `type`."""
    union = next(
        (union for union in (inputs.Input, Effect) if type(value) in get_args(union)), None
    )
    return _converter.unstructure(value, union)


def load(data: Any, kind: Any) -> Any:
    """Reverse `dump`. `kind` is `State`, `inputs.Input` or `effects.Effect`."""
    try:
        value = _converter.structure(data, kind)
    except cattrs.BaseValidationError as error:
        raise FormatError(explain(error)) from None
    except (KeyError, TypeError, AttributeError) as error:
        raise FormatError(f"expected an object of a known 'type' ({error})") from None
    if isinstance(value, State):
        return evolve(value, outline=value.outline.with_starts(value.setup.rulebook))
    return value


def _is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _field_types(kind: Any) -> dict[str, Any]:
    return {name: t for name, t in get_type_hints(kind).items() if name in kind.__struct_fields__}


def _struct_writer(kind: Any) -> Callable[[Any], Any]:
    hooks = {name: _converter.get_unstructure_hook(t) for name, t in _field_types(kind).items()}
    return lambda value: {name: write(getattr(value, name)) for name, write in hooks.items()}


def _struct_reader(kind: Any) -> Callable[[Any, Any], Any]:
    """A field that an earlier version did not store gets its default."""
    types = _field_types(kind)
    return lambda data, _: kind(
        **{
            name: _converter.structure(item, types[name])
            for name, item in data.items()
            if name in types
        }
    )


def _upgrading_reader(kind: Any) -> Callable[[Any, Any], Any]:
    read = _struct_reader(kind) if _is_struct(kind) else make_dict_structure_fn(kind, _converter)
    return lambda data, _: read(UPGRADES[kind](data), kind)


def _register_as(kind: Any, form: Any) -> None:
    """Write a collection as the plain one of type `form`."""
    plain, build = get_origin(form), get_origin(kind) or kind
    _converter.register_unstructure_hook_func(
        lambda each: each == kind, lambda value: _converter.unstructure(plain(value), form)
    )
    _converter.register_structure_hook_func(
        lambda each: each == kind, lambda data, _: build(_converter.structure(data, form))
    )


_converter = make_converter()
_converter.register_unstructure_hook_factory(_is_struct, _struct_writer)
_converter.register_structure_hook_factory(_is_struct, _struct_reader)
_converter.register_structure_hook_factory(lambda kind: kind in list(UPGRADES), _upgrading_reader)
for _number in (amounts.Number, amounts.Number | None):
    _converter.register_unstructure_hook(_number, lambda n: n if n is None else amounts.stored(n))
    _converter.register_structure_hook(
        _number, lambda n, _: n if n is None else amounts.restored(n)
    )
for _scalar in (Label, int | str):
    _converter.register_structure_hook(_scalar, lambda value, _: value)
_register_as(Registers, dict[str, Register])
_register_as(Calls, list[CallState])
for _item in (str, Mark, Step):
    _register_as(Trail[_item], list[_item])  # type: ignore[valid-type]
_converter.register_unstructure_hook(Step, lambda step: [step.at, amounts.stored(step.before)])
_no_code = override(omit=True)
_converter.register_unstructure_hook(
    Function, make_dict_unstructure_fn(Function, _converter, run=_no_code)
)
_converter.register_structure_hook(
    Function, make_dict_structure_fn(Function, _converter, run=_no_code)
)
_converter.register_structure_hook(
    ToolOutput,
    make_dict_structure_fn(
        ToolOutput,
        _converter,
        images=override(struct_hook=lambda data, _: _converter.structure(data, list[Image])),
        files=override(struct_hook=lambda data, _: _converter.structure(data, list[File])),
    ),
)
for _union in (Register, inputs.Deferred, inputs.Command | inputs.Outcome, inputs.Input, Effect):
    configure_tagged_union(_union, _converter, tag_name="type")
