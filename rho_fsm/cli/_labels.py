"""The option `--label`, which every command reads in the same way."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import click
import msgspec

from rho_fsm.rules.rule import Label, spelt


def label_option(purpose: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The command gets the labels as a dict, named `label`."""
    return click.option(
        "--label",
        multiple=True,
        metavar="NAME=VALUE",
        callback=lambda context, option, given: _labels_in(given),
        help=f'{purpose} 7 is a number, and "7" a text. May be repeated.',
    )


def _labels_in(given: Sequence[str]) -> dict[str, Label]:
    labels = {}
    for name, equals, text in (each.partition("=") for each in given):
        if not (name and equals):
            raise click.BadParameter("it takes NAME=VALUE, such as customer=c7")
        labels[name] = _value_of(text)
    return labels


def _value_of(text: str) -> Label:
    with contextlib.suppress(ValueError):
        value: Label = msgspec.json.decode(text, type=Label)
        # Ids such as 1.10 and 4e2 would become other ids if they were read as numbers.
        if isinstance(value, str) or spelt(value) == text:
            return value
    return text
