"""The error texts that a page sees. Exceptions and providers' messages are for the operator."""

import re

from rho_fsm.events import EndReason

RUN_FAILURES: dict[EndReason, str] = {
    "error": "The agent could not finish its reply.",
    "max_iterations": "The agent reached its limit on steps.",
    "cost_cap": "The agent reached its limit on cost.",
    "token_cap": "The agent reached its limit on tokens.",
}

# An exception in a result is its class's name, alone or followed by a colon and its message.
_is_exception = re.compile(r"\w+(: |\Z)").match
# These results quote an exception, or a provider's message, after their first words.
_QUOTING = re.compile(
    r"(The sub-agent failed|The tool ran, but its result was withheld"
    r"|This call was (blocked|interrupted)[^:]*(check failed|is unknown)"
    r"|Invalid arguments(?=: \w+(Error|Exception)\b)): "
)


def for_the_user(error: str) -> str:
    """Return a failed call's result without any exception that it quotes."""
    if quoting := _QUOTING.match(error):
        return f"{quoting[1]}."
    return "The tool failed." if _is_exception(error) else error
