"""The measurements of a performance case."""

# ruff: noqa: RUF012 (pydantic copies these defaults)

import math
from typing import Literal, NamedTuple

from pydantic import computed_field

from mc2_harness.results.stored import Stored

SMALLEST_EFFECT = 0.05
TIME_BUDGET_SECONDS = 3.0

# Which columns an operator's established performance files have. Usually only some chips get the mask rate
# and the cascade's phases.
CsvLayout = Literal["usual", "always_mask_rate", "always_phases", "no_matmul"]
SideName = Literal["fused", "cascade"]


class Estimate(NamedTuple):
    """A figure inside its 95% interval."""

    low: float
    value: float
    high: float


class Measurement(Stored):
    """One contender: the fused kernel or the cascade. Each sample is the slowest rank's time."""

    samples_us: list[float]
    median_us: float
    # The median's 95% interval.
    interval_us: tuple[float, float]
    rank_medians_us: list[float]
    # Each rank's median time outside collectives, in which it waits for no other rank.
    rank_own_us: list[float] = []
    # The peak of the call itself, on the worst rank.
    memory_mb: float
    # (slowest - fastest rank's median) / fastest.
    rank_spread: float = 0.0
    # Per rank.
    tflops: float | None = None
    bus_gb_per_s: float | None = None

    @property
    def is_sound(self) -> bool:
        return all(0 < time < math.inf for time in (self.median_us, *self.interval_us, *self.samples_us))

    @property
    def uncertainty(self) -> float:
        """How far the interval reaches from the median, as a share of the median."""
        low, high = self.interval_us
        return max(self.median_us - low, high - self.median_us) / self.median_us

    @property
    def slowest_rank(self) -> int:
        return self.rank_medians_us.index(max(self.rank_medians_us))


class Figures(Stored):
    """What a curve shows of one timing."""

    fused_us: Estimate
    cascade_us: Estimate
    speed_up: Estimate
    # Of the fused kernel.
    tflops: Estimate | None = None
    bus_gb_per_s: Estimate | None = None


class Change(Stored):
    """How a case's time compares with a baseline run's."""

    verdict: Literal["slower", "faster", "unchanged", "not compared"]
    # The fused time over the baseline's, with the cascade's change divided out. 1 when not compared.
    ratio: float = 1.0
    note: str = ""
    baseline: Figures | None = None

    def __str__(self) -> str:
        size = "" if self.verdict == "not compared" else f" ({self.ratio - 1:+.1%})"
        return f"{self.verdict}{size}" + (f": {self.note}" if self.note else "")


class Timing(Stored):
    # Sample i of one was taken right beside sample i of the other.
    fused: Measurement
    cascade: Measurement
    # The cascade's two phases.
    communication_us: float | None = None
    compute_us: float | None = None
    # If the fused call has several kernels: the median of each, and of their sum, on the slowest rank.
    kernels_us: dict[str, float] = {}
    kernels_together_us: float | None = None
    # False when the result was wrong.
    valid: bool = True
    noisy: bool = False
    slow_rank: int | None = None
    # The call in which that rank is slow.
    slow_in: SideName | None = None
    change: Change | None = None
    # The row's input_tensor_shape, _range and _dtype as Python prints them; empty if it has no such columns.
    input_cells: list[str] = []
    chip: str | None = None
    csv_layout: CsvLayout = "usual"

    @property
    def speed_up(self) -> float:
        return self.cascade.median_us / self.fused.median_us

    @computed_field  # type: ignore[prop-decorator]
    @property
    def limit_us(self) -> float | None:
        """How long perfect overlap takes: the longer of the cascade's two phases."""
        return max(self.communication_us or 0.0, self.compute_us or 0.0) or None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def bound_by(self) -> Literal["compute", "communication"] | None:
        if not self.limit_us:
            return None
        return "compute" if self.limit_us == self.compute_us else "communication"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def limit_share(self) -> float | None:
        """The limit over the fused time: 1 is perfect overlap. A wrong result has none."""
        has_share = self.valid and self.fused.median_us > 0
        return self.limit_us / self.fused.median_us if has_share and self.limit_us else None

    @property
    def mask_rate(self) -> float:
        """How much of the cascade's shorter phase the fused kernel hides."""
        shorter = min(self.communication_us or 0.0, self.compute_us or 0.0)
        return (self.cascade.median_us - self.fused.median_us) / shorter if shorter else 0.0
