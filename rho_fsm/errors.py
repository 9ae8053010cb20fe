"""The exceptions that rho-fsm raises on purpose."""


class RhoError(Exception):
    """The base of all of them. Its message names the cause, and is fit to show a user."""


class ConfigError(RhoError, ValueError):
    """A model, key, policy, tool or other setting cannot be used."""


class FormatError(RhoError, ValueError):
    """Data is not the event, entry, trace or journal that it should be."""


class RefusedError(RhoError, RuntimeError):
    """The agent cannot take this command in its present state. Nothing was changed."""


class SessionError(RhoError):
    """A session cannot be read or written."""


class SessionLockedError(SessionError):
    """Another writer holds the session."""


class ToolError(RhoError):
    """A tool raises this to say that it failed and changed nothing. The model sees the message."""


class UnknownOutcomeError(RhoError):
    """A tool raises this to say that it failed, and may have acted. The model sees the message."""


class MissingExtraError(RhoError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, extra: str) -> None:
        super().__init__(
            f"this needs the '{extra}' extra: in rho-fsm's folder, run pip install '.[{extra}]' "
            f"(as a requirement it is rho-fsm[{extra}])"
        )
