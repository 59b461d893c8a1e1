"""The established comparison: the fused and the cascade output, each against an fp32 reference."""

from typing import NamedTuple

import numpy as np

SMALL_VALUE, SMALL_TOLERANCE = 1e-3, 1e-5  # for fp16 and bf16
FEWEST_SMALL_VALUES = 100_000


class Errors(NamedTuple):
    worst: float
    mean: float
    rms: float
    wrong_small_values: int


def passes(fused: np.ndarray, cascade: np.ndarray, reference: np.ndarray, largest: float) -> bool:
    """`largest` is the compared dtype's largest finite value."""
    reference = _finite(reference, largest)
    large = np.abs(reference) >= SMALL_VALUE
    found, benchmark = (_errors(_finite(each, largest), reference, large) for each in (fused, cascade))
    judges_small_values = large.size - np.count_nonzero(large) >= FEWEST_SMALL_VALUES
    return not (
        found.worst > 10 * benchmark.worst
        or found.mean > 2 * benchmark.mean
        or found.rms > 2 * benchmark.rms
        or (judges_small_values and found.wrong_small_values > 2 * benchmark.wrong_small_values)
    )


def _finite(values: np.ndarray, largest: float) -> np.ndarray:
    clamped = np.clip(values.ravel(), -largest, largest)
    clamped[np.isnan(clamped)] = 1
    return clamped


def _errors(values: np.ndarray, reference: np.ndarray, large: np.ndarray) -> Errors:
    distance = np.abs(values - reference)
    of_large = distance[large]
    return Errors(
        worst=of_large.max(initial=0),
        mean=of_large.sum() / max(of_large.size, 1),
        rms=np.sqrt(np.mean(np.square(distance))),
        wrong_small_values=np.count_nonzero(distance[~large] > SMALL_TOLERANCE),
    )
