"""What an audit finds."""

from typing import Literal

from attrs import frozen


@frozen
class Breach:
    """A call that took effect against a rule, or a run that finished without a required call.

    In the second case, `kind` is "owed", and `call_id` and `tool` identify the last call that left
    the required call outstanding. They are None if it was required from the start.
    """

    conversation: int  # The conversation's position in the file, counted from 1.
    call_id: str | None
    tool: str | None
    rule: str  # The rule's name.
    line: int
    kind: Literal["forbidden", "owed"] = "forbidden"
    certain: bool = True  # False if it depends on an earlier call whose outcome is unknown.

    def __str__(self) -> str:
        call = f"{self.tool!r} (call {self.call_id!r})"
        if self.kind == "forbidden":
            what = f'{call} broke the rule "{self.rule}"'
        else:
            cause = "" if self.tool is None else f" after {call}"
            what = f'a run was done{cause} without satisfying the rule "{self.rule}"'
        doubt = "" if self.certain else ". This rests on a call whose outcome is unknown"
        return f"conversation {self.conversation}, line {self.line}: {what}{doubt}"
