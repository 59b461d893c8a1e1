"""Lists, as a sentence gives them."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

_MOST_RUNS = 6
_NAMED_RANKS = re.compile(r"\brank \d+\b|\branks \d+(-\d+)?(, \d+(-\d+)?)*\b")


def name_numbers(noun: str, numbers: Iterable[int]) -> str:
    """Such as `row 3` or `rows 0-7, 12`."""
    ordered = sorted(set(numbers))
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(ordered), lambda each: each[1] - each[0])
    ]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(texts) > _MOST_RUNS:
        texts[_MOST_RUNS:] = [f"... ({len(ordered)} in all)"]
    return f"{noun}{'' if len(ordered) == 1 else 's'} {', '.join(texts)}"


def name_ranks(ranks: Iterable[int]) -> str:
    return name_numbers("rank", ranks)


def shift_ranks(text: str, by: int) -> str:
    """Adds to the number of each rank that the text names as `name_ranks` does."""
    return _NAMED_RANKS.sub(lambda named: re.sub(r"\d+", lambda rank: str(int(rank[0]) + by), named[0]), text)


def describe_flake(failures: Sequence[object]) -> str:
    return f"failed {len(failures)} time(s) before this result, first with {failures[0]}"
