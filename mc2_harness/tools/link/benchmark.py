"""The leader's side of the link benchmark: one task for each figure."""

from dataclasses import asdict
from functools import partial
from itertools import permutations

import numpy as np

from mc2_harness import __version__
from mc2_harness.errors import InputError
from mc2_harness.launch.channel import Json
from mc2_harness.launch.cluster import Cluster
from mc2_harness.launch.outcome import Outcome
from mc2_harness.launch.topology import Topology
from mc2_harness.results.timing_statistics import bus_bytes
from mc2_harness.tools.link.bursts import CorruptData
from mc2_harness.tools.link.collectives import COLLECTIVES, divisible_size
from mc2_harness.tools.link.figures import BATCH_WRITE, WRITE, Direction, Figure, LinkRun, size_text
from mc2_harness.tools.link.settings import BATCH_BLOCKS, MOST_CALLS, PAIR_CALLS, LinkSettings
from mc2_harness.tools.link.weak_links import weak_links
from mc2_harness.tools.link.worker import LinkWorker

_LOGGED_ERRORS_SHOWN = 4


class LinkFailure(Exception):
    """Data arrived changed, or a rank hung, died or raised. Nothing after it is worth measuring."""


def open_link_ranks(topology: Topology, settings: LinkSettings) -> Cluster:
    identity = {"command": "link", "version": __version__, "flags": asdict(settings)}
    return Cluster(topology, partial(LinkWorker, settings, topology), identity)


class Benchmark:
    """Adds to `run` as it goes, so a failure keeps what came before it."""

    def __init__(self, cluster: Cluster, settings: LinkSettings, run: LinkRun, timeout: float) -> None:
        self._cluster = cluster
        self._settings = settings
        self._run = run
        self._timeout = timeout

    def measure(self, part: str) -> None:
        {"transfers": self._transfers, "collectives": self._collectives, "pairs": self._pairs}[part]()

    def _transfers(self) -> None:
        settings = self._settings
        for size in settings.sizes:
            for blocks in (1, BATCH_BLOCKS):
                figure = self._write("transfers", settings.route, size, blocks, settings.threads, MOST_CALLS)
                self._run.figures.append(figure)

    def _collectives(self) -> None:
        ranks = self._run.world_size
        for name in COLLECTIVES:
            for size in (divisible_size(size, ranks) for size in self._settings.sizes):
                timed = self._perform(f"{name} of {size_text(size)}", {"collective": name, "size": size})
                # Each rank's own mean, since a call that one rank is late for is a short one for that rank.
                wall = max(wall for wall, _ in timed)
                calls = np.max([calls for _, calls in timed], axis=0).tolist()
                bus = bus_bytes(name, size, ranks)
                figure = Figure.of("collectives", name, size, wall_us=wall, calls_us=calls, bus_bytes=bus)
                self._run.figures.append(figure)

    def _pairs(self) -> None:
        """One route at a time, so that none takes another's bandwidth."""
        run = self._run
        for sender, receiver in permutations(range(run.world_size), 2):
            for size in self._settings.pair_sizes:
                run.figures.append(self._probe(size, Direction(sender, receiver)))
        for size, figures in reversed(run.pairs_by_size().items()):
            times = {route: figure.p50_us for route, figure in figures.items()}
            known = {weak.route for weak in run.weak_links}
            for weak in weak_links(size, times, run.kind_of, partial(self._median_us, size), known):
                run.weak_links.append(weak)

    def _median_us(self, size: int, route: Direction) -> float:
        return self._probe(size, route).p50_us

    def _probe(self, size: int, route: Direction) -> Figure:
        return self._write("pairs", route, size, 1, 1, PAIR_CALLS)

    def _write(self, part: str, route: Direction, size: int, blocks: int, threads: int, most: int) -> Figure:
        operation = WRITE if blocks == 1 else BATCH_WRITE
        task = {"route": route, "size": size, "blocks": blocks, "threads": threads, "most": most}
        setup = route if self._settings.transport == "memfabric" else None
        wall, calls = self._perform(f"{route}, {operation} of {size_text(size)}", task, setup)[route.sender]
        return Figure.of(
            part, operation, size, wall_us=wall, calls_us=calls, route=route, threads=threads, blocks=blocks
        )

    def _perform(self, what: str, task: Json, setup: Json = None) -> list[Json]:
        [outcome] = self._cluster.run(self._run.world_size, setup, [task], self._timeout)
        self._run.chip = self._cluster.worker_infos[0]["chip"]
        self._run.servers = [worker_info["server"] for worker_info in self._cluster.worker_infos]
        if outcome.kind != "done":
            raise _failure(what, outcome)
        return outcome.results


def _failure(what: str, outcome: Outcome) -> Exception:
    for report in outcome.reports:
        if report.exception_type == CorruptData.__name__:
            return LinkFailure(f"corrupted data: {report.exception_text}")
    for report in outcome.reports:
        if report.is_input_error:
            # MemFabric gives its reasons only in its log.
            logged = [line.rpartition("] ")[2] for line in report.output.splitlines() if " ERROR [" in line]
            reasons = f" Its log ends: {'; '.join(logged[-_LOGGED_ERRORS_SHOWN:])}" if logged else ""
            return InputError(f"{report.exception_text}{reasons}")
    return LinkFailure(f"{outcome.kind} in {what}: {outcome.message}")
