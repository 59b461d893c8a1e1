"""How long one call kept one rank busy."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class CallTime(NamedTuple):
    total_us: float
    # The part spent in collectives, which includes waiting for other ranks.
    communication_us: float
    # On an NPU: the part in fused kernels, which may wait too.
    fused_kernels_us: float = 0.0
    # On an NPU: the gaps around its tasks, as when the host is late. They are not in the total.
    idle_us: float = 0.0

    @property
    def compute_us(self) -> float:
        return self.total_us - self.communication_us

    @property
    def elapsed_us(self) -> float:
        return self.total_us + self.idle_us

    @property
    def own_us(self) -> float:
        """The time in which it cannot have waited for another rank."""
        return self.elapsed_us - self.communication_us - self.fused_kernels_us


def covered_us(spans: Iterable[Sequence[float]]) -> float:
    """The length of the union of (start, end) spans."""
    covered, reached = 0.0, -math.inf
    for start, end in sorted(spans, key=tuple):
        covered += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return covered
