"""A --kernels file whose behaviour depends on the number of rows."""

import time
from collections import Counter

import torch
import torch.distributed as dist

from mc2_harness import process_group

HUNGRY, WRONG, HANGS_LATER = 16, 24, 32
calls = Counter()


def npu_mm_all_reduce_base(x1, x2, hcom):
    rows = len(x1)
    calls[rows] += 1
    if rows == HANGS_LATER and calls[rows] > 4 and dist.get_rank() == 1:
        time.sleep(1000)
    scratch = torch.empty(64 * 2**20 if rows == HUNGRY else 0, dtype=torch.uint8)
    product = x1.float() @ x2.float()
    dist.all_reduce(product, group=process_group(hcom))
    del scratch
    return product.half() + (rows == WRONG)
