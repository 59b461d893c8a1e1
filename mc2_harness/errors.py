"""Errors that a user can act on. The command line prints them as one line, with no traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Something that the user gave, or the machine that they gave it on, cannot be used."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, naming the nearest choice; empty when none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
