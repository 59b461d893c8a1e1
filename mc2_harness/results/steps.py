"""Finds where a series of nightly figures moved to a new level."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A step is at least this many standard errors high.
_STANDARD_ERRORS = 5.0
# The median distance between two neighbours of normal noise, in standard deviations.
_MEDIAN_DISTANCE = 0.954


class Step(NamedTuple):
    start: int
    """The index of the first value on the new level."""
    length: int
    before: float
    after: float
    is_gradual: bool
    """Whether less than half of the move happened at `start`."""


def find_steps(values: Sequence[float], smallest_change: float, noise: float = 0.0) -> list[Step]:
    """Binary segmentation of the logarithms. One odd value is no step, unless it is the last.

    The values are positive. `noise` is the least standard deviation to assume for a logarithm.
    """
    if len(values) < 2 or max(values) < min(values) * (1 + smallest_change):
        return []
    logs = np.log(values)
    # The largest move is left out, since it may be the step itself.
    distances = sorted(np.abs(np.diff(logs)).tolist())[:-1]
    noise = max(noise, median(distances or [0.0]) / _MEDIAN_DISTANCE, 1e-6)
    smooth = logs.copy()
    smooth[1:-1] = np.sort([logs[:-2], logs[1:-1], logs[2:]], axis=0)[1]
    bounds = [0, *_splits(smooth, 0, noise), len(values)]
    while True:
        levels = [median(values[start:end]) for start, end in pairwise(bounds)]
        heights = [abs(math.log(after / before)) for before, after in pairwise(levels)]
        if not heights or min(heights) >= math.log1p(smallest_change):
            spans = zip(pairwise(bounds[1:]), pairwise(levels), heights, strict=True)
            return [
                Step(start, end - start, *pair, bool(abs(logs[start] - logs[start - 1]) < height / 2))
                for (start, end), pair, height in spans
            ]
        del bounds[1 + heights.index(min(heights))]


def _splits(logs: NDArray[np.float64], offset: int, noise: float) -> list[int]:
    if (count := len(logs)) < 2:
        return []
    left = np.arange(1, count)
    # For each split, the difference of the two means over its standard error.
    scores = np.abs(np.cumsum(logs - logs.mean())[:-1]) / np.sqrt(left * (count - left) / count) / noise
    if scores.max() < _STANDARD_ERRORS:
        return []
    best = int(scores.argmax()) + 1
    return [*_splits(logs[:best], offset, noise), offset + best, *_splits(logs[best:], offset + best, noise)]
