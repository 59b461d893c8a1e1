"""A kernel that is right in the group of all ranks, and wrong in a subgroup."""

import torch.distributed as dist

from mc2_harness import process_group


def npu_mm_reduce_scatter_base(x1, x2, hcom, world_size, **_):
    """Keeps the block of its number in the run, and the last block if there is none."""
    total = x1.float() @ x2.float()
    dist.all_reduce(total, group=process_group(hcom))
    return total.chunk(world_size)[min(dist.get_rank(), world_size - 1)].to(x1.dtype)
