"""What a device's timer is given, and what it fills in. All of it concerns one rank."""

import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch.distributed as dist

from mc2_harness.scenes.performance.call_time import CallTime

MB = 2**20


@dataclass(eq=False)
class Readings:
    """One round's figures for one contender. They outlive its call, and so the inputs that the call holds."""

    trace_folder: Path
    samples_us: list[float] = field(default_factory=list)
    # Calls that a profiler split into phases: the samples themselves on an NPU, extra calls on the CPU.
    profiled: list[CallTime] = field(default_factory=list)
    # For each sample, the time of each kernel in it.
    kernels_us: list[dict[str, float]] = field(default_factory=list)
    memory_mb: float = 0.0
    warning: str | None = None


@dataclass
class Contender:
    call: Callable[[], object]
    readings: Readings
    # What the host's clock has counted in each kernel since this was last cleared.
    clocked_us: dict[str, float] = field(default_factory=dict)


@dataclass
class Contest:
    fused: Contender
    cascade: Contender

    def interleaved(self, pairs: int) -> Iterator[Contender]:
        """Each goes first in every other pair, so that neither always inherits the other's caches."""
        for pair in range(pairs):
            yield from (self.cascade, self.fused) if pair % 2 else (self.fused, self.cascade)


class Timer(Protocol):
    """Every rank makes the same calls. In a round, any number of contests are sampled."""

    def inspect(self, contest: Contest, pairs: int) -> None:
        """Fills in what sampling does not, with at most so many calls of each contender."""

    def sample(self, contest: Contest, pairs: int) -> float:
        """Returns the seconds that the device took. The samples may arrive only when the round ends."""

    def end_round(self) -> None: ...


def trace_name() -> str:
    """A name that no other rank, case or run uses."""
    return f"rank{dist.get_rank()}_{time.strftime('%Y%m%d%H%M%S')}_{secrets.token_hex(3)}"
