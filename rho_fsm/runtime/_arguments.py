"""Checking and mending what callers pass to an agent, whichever driver runs it."""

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
    decided = dict(approvals or {})
    if not all(isinstance(decision, bool) for decision in decided.values()):
        raise ConfigError("approvals maps each call's id to True or False")
    return inputs.Resume(decided)


def check_subscriber(subscriber: object) -> None:
    if not callable(subscriber) or inspect.iscoroutinefunction(subscriber):
        raise ConfigError("a subscriber is a plain function; to await, use agent.stream")
