"""Turns timing samples into figures, and says when there are enough of them.

A table of times has one row per sample and one column per rank, in microseconds.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mc2_harness.results.timing import Estimate, Figures, Measurement, Timing

Times = NDArray[np.float64]
Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]

CONFIDENCE = 0.95
TARGET_UNCERTAINTY = 0.03
FEWEST_SAMPLES = 20
# The fewest samples whose median has a 95% interval.
FEWEST_PAIRS = 6

# A rank is steadily slow when it lags the others by this share of the call, in this share of the samples.
SLOW_RANK_LAG = 0.10
SLOW_RANK_SHARE = 0.9


@dataclass
class Work:
    """What one call does on one rank."""

    flops: float = 0.0
    bus_bytes: float = 0.0


def bus_bytes(collective: Collective, size_bytes: int, ranks: int) -> float:
    """nccl-tests' numerator of bus bandwidth. `size_bytes` is the larger of a rank's input and output."""
    passes = 2 if collective == "all_reduce" else 1
    return size_bytes * passes * (ranks - 1) / ranks


def median_interval(samples: Times) -> tuple[float, float]:
    """The median's 95% interval from order statistics, which holds for any distribution.

    Below 6 samples no such interval exists, and this is their range.
    """
    ordered, outside = np.sort(samples), _samples_outside(len(samples))
    return float(ordered[outside]), float(ordered[-1 - outside])


@cache
def _samples_outside(count: int) -> int:
    """On each side of the interval."""
    outside, tail = 0, 1 / 2**count
    while (tail := tail + math.comb(count, outside + 1) / 2**count) <= (1 - CONFIDENCE) / 2:
        outside += 1
    return outside


def measurement(times: Times, memory_mb: float, work: Work) -> Measurement:
    slowest = times.max(axis=1)
    median = float(np.median(slowest))
    rank_medians = np.median(times, axis=0)
    return Measurement(
        samples_us=slowest.round(3).tolist(),
        median_us=median,
        interval_us=median_interval(slowest),
        rank_medians_us=rank_medians.tolist(),
        memory_mb=memory_mb,
        rank_spread=float(rank_medians.max() / rank_medians.min() - 1),
        tflops=work.flops / median / 1e6 or None,
        bus_gb_per_s=work.bus_bytes / median / 1e3 or None,
    )


def figures_of(timing: Timing) -> Figures:
    """Of a valid timing. The speed-up's interval comes from the pairs, so their shared noise cancels."""
    fused, cascade = timing.fused, timing.cascade
    ratios = [slow / fast for slow, fast in zip(cascade.samples_us, fused.samples_us, strict=False)]
    low, high = median_interval(np.array(ratios or [timing.speed_up]))
    time = _time(fused)

    def rate(value: float | None) -> Estimate | None:
        return Estimate(*(value * time.value / each for each in reversed(time))) if value else None

    return Figures(
        fused_us=time,
        cascade_us=_time(cascade),
        speed_up=Estimate(min(low, timing.speed_up), timing.speed_up, max(high, timing.speed_up)),
        tflops=rate(fused.tflops),
        bus_gb_per_s=rate(fused.bus_gb_per_s),
    )


def _time(measured: Measurement) -> Estimate:
    return Estimate(measured.interval_us[0], measured.median_us, measured.interval_us[1])


def is_settled(measured: Measurement) -> bool:
    return len(measured.samples_us) >= FEWEST_SAMPLES and measured.uncertainty <= TARGET_UNCERTAINTY


def steadily_slow_rank(own: Times, calls: Times) -> int | None:
    """The rank that takes longer than the others in nearly every call, and by more than the calls vary.

    Whole calls cannot show it, because the others wait for it in the collective.
    """
    samples, ranks = own.shape
    if ranks < 2 or samples < FEWEST_PAIRS:
        return None
    suspect = int(np.median(own, axis=0).argmax())
    lag = own[:, suspect] - np.median(np.delete(own, suspect, axis=1), axis=1)
    quick, usual, slow = np.percentile(calls.max(axis=1), [10, 50, 90])
    lagging = lag > max(SLOW_RANK_LAG * usual, slow - quick)
    return suspect if lagging.mean() >= SLOW_RANK_SHARE else None
