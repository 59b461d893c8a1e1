"""torch.distributed's collectives, the same on every release of torch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

# In early releases gloo has no bf16, and neither gathers into one tensor nor scatters from one.
_OLD_GLOO = torch.__version__ < "2.4"
# Its fp16 sums can also lose a term: 1 + 15360 gives 1 on torch 2.1. Only 2.13 is known to be free of that.
_LOSSY_GLOO = torch.__version__ < "2.13"

# Newer releases rename these, and warn of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_reduce(total: Tensor, group: ProcessGroup, async_op: bool = False) -> Any:
    if not _must_sum_in_fp32(total):
        return dist.all_reduce(total, group=group, async_op=async_op)
    wide = total.float()
    work: Any = dist.all_reduce(wide, group=group, async_op=True)
    work.wait()
    total.copy_(wide)
    return work


def reduce_scatter(received: Tensor, sent: Tensor, group: ProcessGroup) -> None:
    if _on_old_gloo(sent) or _must_sum_in_fp32(sent):
        total = sent.clone()
        all_reduce(total, group)
        received.copy_(total.view(group.size(), *received.shape)[group.rank()])
    else:
        _reduce_scatter(received, sent, group=group)


def all_gather(received: Tensor, sent: Tensor, group: ProcessGroup) -> None:
    if _on_old_gloo(sent):
        all_to_all(received, torch.cat([sent] * group.size()), group)
    else:
        _all_gather(received, sent, group=group)


def all_to_all(
    received: Tensor,
    sent: Tensor,
    group: ProcessGroup,
    received_rows: Sequence[int] = (),
    sent_rows: Sequence[int] = (),
    async_op: bool = False,
) -> Any:
    """Without counts of rows, every rank gets an equal block."""
    if _on_old_gloo(sent) and sent.dtype == torch.bfloat16:
        received, sent = received.view(torch.float16), sent.view(torch.float16)
    return dist.all_to_all_single(received, sent, list(received_rows), list(sent_rows), group, async_op)


def _on_old_gloo(tensor: Tensor) -> bool:
    return _OLD_GLOO and tensor.is_cpu


def _must_sum_in_fp32(tensor: Tensor) -> bool:
    affected = {torch.bfloat16: _OLD_GLOO, torch.float16: _LOSSY_GLOO}
    return tensor.is_cpu and affected.get(tensor.dtype, False)
