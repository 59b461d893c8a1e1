"""Times and checks writes from one rank to another."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

import torch
import torch.distributed as dist

from mc2_harness.devices.communicators import Group
from mc2_harness.tools.link.arena import Arena
from mc2_harness.tools.link.bursts import CorruptData, Timed, microseconds, time_bursts
from mc2_harness.tools.link.figures import Direction, size_text
from mc2_harness.tools.link.transport import Transport, Write


@dataclass
class TimedTransfer:
    """One end of one figure's writes, in which each call moves `blocks` blocks of `size` bytes."""

    world: Group
    arena: Arena
    transport: Transport
    pool: ThreadPoolExecutor
    route: Direction
    size: int
    blocks: int
    threads: int

    def measure(self, most: int, budget: float) -> Timed:
        self.transport.connect(self.route)
        room = len(self.arena.memory) // (self.threads * self.blocks * self.size)
        return time_bursts(self._burst, self._least, room=room, most=most, budget=budget)

    def _burst(self, count: int) -> Timed:
        is_sender, span = self.world.rank == self.route.sender, self.blocks * self.size
        extent = self.threads * count * span
        (self.arena.fill if is_sender else self.arena.clear)(extent)
        offsets = [range(start, start + span, self.size) for start in range(0, extent, span)]
        writes = [
            [self.transport.prepare(self.route, thread, each) for each in offsets[thread :: self.threads]]
            for thread in range(self.threads)
        ]
        self._meet()
        # The first thread to fail ends the burst, because the others may never return.
        threads = as_completed([self.pool.submit(self._time, each) for each in writes])
        spans = [span for thread in threads for span in thread.result()]
        self._meet()
        if not is_sender:
            self._check(extent)
        wall = max(end for _, end in spans) - min(start for start, _ in spans)
        return Timed(wall, [end - start for start, end in spans])

    def _time(self, writes: list[Write]) -> list[tuple[float, float]]:
        spans = []
        with self.transport.thread():
            for write in writes:
                start = microseconds()
                write()
                spans.append((start, microseconds()))
        return spans

    def _check(self, extent: int) -> None:
        if difference := self.arena.first_difference(extent):
            block, offset = divmod(difference.offset, self.size)
            place = f"block {block % self.blocks} of {self.blocks} ({size_text(self.size)}), offset {offset}"
            raise CorruptData(f"{self.route}, {place}: {difference}")

    def _meet(self) -> None:
        self._least(0)

    def _least(self, own: int) -> int:
        peer = sum(self.route) - self.world.rank
        ours, theirs = torch.tensor([own]), torch.tensor([0])
        sending = dist.isend(ours, peer, self.world.on_host)
        dist.recv(theirs, peer, self.world.on_host)
        assert sending is not None
        sending.wait()
        return min(own, int(theirs))
