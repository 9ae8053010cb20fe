"""Tells the model the context that an AG-UI page gives, such as what its user is looking at."""

from collections.abc import Sequence

from rho_fsm import core
from rho_fsm.base.threads import in_thread
from rho_fsm.entries import Entry, NoticeEntry
from rho_fsm.messages import Text
from rho_fsm.runtime.driving.hooks import CheckInput
from rho_fsm.web._receipts import new_place
from rho_fsm.web._screening import screened_text

_CONTEXT = "rho.web_context"
_GIVEN = "The user's page gives this context, in place of any earlier one:\n"
_WITHDRAWN = "The user's page no longer gives any context."


async def context_notices(
    context: str, log: Sequence[Entry], check: CheckInput | None, has_prompt: bool
) -> list[Entry]:
    """Return a notice, if the model has yet to be told. It is not put in the system prompt, since
    a page has no more authority than its user.
    """
    if not (context or has_prompt):
        return []  # A page need not repeat its context merely to answer a call.
    told = await in_thread(lambda: _last_told(log))
    screened = await screened_text(check, context, "the page's context")
    text = _GIVEN + screened if screened else _WITHDRAWN
    return [] if text == told else [NoticeEntry(*new_place(log[-1].id), (Text(text),), _CONTEXT)]


def _last_told(log: Sequence[Entry]) -> str:
    _, kept, recent = core.window_of(log)
    notices = (entry for entry in reversed(kept + recent) if isinstance(entry, NoticeEntry))
    return next((each.text for each in notices if each.custom_type == _CONTEXT), _WITHDRAWN)
