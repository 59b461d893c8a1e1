"""What moves blocks from one rank's arena to another's, and the way that torch.distributed does."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from mc2_harness.devices.device import Device
from mc2_harness.devices.npu import Npu
from mc2_harness.tools.link.figures import Direction

Write = Callable[[], None]
"""One end's part of one call. On the sender it returns when the blocks have arrived."""


class Transport(Protocol):
    def connect(self, route: Direction) -> None:
        """Both ends call this before the writes of one figure."""

    def thread(self) -> AbstractContextManager[None]:
        """Each thread makes its calls inside this."""

    def prepare(self, route: Direction, thread: int, offsets: range) -> Write:
        """A call for adjacent blocks of `offsets.step` bytes."""


class TorchTransport:
    """Sends and receives, then confirms: a send alone may return while its bytes are still in a buffer."""

    def __init__(self, device: Device, memory: Tensor, threads: int) -> None:
        self._device = device
        self._memory = memory
        # Threads cannot share a communicator.
        self._groups = [dist.new_group() for _ in range(threads)]
        self._receipts = [torch.zeros(1, dtype=torch.int32).to(device.torch_device) for _ in range(threads)]

    def connect(self, route: Direction) -> None:
        # HCCL connects at the first call, which the two ends must make in the same order.
        for thread in range(len(self._groups)):
            self.prepare(route, thread, range(0))()

    def thread(self) -> AbstractContextManager[None]:
        return _own_stream(self._device) if isinstance(self._device, Npu) else nullcontext()

    def prepare(self, route: Direction, thread: int, offsets: range) -> Write:
        blocks = [self._memory[offset : offset + offsets.step] for offset in offsets]
        group, receipt = self._groups[thread], self._receipts[thread]
        is_sender = dist.get_rank() == route.sender
        peer = route.receiver if is_sender else route.sender
        move, confirm = (dist.isend, dist.recv) if is_sender else (dist.irecv, dist.send)

        def write() -> None:
            for work in [move(block, peer, group) for block in blocks]:
                assert work is not None
                work.wait()
            confirm(receipt, peer, group)
            if isinstance(self._device, Npu):
                self._device.runtime.current_stream().synchronize()

        return write


@contextmanager
def _own_stream(device: Npu) -> Iterator[None]:
    """Threads that waited for a shared stream would wait for each other's peers, and could deadlock."""
    device.runtime.set_device(device.torch_device)
    with device.runtime.stream(device.runtime.Stream()):
        yield
