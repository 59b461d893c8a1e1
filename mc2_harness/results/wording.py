"""Words that the console and the pages share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from mc2_harness.results.timing import Timing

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


def name_values(values: Mapping[str, object]) -> str:
    """Such as `m=16 k=256`."""
    return " ".join(f"{name}={value}" for name, value in values.items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shift_ranks(text: str, by: int) -> str:
    """Adds to the number of each rank that the text names as `name_ranks` does."""
    return _NAMED_RANKS.sub(lambda named: re.sub(r"\d+", lambda rank: str(int(rank[0]) + by), named[0]), text)


def describe_flake(failures: Sequence[object]) -> str:
    return f"failed {len(failures)} time(s) before this result, first with {failures[0]}"


def describe_limit(timing: Timing) -> str:
    if not timing.limit_share:
        return ""
    return (
        f"{timing.limit_share:.0%} of the limit: perfect overlap takes {timing.limit_us:,.1f} us, "
        f"bound by {timing.bound_by}"
        + "; the fused kernel is faster than that phase of the cascade"
        * (timing.limit_share > 1)
    )


def describe_slow_rank(timing: Timing) -> str:
    if timing.slow_rank is None:
        return ""
    place = f" in the {timing.slow_in} call" if timing.slow_in else ""
    return f"rank {timing.slow_rank} is steadily slower than the others{place}"
