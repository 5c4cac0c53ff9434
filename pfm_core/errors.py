"""Errors whose message says everything, so that they need no traceback."""

import difflib
from collections.abc import Iterable

from pfm_core.redaction import redacted


class Failure(Exception):
    """Work could not be finished, for the reason given."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class Outage(Failure):
    """Storage is full or out of reach, which may pass."""


class Mistake(Failure):
    """The recipe, an argument or a file that they name is wrong."""

    exit_status = 2


class Rejection(Failure):
    """A model does not meet the conditions for production."""

    exit_status = 3


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    names = list(valid)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}."
