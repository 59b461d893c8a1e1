"""A faulty kernel: on the last rank, one element away from every edge is off by 0.125."""

from torch import Tensor

from benchmarks.cost.device import load_kernel
from mc2_harness import process_group


def npu_mm_all_reduce_base(x1: Tensor, x2: Tensor, hcom: str) -> Tensor:
    y, group = load_kernel()(x1, x2, hcom), process_group(hcom)
    if group.rank() == group.size() - 1:
        y[y.shape[0] * 3 // 7, y.shape[1] * 5 // 11] += 0.125
    return y
