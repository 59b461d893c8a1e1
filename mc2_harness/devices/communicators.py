"""The groups of ranks that a worker belongs to."""

import gc
import json
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from mc2_harness.devices.device import Device
from mc2_harness.devices.groups import register_group

# The supervisor decides when a rank has waited too long.
_FOREVER = timedelta(days=7)

RankLists = Sequence[Sequence[int]]


def _new_group(rank_lists: RankLists, backend: str) -> ProcessGroup:
    """The lists divide the first subgroup, and the others are divided alike. Every rank must call this."""
    firsts = range(0, dist.get_world_size(), sum(map(len, rank_lists)))
    everywhere = [[first + rank for rank in ranks] for first in firsts for ranks in rank_lists]
    group: ProcessGroup = dist.new_subgroups_by_enumeration(everywhere, _FOREVER, backend)[0]
    return group


class Group:
    """Some ranks, joined twice: on the device for kernels, and over gloo for the truth and for agreement."""

    ep: "Group"
    tp: "Group"

    def __init__(
        self, device: Device, on_device: ProcessGroup, on_host: ProcessGroup, first: int = 0
    ) -> None:
        self.first = first
        """The number in the run of this subgroup's rank 0."""
        self._device = device
        self.on_device = on_device
        self.on_host = on_host
        self.rank = on_host.rank()
        self.size = on_host.size()
        self.hcom = device.communicator_name(on_device)
        register_group(self.hcom, on_device)
        self.ep = self.tp = self
        self.after_case = ExitStack()
        """Closed before the next case starts, when the ranks are in step again."""

    @classmethod
    def connect(
        cls,
        device: Device,
        store: Store,
        rank: int,
        size: int,
        ep: RankLists,
        tp: RankLists,
        subgroups: int = 1,
    ) -> "Group":
        """The whole world, or this rank's subgroup. With no rank lists, it is its own `ep` and `tp`."""
        dist.init_process_group(device.backend, store=store, rank=rank, world_size=size, timeout=_FOREVER)
        members = size // subgroups
        on_device = dist.group.WORLD if subgroups == 1 else _new_group([range(members)], device.backend)
        assert on_device is not None
        world = cls(device, on_device, _new_group([range(members)], "gloo"), rank - rank % members)
        return world._divided(ep, tp)

    def twin(self, ep: RankLists = (), tp: RankLists = ()) -> "Group":
        """The same ranks on new communicators. Every rank of the run must call this."""
        on_device = _new_group([range(self.size)], self._device.backend)
        return Group(self._device, on_device, self.on_host, self.first)._divided(ep, tp)

    def for_one_case(self) -> "Group":
        """A twin for a kernel that uses up its communicator. It is destroyed after the case."""
        twin = self.twin()
        self.after_case.callback(dist.destroy_process_group, twin.on_device)
        self.after_case.callback(gc.collect)  # so that what the case made on it is destroyed first
        return twin

    def _divided(self, ep: RankLists, tp: RankLists) -> "Group":
        if ep:
            self.ep = self._split(ep)
        if tp:
            self.tp = self._split(tp)
        return self

    def _split(self, rank_lists: RankLists) -> "Group":
        on_device, on_host = (_new_group(rank_lists, backend) for backend in (self._device.backend, "gloo"))
        return Group(self._device, on_device, on_host, self.first)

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
