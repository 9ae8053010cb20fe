"""What an audit finds."""

from typing import Literal

from attrs import field, frozen


@frozen
class Breach:
    """A call that took effect against a rule, or a run that finished without a required call.

    `kind` is "unchecked" if the rule would have refused the call because it could not be checked,
    as when a fact was missing. For a run, `kind` is "owed", and `call_id` and `tool` identify the
    last call that left the required call outstanding. They are None if it was required from the
    start.
    """

    conversation: int  # The conversation's place among all that were read, counted from 1.
    call_id: str | None
    tool: str | None
    rule: str  # The rule's name.
    line: int
    kind: Literal["forbidden", "unchecked", "owed"] = "forbidden"
    certain: bool = True  # False if it depends on a call whose outcome is unknown.
    reason: str = field(default="", eq=False)  # What the model would have been told.
    values: dict[str, str] = field(factory=dict, eq=False)  # What the rule looked at.
    file: str | None = field(default=None, eq=False)  # The path, if a list of sources gave one.

    def __str__(self) -> str:
        call = f"{self.tool!r} (call {self.call_id!r})"
        if self.kind == "forbidden":
            what = f'{call} broke the rule "{self.rule}"'
        elif self.kind == "unchecked":
            what = f'{call} ran, though the rule "{self.rule}" could not be checked'
        else:
            cause = "" if self.tool is None else f" after {call}"
            what = f'a run was done{cause} without satisfying the rule "{self.rule}"'
        doubt = "" if self.certain else ". This rests on a call whose outcome is unknown"
        line = f"line {self.line}" + (f" of {self.file}" if self.file else "")
        return f"conversation {self.conversation}, {line}: {what}{doubt}"
