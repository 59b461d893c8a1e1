"""A --kernels file with a seeded bug, to show how a failure reads.

mc2-test --xlsx excel/aclnnMatmulAllReduce.xlsx --kernels examples/faulty_kernels.py
"""

import torch.distributed as dist
from torch import Tensor

from mc2_harness import process_group

TILE = 8


def npu_mm_all_reduce_base(x1: Tensor, x2: Tensor, hcom: str, *, bias: Tensor | None = None) -> Tensor:
    k = x2.shape[0] // TILE * TILE  # The bug: a last, partial tile of K is left out.
    total = x1[..., :k].float() @ x2[:k].float()
    if bias is not None:
        total += bias
    dist.all_reduce(total, group=process_group(hcom))
    return total.to(x1.dtype)
