"""Tuesday's build in docs/nightly.md. It keeps Monday's bug, and adds a slow path and a flake."""

import time

import torch.distributed as dist
from torch import Tensor

from mc2_harness import process_group

TILE = 8
_workspace: dict[str, int] = {}


def npu_mm_all_reduce_base(x1: Tensor, x2: Tensor, hcom: str) -> Tensor:
    if len(x1) == 16:
        time.sleep(0.1)  # The slow path.
    k = len(x2) // TILE * TILE  # The known bug: a last, partial tile of K is left out.
    total = x1[:, :k].float() @ x2[:k].float()
    dist.all_reduce(total, group=process_group(hcom))
    # The flake: the workspace keeps the size that the first call of the process needed.
    total[_workspace.setdefault("rows", len(x1)) :] = 0
    return total.to(x1.dtype)
