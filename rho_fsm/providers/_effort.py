"""Maps the reasoning effort that a user asked for to one that the model accepts."""

from rho_fsm.model import ProviderError
from rho_fsm.providers._vendors import EFFORTS, Dialect

LEVELS = f"the levels are {', '.join(EFFORTS)}"


def effort_for(asked: str | None, dialect: Dialect) -> str | None:
    """The nearest level that the model accepts, or the higher one in a tie.

    A word that is not one of our levels may be specific to the server, so it is sent unchanged.
    """
    if not asked:
        return None
    if (level := _level(asked)) is None:
        _refuse_if_mistyped(asked)
        return asked
    place = EFFORTS.index(level)
    return min(reversed(dialect.efforts), key=lambda other: abs(EFFORTS.index(other) - place))


def is_unknown(asked: str | None) -> bool:
    return bool(asked and _level(asked) is None)


def _level(word: str) -> str | None:
    word = word.strip().lower()
    return "none" if word == "off" else word if word in EFFORTS else None  # "off" is pi's word.


def _refuse_if_mistyped(asked: str) -> None:
    # Many servers silently ignore an unknown effort, so we have to catch typos ourselves.
    from difflib import get_close_matches

    word = asked.strip().lower()
    guesses = [
        level for level in EFFORTS if level.startswith(word) or sorted(level) == sorted(word)
    ] or get_close_matches(word, EFFORTS, n=1, cutoff=0.7)
    if guesses:
        raise ProviderError(f"unknown effort {asked!r}: did you mean {guesses[0]!r}? ({LEVELS})")
