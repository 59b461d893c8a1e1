"""Ranks that are threads on real gloo groups: they start in milliseconds."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from mc2_harness.devices.communicators import Group
from mc2_harness.devices.cpu import Cpu
from mc2_harness.devices.kernels import KernelSource
from mc2_harness.op_interface.placement import layout_of
from mc2_harness.verdict.rank_case import Rank, RankCase

# Old releases of torch demand them, and new ones take none.
_OPTIONS = [dist.ProcessGroup.Options("gloo")] if hasattr(dist.ProcessGroup, "Options") else []


class _Threads(Cpu):
    def communicator_name(self, group):
        return f"thread_{id(group)}"


def on_ranks(operator, work):
    """What `work(case)` gives on each of the operator's ranks."""
    return _side_by_side(lambda rank: work(RankCase(operator, rank)), _ranks(layout_of(operator)))


def on_groups(layout, work):
    """What `work(group)` gives on each rank."""
    return _side_by_side(lambda rank: work(rank.group), _ranks(layout))


def _side_by_side(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


@cache
def _ranks(layout):
    store, device = dist.HashStore(), _Threads()
    entries = KernelSource(device, {})

    def group_of(rank, name, groups):
        [members] = [group for group in groups if rank in group]
        own_store = dist.PrefixStore(f"{name}{members}", store)
        place = own_store, members.index(rank), len(members)
        gloo = dist.ProcessGroup(*place, *_OPTIONS)
        backend = dist.ProcessGroupGloo(*place, timedelta(seconds=20))
        gloo._register_backend(device.torch_device, dist.ProcessGroup.BackendType.GLOO, backend)
        group = Group(device, gloo, gloo)
        group.for_one_case = lambda: group
        return group

    def join(rank):
        world = group_of(rank, "world", [range(layout.size)])
        if layout.ep:
            world.ep, world.tp = group_of(rank, "ep", layout.ep), group_of(rank, "tp", layout.tp)
        return Rank(device, world, world, entries, lambda phase: None, None)

    return _side_by_side(join, range(layout.size))
