"""The measurements of a performance case."""

from typing import Literal

from pydantic import BaseModel


class Measurement(BaseModel):
    """One contender: the fused kernel or the cascade. Each sample is the slowest rank's time."""

    samples_us: list[float]
    median_us: float
    interval_us: tuple[float, float]
    rank_medians_us: list[float]
    memory_mb: float


class Change(BaseModel):
    """How a case's time compares with a baseline run's."""

    verdict: Literal["slower", "faster", "unchanged"]
    ratio: float
    note: str = ""


class Timing(BaseModel):
    fused: Measurement
    cascade: Measurement
    communication_us: float | None = None
    compute_us: float | None = None
    # False when the result was wrong.
    valid: bool = True
    noisy: bool = False
    change: Change | None = None

    @property
    def speed_up(self) -> float:
        return self.cascade.median_us / self.fused.median_us

    @property
    def mask_rate(self) -> float:
        """How much of the cascade's shorter phase the fused kernel hides."""
        shorter = min(self.communication_us or 0.0, self.compute_us or 0.0)
        return (self.cascade.median_us - self.fused.median_us) / shorter if shorter else 0.0
