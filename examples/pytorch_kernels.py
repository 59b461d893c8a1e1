"""A --kernels file that plugs in PyTorch's own unfused versions of two operators.

    mc2-test --xlsx excel/aclnnAllGatherMatmul.xlsx excel/aclnnMatmulReduceScatter.xlsx \\
        --world_size 4 --kernels examples/pytorch_kernels.py

Each function has the name and the arguments of the torch_npu entry that it replaces.
"""

from torch import Tensor
from torch.distributed._symmetric_memory import (
    _fused_all_gather_matmul_fallback,
    _fused_matmul_reduce_scatter_fallback,
)

from mc2_harness import process_group


def npu_all_gather_base_mm(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, *, gather_output: bool = True
) -> tuple[Tensor, Tensor | None]:
    group_name = process_group(hcom).group_name
    gathered, [y] = _fused_all_gather_matmul_fallback(x1, [x2], 0, group_name, return_A=gather_output)
    return y, gathered


def npu_mm_reduce_scatter_base(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, *, reduce_op: str = "sum"
) -> Tensor:
    return _fused_matmul_reduce_scatter_fallback(x1, x2, reduce_op, 0, process_group(hcom).group_name)
