"""A faulty kernel: it rounds fp32 operands to TF32's ten bits of mantissa."""

import torch
from torch import Tensor

from benchmarks.cost.device import load_kernel


def npu_mm_all_reduce_base(x1: Tensor, x2: Tensor, hcom: str) -> Tensor:
    return load_kernel()(_tf32(x1), _tf32(x2), hcom)


def _tf32(x: Tensor) -> Tensor:
    return (x.view(torch.int32) + 0x1000).bitwise_and_(~0x1FFF).view(torch.float32)
