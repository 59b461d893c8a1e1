"""What a link benchmark measures. Imports no torch."""

from dataclasses import dataclass

from mc2_harness.tools.link.figures import KIB, MIB, Direction

BATCH_BLOCKS = 32
MOST_CALLS = 100  # of each thread, for one figure
MOST_PAIRED_RANKS = 128
PAIR_CALLS = 9
COLLECTIVE_BURST_BYTES = 32 * MIB

# MemFabric's names for the ways in which it moves data.
DATA_OP_TYPES = {"sdma": "SDMA", "rdma": "DEVICE_RDMA"}
BUDGETS = {"cpu": 0.1, "npu": 2.0}
# One block that tests a pair's delay, and one so large that its rate hides the cost of the call.
_PAIR_SIZES = {"cpu": (32 * KIB, 2 * MIB), "npu": (32 * KIB, 64 * MIB)}


@dataclass(frozen=True)
class LinkSettings:
    device: str
    transport: str
    data_op_type: str
    parts: tuple[str, ...]
    route: Direction
    sizes: tuple[int, ...]
    threads: int
    budget: float
    """Seconds for one figure."""

    @property
    def arena_bytes(self) -> int:
        """Room for each thread's largest batch."""
        return self.threads * BATCH_BLOCKS * self.sizes[-1]

    @property
    def pair_sizes(self) -> list[int]:
        return sorted({min(size, self.arena_bytes) for size in _PAIR_SIZES[self.device]})

    def host_bytes(self, local_ranks: int) -> int:
        """About the most memory that the buffers take on one server."""
        # Patterns, input, expected output and a burst of outputs; or a burst of one pair's blocks.
        per_rank = 5 * self.sizes[-1] + 2 * COLLECTIVE_BURST_BYTES
        arenas = min(local_ranks, 2) if self.device == "cpu" and "transfers" in self.parts else 0
        return arenas * self.arena_bytes + local_ranks * per_rank
