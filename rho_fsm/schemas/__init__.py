"""Tools' JSON schemas: what providers demand of them, and how arguments are read against them."""

from rho_fsm.schemas._form import (
    NAME_CHARS,
    NAME_LENGTH,
    declare_items,
    name_problems,
    plain_object,
)
from rho_fsm.schemas._reading import Fault, Path, for_the_model, located, read_against, summary

__all__ = [
    "NAME_CHARS",
    "NAME_LENGTH",
    "Fault",
    "Path",
    "declare_items",
    "for_the_model",
    "located",
    "name_problems",
    "plain_object",
    "read_against",
    "summary",
]
