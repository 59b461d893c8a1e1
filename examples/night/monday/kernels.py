"""Monday's build in docs/nightly.md. It has one known bug."""

import torch.distributed as dist
from torch import Tensor

from mc2_harness import process_group

TILE = 8


def npu_mm_all_reduce_base(x1: Tensor, x2: Tensor, hcom: str) -> Tensor:
    k = len(x2) // TILE * TILE  # The known bug: a last, partial tile of K is left out.
    total = x1[:, :k].float() @ x2[:k].float()
    dist.all_reduce(total, group=process_group(hcom))
    return total.to(x1.dtype)
