"""The figures of a link benchmark, and the folder that keeps them."""

import secrets
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mc2_harness.results.csv_rows import csv_line
from mc2_harness.results.files import replace_file, writing

FORMAT = 1
KIB, MIB = 1 << 10, 1 << 20
PARTS = ("transfers", "collectives", "pairs")
WRITE, BATCH_WRITE = "write", "batch_write"


class Direction(NamedTuple):
    """One direction of the link between two ranks."""

    sender: int
    receiver: int

    def __str__(self) -> str:
        return f"rank {self.sender} -> rank {self.receiver}"


@dataclass(frozen=True)
class Figure:
    """One row of the CSV file. A GB is 10^9 bytes."""

    part: str
    operation: str
    sender: int | None
    receiver: int | None
    size_bytes: int
    threads: int
    calls: int
    time_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    gb_per_s: float
    bus_gb_per_s: float | None

    @classmethod
    def of(
        cls,
        part: str,
        operation: str,
        size: int,
        *,
        wall_us: float,
        calls_us: Sequence[float],
        route: Direction | None = None,
        threads: int = 1,
        blocks: int = 1,
        bus_bytes: float | None = None,
    ) -> "Figure":
        """`calls_us` holds the calls of all threads, each of which moved `blocks` blocks of `size` bytes."""
        sender, receiver = route or (None, None)
        time = wall_us / len(calls_us)
        p50, p90, p99 = np.percentile(calls_us, [50, 90, 99]).tolist()
        rates = blocks * size / time / 1e3, bus_bytes and bus_bytes / time / 1e3
        return cls(
            part, operation, sender, receiver, size, threads, len(calls_us), time, p50, p90, p99, *rates
        )

    @property
    def route(self) -> Direction:
        assert self.sender is not None and self.receiver is not None
        return Direction(self.sender, self.receiver)

    @property
    def median_gb_per_s(self) -> float:
        return self.size_bytes / self.p50_us / 1e3


@dataclass(frozen=True)
class WeakLink:
    route: Direction
    size_bytes: int
    time_us: float
    reference: Direction
    reference_us: float


@dataclass
class LinkRun:
    device: str
    transport: str
    world_size: int
    chip: str | None = None
    servers: list[int] = field(default_factory=list)  # of each rank
    figures: list[Figure] = field(default_factory=list)
    weak_links: list[WeakLink] = field(default_factory=list)
    failure: str | None = None

    @property
    def title(self) -> str:
        return f"{self.transport}, {self.world_size} ranks on the {self.device} device"

    def part(self, name: str) -> list[Figure]:
        return [figure for figure in self.figures if figure.part == name]

    def kind_of(self, route: Direction) -> str:
        is_local = self.servers[route.sender] == self.servers[route.receiver]
        return "inside a server" if is_local else "between servers"

    def is_weak(self, figure: Figure) -> bool:
        return figure.part == "pairs" and any(weak.route == figure.route for weak in self.weak_links)

    def pairs_by_size(self) -> dict[int, dict[Direction, Figure]]:
        sizes: dict[int, dict[Direction, Figure]] = {}
        for figure in self.part("pairs"):
            sizes.setdefault(figure.size_bytes, {})[figure.route] = figure
        return sizes


def size_text(size: float) -> str:
    return f"{size / MIB:.3g} MiB" if size >= 1000 * KIB else f"{size / KIB:.3g} KiB"


def new_folder(out: Path) -> Path:
    folder = out / "link" / f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    with writing(folder.parent):
        folder.mkdir(parents=True)
    return folder


def write_csv(run: LinkRun, path: Path) -> None:
    shared = {
        "device": run.device,
        "chip": run.chip,
        "transport": run.transport,
        "world_size": run.world_size,
        "run_failure": run.failure,
        "format": FORMAT,
    }
    lines = [csv_line([*(column.name for column in fields(Figure)), "weak", *shared])]
    for figure in run.figures:
        cells = [round(cell, 4) if isinstance(cell, float) else cell for cell in astuple(figure)]
        lines.append(csv_line([*cells, int(run.is_weak(figure)), *shared.values()]))
    replace_file(path, "".join(lines).encode())
