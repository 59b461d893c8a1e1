"""The groups of ranks that a worker belongs to."""

import json
from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from mc2_harness.devices.device import Device
from mc2_harness.devices.groups import register_group

# The supervisor decides when a rank has waited too long.
_FOREVER = timedelta(days=7)

RankLists = Sequence[Sequence[int]]


class Group:
    """Some ranks, joined twice: on the device for kernels, and over gloo for the truth and for agreement."""

    ep: "Group"
    tp: "Group"

    def __init__(self, device: Device, on_device: ProcessGroup, on_host: ProcessGroup) -> None:
        self._device = device
        self.on_device = on_device
        self.on_host = on_host
        self.rank = on_host.rank()
        self.size = on_host.size()
        self.hcom = device.communicator_name(on_device)
        register_group(self.hcom, on_device)
        self.ep = self.tp = self

    @classmethod
    def connect(
        cls, device: Device, store: Store, rank: int, size: int, ep: RankLists, tp: RankLists
    ) -> "Group":
        """The whole world. Its `ep` and `tp` are the world again unless rank lists are given."""
        dist.init_process_group(device.backend, store=store, rank=rank, world_size=size, timeout=_FOREVER)
        assert dist.group.WORLD is not None
        world = cls(device, dist.group.WORLD, dist.new_group(backend="gloo", timeout=_FOREVER))
        if ep:
            world.ep = world._split(ep)
        if tp:
            world.tp = world._split(tp)
        return world

    def _split(self, rank_lists: RankLists) -> "Group":
        on_device, on_host = (
            dist.new_subgroups_by_enumeration([list(ranks) for ranks in rank_lists], _FOREVER, backend)[0]
            for backend in (self._device.backend, "gloo")
        )
        return Group(self._device, on_device, on_host)

    @cached_property
    def private(self) -> "Group":
        """The same ranks on a communicator that carries nothing else, for kernels that demand one."""
        return Group(self._device, dist.new_group(timeout=_FOREVER), self.on_host)

    def meet(self) -> None:
        """Waits for every rank."""
        self.anyone(False)

    def anyone(self, condition: bool) -> bool:
        """Whether the condition is true on any rank."""
        return any(self._gather(torch.tensor([condition])).tolist())

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, sent as JSON."""
        text = json.dumps(value).encode()
        longest = int(self._gather(torch.tensor([len(text)])).max())
        texts = self._gather(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.numpy().tobytes()) for row in texts.view(self.size, longest)]

    def to_first(self, own: torch.Tensor) -> torch.Tensor:
        """Stacks the ranks' host tensors. Only the first rank's stack gets its values."""
        stack = own.new_empty(self.size, *own.shape)
        self.on_host.gather([] if self.rank else [list(stack)], [own.contiguous()]).wait()
        return stack

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's host tensor. The others' give the shape."""
        copy = tensor.clone(memory_format=torch.contiguous_format)
        self.on_host.broadcast([copy]).wait()
        return copy

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
        # gloo's cost is in its messages, and this way takes two a rank, not one for each pair.
        return self.from_first(self.to_first(own)).flatten()
