"""How long one call kept one rank busy."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class CallTime(NamedTuple):
    total_us: float
    # The part spent in collectives, which includes waiting for other ranks.
    communication_us: float

    @property
    def compute_us(self) -> float:
        return self.total_us - self.communication_us


def covered_us(spans: Iterable[Sequence[float]]) -> float:
    """The length of the union of (start, end) spans."""
    covered, reached = 0.0, -math.inf
    for start, end in sorted(spans, key=tuple):
        covered += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return covered
