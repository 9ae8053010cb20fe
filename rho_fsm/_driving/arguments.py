"""Checking and mending what callers pass to an agent, whichever driver runs it."""

import contextlib
import inspect
from collections.abc import Iterable, Mapping

from rho_fsm._text import mend
from rho_fsm.core import inputs
from rho_fsm.errors import ConfigError
from rho_fsm.messages import ImageSource, load_images


def as_text(value: str, what: str = "a message") -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{what} must be a str, not {type(value).__name__}")
    return mend(value)


def as_optional_text(value: str | None, what: str) -> str | None:
    return None if value is None else as_text(value, what)


def as_prompt(text: str, images: Iterable[ImageSource]) -> inputs.Prompt:
    return inputs.Prompt(as_text(text), load_images(images))


def as_resume(approvals: Mapping[str, bool] | None) -> inputs.Resume:
    decided = {} if approvals is None else approvals
    if not isinstance(decided, Mapping) or not all(type(each) is bool for each in decided.values()):
        raise ConfigError("approvals maps each call's id to True or False")
    return inputs.Resume(dict(decided))


def check_subscriber(subscriber: object) -> None:
    if not callable(subscriber) or inspect.iscoroutinefunction(subscriber):
        raise ConfigError("a subscriber is a plain function; to await, use agent.stream")
    try:
        with contextlib.suppress(ValueError):  # A built-in with no signature.
            inspect.signature(subscriber, follow_wrapped=False).bind("session_id", "event")
    except TypeError:
        raise ConfigError("a subscriber takes two arguments: session_id and event") from None
