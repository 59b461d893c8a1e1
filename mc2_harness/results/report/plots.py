"""Where speed-ups and mask rates, with their intervals, lie along an axis."""

from collections.abc import Sequence
from typing import NamedTuple

from mc2_harness.results.timing import Timing


class Estimate(NamedTuple):
    low: float
    value: float
    high: float


def speed_up(timing: Timing) -> Estimate:
    """The interval pairs the far ends of the two medians' intervals, so it errs on the wide side."""
    (fused_low, fused_high), (cascade_low, cascade_high) = (
        timing.fused.interval_us,
        timing.cascade.interval_us,
    )
    return Estimate(cascade_low / fused_high, timing.speed_up, cascade_high / fused_low)


def mask_rate(timing: Timing) -> Estimate | None:
    """None for a cascade that lacks one of the two phases."""
    shorter = min(timing.communication_us or 0.0, timing.compute_us or 0.0)
    if not shorter:
        return None
    (fused_low, fused_high), (cascade_low, cascade_high) = (
        timing.fused.interval_us,
        timing.cascade.interval_us,
    )
    return Estimate(
        (cascade_low - fused_high) / shorter, timing.mask_rate, (cascade_high - fused_low) / shorter
    )


class Axis:
    """Spans the values, and `mark`: the value at which fusing gains nothing."""

    def __init__(self, estimates: Sequence[Estimate | None], mark: float) -> None:
        values = [mark, *(estimate.value for estimate in estimates if estimate)]
        margin = max((max(values) - min(values)) / 8, 0.1)
        self.mark = mark
        self.low = min(values) - margin
        self.high = max(values) + margin

    def percent(self, value: float) -> float:
        return round(100 * min(max((value - self.low) / (self.high - self.low), 0.0), 1.0), 1)
