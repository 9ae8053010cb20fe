"""Validating and normalising what callers pass to an agent, whichever driver runs it."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from rho_fsm.answers import Approve, Deny, PendingCall
from rho_fsm.base.text import mend, plain
from rho_fsm.core import decisions_in, inputs
from rho_fsm.errors import ConfigError, FormatError
from rho_fsm.formats.attachments import FileSource, load_files
from rho_fsm.messages import File, Image, ImageSource, ToolOutput, load_images
from rho_fsm.runtime.driving.outside_values import valid_output

Answer: TypeAlias = bool | Approve | Deny | ToolOutput


def as_text(value: str, what: str = "a message") -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{what} must be a str, not {type(value).__name__}")
    return mend(str.__str__(value))


def as_optional_text(value: str | None, what: str) -> str | None:
    return None if value is None else as_text(value, what)


def as_prompt(
    text: str,
    images: Iterable[ImageSource] = (),
    files: Iterable[FileSource] = (),
    on_pending: inputs.OnPending = None,
) -> inputs.Prompt:
    if on_pending not in ("cancel", "refuse", "queue", None):
        raise ConfigError(f"on_pending is 'cancel', 'refuse' or 'queue', not {on_pending!r}")
    attached = [*load_images(images), *load_files(files)]
    return inputs.Prompt(
        as_text(text),
        tuple(each for each in attached if isinstance(each, Image)),
        tuple(each for each in attached if isinstance(each, File)),
        on_pending,
    )


def as_approve(
    call_id: str,
    arguments: Mapping[str, Any] | None,
    by: str | None,
    role: str | None,
    shown: PendingCall | None = None,
) -> inputs.Approve:
    if shown is not None:
        if not isinstance(shown, PendingCall):
            raise ConfigError(f"shown= takes a pending call, not {type(shown).__name__}")
        shown = PendingCall(shown.id, shown.name, plain(shown.arguments), rules=shown.rules)
    if arguments is not None and not isinstance(arguments, Mapping):
        raise ConfigError(f"edited arguments must be a dict, not {type(arguments).__name__}")
    try:
        edited = None if arguments is None else plain(dict(arguments))
    except FormatError as error:
        raise ConfigError(f"the edited arguments cannot be stored: {error}") from None
    return inputs.Approve(
        _as_id(call_id), edited, as_optional_text(by, "by"), as_optional_text(role, "role"), shown
    )


def as_deny(call_id: str, reason: str, by: str | None) -> inputs.Deny:
    return inputs.Deny(_as_id(call_id), as_text(reason or "", "reason"), as_optional_text(by, "by"))


def as_result(call_id: str, output: ToolOutput) -> inputs.GiveResult:
    if not isinstance(output, ToolOutput):
        raise ConfigError(f"a call's result is a ToolOutput, not {type(output).__name__}")
    return inputs.GiveResult(_as_id(call_id), valid_output(output))


def as_resolve(call_id: str, happened: bool) -> inputs.Resolve:
    if not isinstance(happened, bool):
        raise ConfigError(f"happened is True or False, not {happened!r}")
    return inputs.Resolve(_as_id(call_id), happened)


def as_resume(approvals: Mapping[str, Answer] | None) -> inputs.Resume:
    answers = {} if approvals is None else approvals
    if not isinstance(answers, Mapping) or not all(isinstance(a, Answer) for a in answers.values()):
        raise ConfigError(
            "approvals maps each call's id to True or False, Approve(...), Deny(...) or, for an "
            "external tool, a ToolOutput"
        )
    commands = [_as_command(key, each) for key, each in answers.items()]
    return inputs.Resume(tuple(d for each in commands for d in decisions_in(each)))


def _as_command(call_id: str, answer: Answer) -> inputs.Command:
    if isinstance(answer, bool):
        answer = Approve() if answer else Deny()
    if isinstance(answer, Approve):
        return as_approve(call_id, answer.arguments, answer.by, answer.role, answer.shown)
    if isinstance(answer, Deny):
        return as_deny(call_id, answer.reason, answer.by)
    return as_result(call_id, answer)


def _as_id(call_id: str) -> str:
    return as_text(call_id, "a call's id")
