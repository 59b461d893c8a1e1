"""The model's kernels. The second has a bug that only large activations show."""

import torch
import torch.distributed as dist
from torch import Tensor

LIMIT = 448.0


def npu_all_gather_base_mm(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, *, gather_output: bool = True
) -> tuple[Tensor, Tensor]:
    parts = [torch.empty_like(x1) for _ in range(world_size)]
    dist.all_gather(parts, x1.contiguous())
    gathered = torch.cat(parts)
    return (gathered.float() @ x2.float()).to(x1.dtype), gathered


def npu_mm_reduce_scatter_base(x1: Tensor, x2: Tensor, hcom: str, world_size: int) -> Tensor:
    staged = x1.float().clamp(-LIMIT, LIMIT)  # The bug: a limit that is left over from an fp8 path.
    total = staged @ x2.float()
    dist.all_reduce(total)
    return total.chunk(world_size)[dist.get_rank()].to(x1.dtype)
