"""States, inputs and effects to and from JSON data, for journals and remote drivers."""

from collections.abc import Callable
from typing import Any, get_args, get_type_hints

import cattrs
import msgspec
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override
from cattrs.strategies import configure_tagged_union

from rho_fsm.core import inputs
from rho_fsm.core._records import PendingCall
from rho_fsm.core._rule_memory import Standing, Standings
from rho_fsm.core.calls._call_state import Call, Calls
from rho_fsm.core.effects import Effect
from rho_fsm.errors import FormatError
from rho_fsm.formats.codec import explain, make_converter
from rho_fsm.messages import Image, ToolOutput


def dump(value: Any) -> Any:
    """A `State`, an input or an effect as JSON data. Inputs and effects carry a `type`."""
    union = next(
        (union for union in (inputs.Input, Effect) if type(value) in get_args(union)), None
    )
    return _converter.unstructure(value, union)


def load(data: Any, kind: Any) -> Any:
    """Reverse `dump`. `kind` is `State`, `inputs.Input` or `effects.Effect`."""
    try:
        return _converter.structure(data, kind)
    except cattrs.BaseValidationError as error:
        raise FormatError(explain(error)) from None
    except (KeyError, TypeError, AttributeError):
        raise FormatError("expected an object of a known 'type'") from None


def _is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _struct_writer(kind: Any) -> Callable[[Any], Any]:
    hooks = {name: _converter.get_unstructure_hook(t) for name, t in get_type_hints(kind).items()}
    return lambda value: {name: write(getattr(value, name)) for name, write in hooks.items()}


def _struct_reader(kind: Any) -> Callable[[Any, Any], Any]:
    """A field that an earlier version did not store gets its default."""
    types = get_type_hints(kind)
    return lambda data, _: kind(
        **{
            name: _converter.structure(item, types[name])
            for name, item in data.items()
            if name in types
        }
    )


_converter = make_converter()
_converter.register_unstructure_hook_factory(_is_struct, _struct_writer)
_converter.register_structure_hook_factory(_is_struct, _struct_reader)
# `PendingCall` subclasses `ToolCall`, whose hooks would drop the subclass's extra fields.
_converter.register_unstructure_hook(PendingCall, make_dict_unstructure_fn(PendingCall, _converter))
_converter.register_structure_hook(PendingCall, make_dict_structure_fn(PendingCall, _converter))
_converter.register_structure_hook(
    ToolOutput,
    make_dict_structure_fn(
        ToolOutput,
        _converter,
        images=override(struct_hook=lambda data, _: _converter.structure(data, list[Image])),
    ),
)
_converter.register_unstructure_hook(
    Standings, lambda machines: _converter.unstructure(dict(machines), dict[str, Standing])
)
_converter.register_structure_hook(
    Standings, lambda data, _: Standings(_converter.structure(data, dict[str, Standing]))
)
_converter.register_unstructure_hook(Calls, lambda calls: _converter.unstructure(calls, list[Call]))
_converter.register_structure_hook(
    Calls, lambda data, _: Calls(_converter.structure(data, list[Call]))
)
for _union in (inputs.Deferred, inputs.Command | inputs.Outcome, inputs.Input, Effect):
    configure_tagged_union(_union, _converter, tag_name="type")
