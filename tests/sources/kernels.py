"""A kernel whose behaviour depends on M."""

import ctypes
import os
import time

import torch.distributed as dist

from mc2_harness import process_group


def npu_mm_all_reduce_base(x1, x2, hcom):
    m, total = len(x1), x1.float() @ x2.float()
    if m == 15:
        print("from [b]Python")
        ctypes.CDLL(None).printf(b"from C, with no line end")
    if m == 16 and dist.get_rank() == 1:
        print("last words")
        os.abort()
    while m == 17:
        print("again")
        time.sleep(0.01)
    if m == 13 or (m == 14 and -0.65 < x1[0, 0] < -0.55):
        total[3] += 1
    dist.all_reduce(total, group=process_group(hcom))
    return total.to(x1.dtype)
